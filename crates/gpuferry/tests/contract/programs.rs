//! Random programs on several streams do what a sequential model does.

use std::ops::Range;

use gpuferry::{
    CopyKernel, DeviceBuffer, Error, Lent, PendingCopy, PinnedBuffer, Result, Scope, Stream,
    StreamKind,
};
use proptest::prelude::*;

use crate::rig::{MIB, Rig, apply_affine, assert_same, random, runner};

crate::cases![random_programs_match_a_sequential_model, a_wait_that_is_taken_out_is_reported];

const STREAMS: usize = 5;
const BUFFERS: usize = 3;
/// Every buffer has this many cells, of a length that the program chooses.
const CELLS: usize = 8;

#[derive(Clone, Debug)]
struct Step {
    action: Action,
    stream: usize,
    other_stream: usize,
    buffer: usize,
    cells: Range<usize>,
    value: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Fill,
    Kernel,
    UploadPageable,
    DownloadPageable,
    UploadOwned,
    DownloadOwned,
    UploadLent,
    DownloadLent,
    CopyToNext,
    KernelToNext,
    /// Copies the front of a split to its back, and then fills the front on the other stream.
    Split,
    /// Drops the buffer, and makes a new one.
    Replace,
    Synchronize,
    /// Fills, and runs a kernel through a bare pointer on the other stream, between waits by hand.
    ByHand,
}

fn step(actions: Vec<Action>) -> impl Strategy<Value = Step> {
    (
        prop::sample::select(actions),
        0..STREAMS,
        0..STREAMS,
        0..BUFFERS,
        0..CELLS,
        0..CELLS,
        any::<u32>(),
    )
        .prop_map(|(action, stream, other_stream, buffer, a, b, value)| Step {
            action,
            stream,
            other_stream,
            buffer,
            cells: a.min(b)..a.max(b) + 1,
            value,
        })
}

fn steps(count: Range<usize>) -> impl Strategy<Value = Vec<Step>> {
    use Action::*;
    let uploads = [UploadPageable, UploadOwned, UploadLent];
    let downloads = [DownloadPageable, DownloadOwned, DownloadLent];
    let others = [Fill, Kernel, CopyToNext, KernelToNext, Split, Replace, Synchronize, ByHand];
    prop::collection::vec(step([&uploads[..], &downloads, &others].concat()), count)
}

/// The largest cells make copies that are staged, and sliced.
fn cell_len() -> impl Strategy<Value = usize> {
    prop_oneof![6 => 1..300usize, 3 => 5000..9000usize, 1 => Just(MIB / 2 + 1)]
}

struct Machine<'a> {
    rig: &'a Rig,
    copy: &'a CopyKernel,
    cell_len: usize,
    buffers: Vec<DeviceBuffer<u32>>,
    /// What the buffers hold, and last what the lent memory holds.
    model: Vec<Vec<u32>>,
    downloads: Vec<(PendingCopy<PinnedBuffer<u32>>, Vec<u32>)>,
}

impl<'a> Machine<'a> {
    fn perform(
        &mut self,
        s: Scope<'_, 'a>,
        other: &Stream,
        lent: &Lent<'a, u32>,
        step: &Step,
        waits: bool,
    ) -> Result<()> {
        let Step { action, buffer: index, value, .. } = *step;
        let (rig, stream) = (self.rig, s.stream());
        let range = step.cells.start * self.cell_len..step.cells.end * self.cell_len;
        let [buffer, next] = self.buffers.get_disjoint_mut([index, (index + 1) % BUFFERS]).unwrap();
        let [model, next_model, lent_model] =
            self.model.get_disjoint_mut([index, (index + 1) % BUFFERS, BUFFERS]).unwrap();
        let (mut part, model) = (buffer.slice_mut(range.clone())?, &mut model[range.clone()]);
        // The other side of a copy lies elsewhere in its array.
        let front = ..range.len();
        match action {
            Action::Fill => {
                model.fill(value);
                stream.fill(part, value)
            }
            Action::Kernel => {
                apply_affine(model, value | 1, 0);
                rig.launch_affine(stream, part, value | 1, 0)
            }
            Action::UploadPageable | Action::UploadOwned => {
                model.copy_from_slice(&random(range.len(), value.into()));
                if action == Action::UploadPageable {
                    return stream.copy(&*model, part).map(drop);
                }
                Ok(stream.start_upload(rig.device.pinned_from(model)?, part).map(drop)?)
            }
            Action::DownloadPageable => {
                stream.download(&part).map(|values| assert_same(&values, model))
            }
            Action::DownloadOwned => {
                let pending =
                    stream.start_download(&part, rig.device.pinned_zeros(range.len())?)?;
                self.downloads.push((pending, model.to_vec()));
                Ok(())
            }
            Action::UploadLent => {
                model.copy_from_slice(&lent_model[front]);
                s.copy(&lent.slice(front)?, part).map(drop)
            }
            Action::DownloadLent => {
                lent_model[range.clone()].copy_from_slice(model);
                s.copy(&part, &lent.slice(range)?).map(drop)
            }
            Action::CopyToNext | Action::KernelToNext => {
                next_model[front].copy_from_slice(model);
                if action == Action::CopyToNext {
                    return s.copy(&part, next.slice_mut(front)?).map(drop);
                }
                self.copy.launch_on(stream, &part, next.slice_mut(front)?)
            }
            Action::Split => {
                let half = range.len() / 2;
                model.copy_within(..half, half);
                model[..half].fill(value);
                let (first, mut rest) = part.split_at_mut(half)?;
                s.copy(&first, rest.slice_mut(..half)?)?;
                other.fill(first, value)
            }
            Action::Replace => {
                self.model[index].fill(0);
                rig.device.zeros(CELLS * self.cell_len).map(|new| *buffer = new)
            }
            Action::Synchronize => stream.synchronize(),
            Action::ByHand => {
                model.fill(value);
                apply_affine(model, 3, 0);
                stream.fill(&mut part, value)?;
                stream.with_raw(|raw| {
                    let x = raw.write(part)?;
                    if waits {
                        other.wait_event(&stream.record()?)?;
                    }
                    // SAFETY: it is between two waits, or else the device checks for races.
                    unsafe { rig.launch_raw_affine(other, x, range.len()) }?;
                    stream.wait_event(&other.record()?)
                })
            }
        }
    }
}

/// Runs a program, without the wait of the step at `unordered`, and checks every byte.
fn run(
    rig: &Rig,
    copy: &CopyKernel,
    cell_len: usize,
    steps: &[Step],
    unordered: Option<usize>,
) -> Result<()> {
    let (shared, per_thread) = (rig.streams()?, rig.device.per_thread_stream());
    let streams: Vec<&Stream> = shared.iter().chain([&*per_thread]).collect();
    assert!(streams.iter().map(|stream| stream.kind()).eq(KINDS));
    let model: Vec<Vec<u32>> =
        (0..=BUFFERS).map(|seed| random(CELLS * cell_len, seed as u64)).collect();
    let buffers =
        model[..BUFFERS].iter().map(|values| rig.stream.upload(values)).collect::<Result<_>>()?;
    let mut host = rig.device.pinned_from(&model[BUFFERS])?;

    let (buffers, model, downloads) = rig.stream.scope(|s| {
        let lent = s.lend(&mut host);
        let mut machine = Machine { rig, copy, cell_len, buffers, model, downloads: Vec::new() };
        for (position, step) in steps.iter().enumerate() {
            let (s, other) = (s.on(streams[step.stream]), streams[step.other_stream]);
            machine.perform(s, other, &lent, step, Some(position) != unordered)?;
        }
        Ok((machine.buffers, machine.model, machine.downloads))
    })?;

    assert_same(&host, &model[BUFFERS]);
    for (pending, expected) in downloads {
        assert_same(&pending.wait()?, &expected);
    }
    for (buffer, expected) in buffers.into_iter().zip(&model) {
        assert_same(&rig.stream.download(&buffer)?, expected);
    }
    rig.device.synchronize()
}

const KINDS: [StreamKind; STREAMS] = [
    StreamKind::NonBlocking,
    StreamKind::Blocking,
    StreamKind::NonBlocking,
    StreamKind::Legacy,
    StreamKind::PerThread,
];

fn run_checked(
    rig: &Rig,
    seed: u64,
    cell_len: usize,
    steps: &[Step],
    unordered: Option<usize>,
) -> Result<()> {
    let rig = rig.fresh_checked(seed)?;
    run(&rig, &CopyKernel::new(&rig.device)?, cell_len, steps, unordered)
}

fn random_programs_match_a_sequential_model(rig: &Rig) -> Result<()> {
    let copy = CopyKernel::new(&rig.device)?;
    let checked =
        runner(100).run(&(cell_len(), steps(1..50), any::<u64>()), |(cell_len, steps, seed)| {
            if rig.on_gpu() {
                return Ok(run(rig, &copy, cell_len, &steps, None)?);
            }
            Ok(run_checked(rig, seed, cell_len, &steps, None)?)
        });
    checked.map_err(Error::user)
}

/// A GPU has no checker, so this runs on the CPU device in any case.
fn a_wait_that_is_taken_out_is_reported(rig: &Rig) -> Result<()> {
    let programs = (steps(0..15), step(vec![Action::ByHand]), steps(0..15), any::<u64>());
    let checked = runner(150).run(&programs, |(before, step, after, seed)| {
        let pair = [KINDS[step.stream], KINDS[step.other_stream]];
        let take_turns =
            pair.contains(&StreamKind::Legacy) && !pair.contains(&StreamKind::NonBlocking);
        let needs_wait = step.stream != step.other_stream && !take_turns;
        let steps = [&before[..], &[step], &after].concat();
        match run_checked(rig, seed, 10, &steps, Some(before.len())) {
            Err(Error::Race(race)) => {
                prop_assert!(needs_wait && race.later.operation.contains("affine"), "{race}")
            }
            ended => prop_assert!(ended.is_ok() && !needs_wait, "{ended:?}"),
        }
        Ok(())
    });
    checked.map_err(Error::user)
}
