//! Shaped copies are ordered as flat ones are, whichever route they take.

use gpuferry::{Layout, Result, Route};

use crate::placement::{CHOICES, host};
use crate::rig::{Rig, assert_error, assert_same, random};

crate::cases![
    every_route_comes_after_pending_work_and_before_later_work,
    pinned_memory_of_any_layout_is_queued_at_once,
    a_stalled_repacking_holds_up_nobody,
    a_copy_within_the_device_needs_no_scope,
];

const SHAPE: [usize; 2] = [1500, 200];
const LEN: usize = SHAPE[0] * SHAPE[1];

fn every_route_comes_after_pending_work_and_before_later_work(rig: &Rig) -> Result<()> {
    let (rows, other) = (Layout::pitched(SHAPE, 1024)?.step(0, -1)?, rig.device.stream()?);
    for (choice, pinned) in CHOICES.into_iter().flat_map(|choice| [(choice, false), (choice, true)])
    {
        let stream = rig.device.stream_builder().route(choice).blocking(pinned).build()?;
        let (values, mut image) = (random::<u32>(1500 * 256, 1), rig.device.pitched_zeros(SHAPE)?);
        let (source, mut result) = (host(rig, &values, pinned)?, host(rig, &values, pinned)?);
        rig.delay(&other)?;
        // Only the last row, which a copy that minds just its first bytes would overtake.
        let last_row = image.padded().len() - 256..;
        other.fill(image.padded_mut().slice_mut(last_row)?, 7)?;
        stream.scope(|s| {
            s.copy(rows.over(&source[..]), &mut image)?;
            s.on(&other).copy(&image, rows.over(&mut result[..]))?;
            stream.fill(image.padded_mut(), 9)
        })?;
        assert_same(&result, &values);
    }
    Ok(())
}

fn pinned_memory_of_any_layout_is_queued_at_once(rig: &Rig) -> Result<()> {
    let values = random::<u32>(LEN, 2);
    let whole = Layout::contiguous(SHAPE)?;
    for layout in [whole.crop([1..299, 3..190])?, whole.transpose(), whole.step(1, -3)?] {
        let mut memory = rig.device.pinned_from(&[&values[..], &[0; LEN]].concat())?;
        let (mut first, mut second) =
            (rig.device.zeros(layout.len())?, rig.device.pitched_zeros(layout.shape())?);
        // The first use of a kind of work may load the driver's own kernels, which waits.
        for gated in [false, true] {
            let gate = gated.then(|| rig.gate(&rig.stream)).transpose()?;
            memory[LEN..].fill(0);
            rig.stream.scope(|s| {
                let (front, back) = s.lend(&mut memory).split_at(LEN)?;
                s.copy(layout.over(front), &mut first)?;
                s.copy(&first, &mut second)?;
                s.copy(&second, layout.over(back))?;
                Ok(gate.map(|gate| gate.open()))
            })?;
        }
        let [sent, returned] =
            [&values, &memory[LEN..]].map(|all| rig.stream.upload(layout.over(all)));
        assert_same(&rig.stream.download(&returned?)?, &rig.stream.download(&sent?)?);
    }
    Ok(())
}

fn a_stalled_repacking_holds_up_nobody(rig: &Rig) -> Result<()> {
    let (values, transposed) = (random::<u32>(LEN, 3), Layout::contiguous(SHAPE)?.transpose());
    let (stalled, mut late) = (rig.device.stream()?, rig.device.zeros(LEN)?);
    let expected: Vec<_> = (0..LEN).map(|at| values[at % 1500 * 200 + at / 1500]).collect();
    rig.stream.copy(transposed.over(&values), &mut late)?;
    stalled.fill(&mut late, 0)?;
    let gate = rig.gate(&stalled)?;
    std::thread::scope(|scope| {
        let held = scope.spawn(|| stalled.copy(transposed.over(&values), &mut late));
        assert_same(
            &rig.stream.download(&rig.stream.upload(transposed.over(&values))?)?,
            &expected,
        );
        gate.open();
        held.join().unwrap().map(|report| assert_eq!(report.route, Route::Repacked))
    })?;
    assert_same(&stalled.download(&late)?, &expected);
    Ok(())
}

fn a_copy_within_the_device_needs_no_scope(rig: &Rig) -> Result<()> {
    let (values, transposed) = (random::<u32>(LEN, 4), Layout::contiguous(SHAPE)?.transpose());
    let (source, other) = (rig.stream.upload(&values)?, rig.device.stream()?);
    // SAFETY: the copy writes all of it.
    let mut result = unsafe { rig.device.unwritten(LEN) }?;
    assert_error!(rig.stream.queue_copy(&values, &mut result), InvalidArgument, "host memory");
    let gate = rig.gate(&rig.stream)?;
    rig.stream.queue_copy(transposed.over(&source), &mut result)?;
    drop(source);
    let _successor = other.upload(&vec![0u32; LEN])?;
    gate.open();
    assert_same(
        &other.download(&result)?,
        &other.download(&other.upload(transposed.over(&values))?)?,
    );
    Ok(())
}
