//! Safe code can't race a copy, and doesn't wait for work that it has nothing to do with.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use gpuferry::{Error, Result};

use crate::rig::{MIB, RACE_SIZES, Rig, assert_error, assert_same, panic_quietly, random};

crate::cases![
    a_blocking_upload_has_read_its_source,
    a_blocking_download_sees_earlier_work,
    a_blocking_upload_is_seen_by_every_stream,
    a_scope_waits_after_an_error_or_a_panic,
    a_scope_waits_for_every_stream_that_it_used,
    pinned_copies_return_at_once_on_a_busy_stream,
    a_dropped_buffer_is_not_reused_under_a_copy,
    a_writer_waits_for_every_reader,
    a_use_waits_for_its_dependency_and_not_for_later_work,
    the_halves_of_a_split_are_independent,
    a_stalled_stream_holds_up_no_other,
    dropping_does_not_wait,
    events_order_streams_and_time_them,
];

fn a_blocking_upload_has_read_its_source(rig: &Rig) -> Result<()> {
    for size in RACE_SIZES {
        let mut buffer = rig.device.zeros::<u8>(size)?;
        for source in [&mut vec![1; size][..], &mut rig.device.pinned_from(&vec![1; size])?] {
            rig.delay(&rig.stream)?;
            rig.stream.copy(&*source, &mut buffer)?;
            source.fill(2);
            assert_same(&rig.stream.download(&buffer)?, &vec![1; size]);
        }
    }
    Ok(())
}

fn a_blocking_download_sees_earlier_work(rig: &Rig) -> Result<()> {
    let other = rig.device.stream()?;
    for size in RACE_SIZES {
        let mut buffer = rig.device.zeros::<u8>(size)?;
        for (writer, value) in [(&rig.stream, 7), (&other, 8)] {
            rig.delay(writer)?;
            writer.fill(&mut buffer, value)?;
            assert_same(&rig.stream.download(&buffer)?, &vec![value; size]);
        }
    }
    Ok(())
}

fn a_blocking_upload_is_seen_by_every_stream(rig: &Rig) -> Result<()> {
    let reader = rig.device.stream()?;
    let (mut source, mut buffer) = (vec![0u32; MIB / 2], rig.device.zeros(MIB / 2)?);
    let mut end = rig.device.pinned_zeros::<u32>(4)?;
    for round in 1..=1000 {
        source[MIB / 2 - 4..].fill(round);
        rig.stream.copy(&source, &mut buffer)?;
        reader.copy(buffer.slice(MIB / 2 - 4..)?, &mut end)?;
        assert_eq!(*end, [round; 4]);
    }
    Ok(())
}

fn a_scope_waits_after_an_error_or_a_panic(rig: &Rig) -> Result<()> {
    let sevens = rig.stream.upload(&vec![7u8; MIB])?;
    for panics in [false, true] {
        let mut result = rig.device.pinned_zeros::<u8>(MIB)?;
        rig.delay(&rig.stream)?;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            rig.stream.scope(|s| -> Result<()> {
                s.copy(&sevens, &mut result)?;
                if panics { panic_quietly() } else { Err(Error::user("as the test asked")) }
            })
        }));
        assert_same(&result, &vec![7; MIB]);
        assert_eq!(outcome.is_err(), panics);
        if let Ok(returned) = outcome {
            assert_error!(returned, User, "as the test asked");
        }
    }
    Ok(())
}

fn a_scope_waits_for_every_stream_that_it_used(rig: &Rig) -> Result<()> {
    let other = rig.device.stream()?;
    let (sevens, mut result) =
        (rig.stream.upload(&vec![7u8; MIB])?, rig.device.pinned_zeros::<u8>(MIB)?);
    rig.delay(&other)?;
    rig.stream.scope(|s| s.on(&other).copy(&sevens, &mut result))?;
    assert_same(&result, &vec![7; MIB]);
    Ok(())
}

fn pinned_copies_return_at_once_on_a_busy_stream(rig: &Rig) -> Result<()> {
    for size in RACE_SIZES {
        let (source, mut result) =
            (rig.device.pinned_from(&random::<u8>(size, 1))?, rig.device.pinned_zeros(size)?);
        let (mut first, mut second) = (rig.device.zeros(size)?, rig.device.zeros(size)?);
        rig.device.synchronize()?;
        let gate = rig.gate(&rig.stream)?;
        rig.stream.scope(|s| {
            s.copy(&source[..], &mut first)?;
            s.copy(&first, &mut second)?;
            s.copy(&second, &mut result)?;
            gate.open();
            Ok(())
        })?;
        assert_same(&result, &source);
    }
    Ok(())
}

fn a_dropped_buffer_is_not_reused_under_a_copy(rig: &Rig) -> Result<()> {
    let other = rig.device.stream()?;
    for size in RACE_SIZES {
        let values = random::<u8>(size, 2);
        let (buffer, mut result) = (rig.stream.upload(&values)?, rig.device.pinned_zeros(size)?);
        rig.delay(&rig.stream)?;
        rig.stream.scope(|s| {
            s.copy(&buffer, &mut result)?;
            drop(buffer);
            other.fill(&mut rig.device.zeros::<u8>(size)?, 9)?;
            other.synchronize()
        })?;
        assert_same(&result, &values);
    }
    Ok(())
}

fn a_writer_waits_for_every_reader(rig: &Rig) -> Result<()> {
    let (second, writer) = (rig.device.stream()?, rig.device.stream()?);
    for size in RACE_SIZES {
        for staged_write in [false, true] {
            let (values, new) = (random::<u8>(size, 3), vec![9; size]);
            let mut buffer = rig.stream.upload(&values)?;
            let (mut slow, mut fast) =
                (rig.device.pinned_zeros(size)?, rig.device.pinned_zeros(size)?);
            rig.delay(&rig.stream)?;
            rig.stream.scope(|s| {
                s.copy(&buffer, &mut slow)?;
                s.on(&second).copy(&buffer, &mut fast)?;
                if staged_write {
                    writer.copy(&new, &mut buffer).map(drop)
                } else {
                    writer.fill(&mut buffer, 9)
                }
            })?;
            assert_same(&slow, &values);
            assert_same(&fast, &values);
            assert_same(&second.download(&buffer)?, &new);
        }
    }
    Ok(())
}

fn a_use_waits_for_its_dependency_and_not_for_later_work(rig: &Rig) -> Result<()> {
    let (other, mut buffer) = (rig.device.stream()?, rig.device.zeros::<u8>(1000)?);
    rig.delay(&rig.stream)?;
    rig.stream.fill(&mut buffer, 5)?;
    let gate = rig.gate(&rig.stream)?;
    assert_same(&other.download(&buffer)?, &[5; 1000]);
    gate.open();
    Ok(())
}

fn the_halves_of_a_split_are_independent(rig: &Rig) -> Result<()> {
    let (other, mut buffer) = (rig.device.stream()?, rig.stream.upload(&[0u8; 2000])?);
    let (front, mut back) = buffer.split_at_mut(1000)?;
    other.fill(&mut back, 0)?;
    let gate = rig.gate(&rig.stream)?;
    rig.stream.fill(front, 1)?;
    other.fill(&mut back, 2)?;
    assert_same(&other.download(&back)?, &[2; 1000]);
    gate.open();
    assert_same(&other.download(&buffer)?, &[[1; 1000], [2; 1000]].concat());
    Ok(())
}

fn a_stalled_stream_holds_up_no_other(rig: &Rig) -> Result<()> {
    let (values, other) = (random::<u8>(64 * MIB, 4), rig.device.stream()?);
    let mut stalled = rig.stream.upload(&values)?;
    let gate = rig.gate(&rig.stream)?;
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| rig.stream.copy(&values, &mut stalled));
        // Not even the stalled stream's own upload waits, as its destination is new.
        assert_same(&other.download(&rig.stream.upload(&values)?)?, &values);
        gate.open();
        waiting.join().unwrap().map(drop)
    })
}

fn dropping_does_not_wait(rig: &Rig) -> Result<()> {
    let (idle, mut busy) = (rig.stream.upload(&[1u8; 99])?, rig.device.zeros::<u8>(64 * MIB)?);
    let (pinned, stream) = (rig.device.pinned_zeros::<u8>(MIB)?, rig.device.stream()?);
    let code = gpuferry::CopyKernel::new(&rig.device)?;
    rig.device.synchronize()?;
    let gate = rig.gate(&stream)?;
    stream.fill(&mut busy, 1)?;
    drop((idle, busy, pinned, stream, code));
    gate.open();
    Ok(())
}

fn events_order_streams_and_time_them(rig: &Rig) -> Result<()> {
    let other = rig.device.stream()?;
    let start = rig.stream.record()?;
    rig.delay(&rig.stream)?;
    other.wait_event(&rig.stream.record()?)?;
    let end = other.record()?;
    assert!(end.elapsed_since(&start)? >= Duration::from_millis(95));
    assert!(end.is_complete()?);
    assert_eq!(start.elapsed_since(&end)?, Duration::ZERO);
    Ok(())
}
