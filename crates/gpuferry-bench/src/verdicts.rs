//! `gpuferry bench verdicts`: programs with one fault each, what their traces say, and what
//! following that advice gains.

use std::time::Duration;

use anyhow::Result;
use gpuferry::trace::Cause;
use gpuferry::trace::MemoryKind::{self, Ordinary, Pinned};
use gpuferry::{Device, DeviceSelector, Gather, Layout, RouteChoice, Stream};
use gpuferry_report::{Bound, Check, Report, milliseconds, progress};

use super::workload::{ELEMENT, Run, Workload};
use crate::measure::{Sample, contest, ratio, timed, traced};
use crate::section::Section;
use crate::sizes::MIB;

/// The most that the measured gain may differ from the promised one, as a factor.
const MOST_ERROR: f64 = 1.4;
/// What stands for that factor if the verdict names another cause.
const WRONG_VERDICT: f64 = 99.0;
const SMALL_COPY: usize = 4 << 10;
const SMALL_CHUNK: usize = 64 << 10;
const HAND_MADE_CHUNKS: usize = 16;

struct Setting<'a> {
    workload: Workload,
    bytes: usize,
    device: &'a Device,
    /// It has two workers.
    capped: Device,
    is_mended: bool,
}

/// A program's name, its fault, the length of its kernel in uploads, and the program.
type Case = (&'static str, Cause, u32, fn(&mut Setting<'_>) -> Result<Sample>);

const CASES: [Case; 13] = [
    ("at-the-link", Cause::TransferBound, 0, |s| s.sample(Pinned, |run| run.pipeline())),
    ("long-kernel", Cause::KernelBound, 4, |s| s.sample(Pinned, |run| run.pipeline())),
    ("two-workers", Cause::HostBound, 0, |s| {
        let device = s.used_device(Cause::HostBound).clone();
        s.sample(Ordinary, |run| Ok(run.pipeline_on(&device, |pipeline| pipeline)?.1))
    }),
    ("pageable", Cause::DriverRoute, 0, |s| {
        let route = if s.is_mended { RouteChoice::Auto } else { RouteChoice::Driver };
        let stream = s.device.stream_builder().route(route).build()?;
        s.sample(Ordinary, |run| run.blocking(&stream))
    }),
    ("blocking", Cause::BlockingCalls, 1, |s| s.or_pipeline(|run| run.blocking(&run.streams[0]))),
    ("one-stream", Cause::NoOverlap, 1, |s| s.or_pipeline(|run| run.serial())),
    ("legacy-stream", Cause::LegacyStream, 1, by_hand),
    ("small-copies", Cause::SmallCopies, 0, in_pieces),
    ("padded", Cause::Padding, 0, padded),
    ("one-channel", Cause::NarrowRows, 0, one_channel),
    ("two-chunks", Cause::TooFewChunks, 1, |s| {
        s.or_pipeline(|run| run.in_chunks_of(size_of_val(run.input) / 2))
    }),
    ("depth-one", Cause::TooFewChunks, 1, |s| {
        s.or_pipeline(|run| Ok(run.pipeline_on(&run.device(), |pipeline| pipeline.depth(1))?.1))
    }),
    ("tiny-chunks", Cause::TooManyChunks, 0, |s| {
        s.or_pipeline(|run| run.in_chunks_of(SMALL_CHUNK))
    }),
];

pub fn run(
    report: &mut Report,
    device: &Device,
    selector: DeviceSelector,
    quick: bool,
) -> Result<()> {
    let mut section = Section::new(report, device, "verdicts", quick);
    let bytes = match (section.on_gpu(), quick) {
        (true, false) => 256 * MIB,
        (true, true) | (false, false) => 32 * MIB,
        (false, true) => 4 * MIB,
    };
    let (bar, mut workload) = (progress::steps(CASES.len()), Workload::new(device, bytes)?);
    let (steps, capped) =
        (workload.steps_of_an_upload(bytes)?, Device::builder().workers(2).open(selector)?);
    let (mut setting, mut lines) =
        (Setting { workload, bytes, device, capped, is_mended: false }, Vec::new());
    for case in CASES {
        bar.set_message(case.0);
        setting.workload.churn.steps = (case.2 * steps).max(1);
        lines.push(examine(&mut section, &mut setting, case)?);
        bar.inc(1);
    }
    let header =
        ["program", "its fault", "verdict", "ms", "mended ms", "promised", "gained", "bytes"];
    section.report.table(&header, lines);
    section.finish();
    Ok(())
}

fn examine(
    section: &mut Section<'_>,
    setting: &mut Setting<'_>,
    (name, fault, _, program): Case,
) -> Result<Vec<String>> {
    let (rounds, mut traces) = (section.rounds(3, 7), Vec::new());
    let timings = contest(&[false, true], rounds, |is_mended| {
        setting.is_mended = is_mended;
        program(setting)
    })?;
    // These come last, as the run after a long trace waits milliseconds for malloc to sort its remains.
    setting.is_mended = false;
    let device = setting.used_device(fault).clone();
    let when_traced = contest(&[()], rounds, |()| {
        let (sample, trace) = traced(&device, &format!("verdicts/{name}"), || program(setting))?;
        traces.push(trace);
        Ok(sample)
    })?;
    traces[1..].sort_by_key(|trace| trace.elapsed());
    let trace = traces.swap_remove(traces.len() / 2);
    let (verdict, gained) = (trace.verdict(), ratio(timings[0].median, timings[1].median));
    let check =
        Check::from(timings.iter().chain(&when_traced).all(|timing| timing.check == Check::Right));

    let mut result = section.result(name, &timings[0]);
    result.verified = check;
    let result = result.with("fault", fault.to_string()).with("cause", verdict.cause.to_string());
    section
        .report
        .results
        .push(result.with("promised_gain", verdict.gain).with("measured_gain", gained));
    section.report.recorded.traces.push(trace);
    if !section.quick {
        let error = if verdict.cause == fault {
            (gained / verdict.gain).max(verdict.gain / gained)
        } else {
            WRONG_VERDICT
        };
        section.aim(
            format!("{name}: the right verdict, with a gain off by"),
            error,
            Bound::AtMost(MOST_ERROR),
        );
    }
    let [before, after] = [0, 1]
        .map(|index| timings[index].show(format!("{:.2}", milliseconds(timings[index].median))));
    let [promised, gained] = [verdict.gain, gained].map(|gain| format!("{gain:.2}"));
    Ok(vec![
        name.into(),
        fault.to_string(),
        verdict.cause.to_string(),
        before,
        after,
        promised,
        gained,
        check.to_string(),
    ])
}

impl Setting<'_> {
    fn used_device(&self, fault: Cause) -> &Device {
        if fault == Cause::HostBound && !self.is_mended { &self.capped } else { self.device }
    }

    fn sample(
        &mut self,
        memory: MemoryKind,
        program: impl FnOnce(&mut Run<'_>) -> Result<Duration>,
    ) -> Result<Sample> {
        self.workload.sample(memory, self.bytes, program)
    }

    /// For a program on pinned memory that a default pipeline mends.
    fn or_pipeline(&mut self, program: fn(&mut Run<'_>) -> Result<Duration>) -> Result<Sample> {
        self.sample(
            Pinned,
            if self.is_mended { |run: &mut Run<'_>| run.pipeline() } else { program },
        )
    }
}

/// Chunks with a stream for each stage. The fault is in the streams' kinds alone.
fn by_hand(setting: &mut Setting<'_>) -> Result<Sample> {
    let (device, is_mended) = (setting.device, setting.is_mended);
    let named = |name| device.stream_builder().name(name).blocking(!is_mended).build();
    let (up, down) = (named("uploads")?, named("downloads")?);
    let compute = if is_mended { named("kernels")? } else { device.legacy_stream() };
    setting.sample(Pinned, |run| Ok(timed(|| on_three_streams(run, [&up, &compute, &down]))?.1))
}

fn on_three_streams(run: &mut Run<'_>, [up, compute, down]: [&Stream; 3]) -> gpuferry::Result<()> {
    let len = run.input.len() / HAND_MADE_CHUNKS;
    let on_host = run.input.chunks(len).zip(run.output.chunks_mut(len));
    let on_device = run.on_input.chunks_mut(len)?.zip(run.on_output.chunks_mut(len)?);
    up.scope(|s| {
        for ((input, output), (mut on_input, mut on_output)) in on_host.zip(on_device) {
            s.copy(input, &mut on_input)?;
            run.churn.launch(compute, &on_input, &mut on_output)?;
            s.on(down).copy(&on_output, output)?;
        }
        Ok(())
    })
}

fn in_pieces(setting: &mut Setting<'_>) -> Result<Sample> {
    let is_mended = setting.is_mended;
    setting.workload.sample(Ordinary, setting.bytes / 8, |run| {
        let (stream, mut pieces) = (&run.streams[0], run.input.chunks(SMALL_COPY / ELEMENT));
        let work = || {
            if is_mended {
                stream.copy(Gather::new(pieces), &mut run.on_input)?;
            } else {
                let mut places = run.on_input.chunks_mut(SMALL_COPY / ELEMENT)?;
                places.try_for_each(|place| {
                    stream.copy(pieces.next().unwrap_or_default(), place).map(drop)
                })?;
            }
            run.compute_and_download(stream)
        };
        Ok(timed(work)?.1)
    })
}

/// Rows that fill a quarter of their pitch go up and come down again.
fn padded(setting: &mut Setting<'_>) -> Result<Sample> {
    let pitch = setting.device.info().pitch_alignment.max(4 * ELEMENT) / ELEMENT;
    let Run { input, output, streams: [stream, _], .. } =
        setting.workload.prepare(Pinned, setting.bytes)?;
    let mut image = setting.device.pitched_zeros::<u32>([input.len() / pitch, pitch / 4])?;
    let rows = image.layout();
    let (_, time) = timed(|| {
        if setting.is_mended {
            stream.copy(rows.over(input), &mut image)?;
            return stream.copy(&image, rows.over(&mut *output));
        }
        stream.copy(input, image.padded_mut())?;
        stream.copy(image.padded(), &mut *output)
    })?;
    let mut pairs = input.chunks(pitch).zip(output.chunks(pitch));
    Ok(Sample { time, right: pairs.all(|(sent, back)| sent[..pitch / 4] == back[..pitch / 4]) })
}

/// One of four interleaved channels goes up. Mended, the channels lie one after the other.
fn one_channel(setting: &mut Setting<'_>) -> Result<Sample> {
    let Run { input, mut on_input, streams: [stream, _], .. } =
        setting.workload.prepare(Ordinary, setting.bytes)?;
    let (len, step) = (input.len() / 4, if setting.is_mended { 1 } else { 4 });
    let (channel, mut place) =
        (Layout::contiguous([len * step])?.step(0, step as isize)?, on_input.slice_mut(..len)?);
    let (_, time) = timed(|| stream.copy(channel.over(input), &mut place))?;
    Ok(Sample {
        time,
        right: stream.download(&place)?.iter().eq(input.iter().step_by(step).take(len)),
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn no_timed_run_follows_a_traced_one() -> Result<()> {
        static TRACED: Mutex<Vec<bool>> = Mutex::new(Vec::new());
        let device = &Device::builder().open(DeviceSelector::Cpu)?;
        let (workload, capped) = (Workload::new(device, MIB)?, device.clone());
        let case: Case = ("any", Cause::TransferBound, 0, |s| {
            TRACED.lock().unwrap().push(crate::measure::is_traced());
            s.sample(Pinned, |run| run.pipeline())
        });
        examine(
            &mut Section::new(&mut Report::default(), device, "verdicts", true),
            &mut Setting { workload, bytes: MIB, device, capped, is_mended: false },
            case,
        )?;
        assert_eq!(*TRACED.lock().unwrap(), [[false; 4], [false; 4], [true; 4]].concat());
        Ok(())
    }
}
