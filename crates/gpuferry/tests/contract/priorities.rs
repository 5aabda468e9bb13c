//! Priorities, and bulk copies that make way for urgent ones.

use gpuferry::{FramePipeline, Pipeline, Priority, Result, Stream};

use crate::rig::{KIB, MIB, Rig, apply_affine, assert_error, assert_same, random, tripled};

crate::cases![
    priorities_follow_the_devices_range,
    a_bulk_copy_is_queued_at_once_and_keeps_its_place,
    a_sliced_copy_takes_its_turn_with_the_legacy_stream,
    urgent_and_bulk_copies_share_the_link,
    a_pipeline_makes_way_too,
    a_pipeline_takes_a_priority,
];

fn stream(rig: &Rig, priority: Priority) -> Result<Stream> {
    rig.device.stream_builder().priority(priority).build()
}

fn priorities_follow_the_devices_range(rig: &Rig) -> Result<()> {
    let range = rig.device.info().priority_range.clone();
    let (high, low) = (stream(rig, Priority::High)?, stream(rig, Priority::Low)?);
    assert_eq!(high.priority().zip(low.priority()).map(|(high, low)| high..=low), range);
    assert!(high.is_urgent() && !low.is_urgent() && !stream(rig, Priority::Level(0))?.is_urgent());
    let remedy = if range.is_some() { "most urgent" } else { "no priorities" };
    assert_error!(stream(rig, Priority::Level(-99)), InvalidArgument, "-99", remedy);
    for level in range.into_iter().flatten() {
        let made = stream(rig, Priority::Level(level))?;
        let borrowed = rig.borrow(&made)?;
        assert_eq!((borrowed.priority(), borrowed.is_urgent()), (Some(level), level < 0));
    }
    Ok(())
}

fn a_bulk_copy_is_queued_at_once_and_keeps_its_place(rig: &Rig) -> Result<()> {
    let _urgent = stream(rig, Priority::High)?;
    // The last slice falls on the copy's own stream, and then on the second one.
    for len in [4 * MIB + 1, 8 * MIB] {
        let source = rig.device.pinned_from(&random::<u32>(len, 1))?;
        let (mut result, mut buffer) = (rig.device.pinned_zeros(len)?, rig.device.zeros(len)?);
        let (expected, x) = (tripled(&source), buffer.device_ptr());
        rig.on_each_kind(|stream| {
            let library = rig.borrow(stream)?;
            stream.fill(&mut buffer, 0)?;
            let gate = rig.gate(stream)?;
            stream.scope(|s| {
                s.copy(&source, &mut buffer)?;
                // SAFETY: it is on the same stream as the work before and after it.
                unsafe { rig.launch_raw_affine(&library, x, len) }?;
                s.copy(&buffer, &mut result)?;
                gate.open();
                Ok(())
            })?;
            assert_same(&result, &expected);
            result.fill(0);
            Ok(())
        })?;
    }
    Ok(())
}

fn a_sliced_copy_takes_its_turn_with_the_legacy_stream(rig: &Rig) -> Result<()> {
    let ([_, blocking, _urgent, legacy], len) = (&rig.streams()?, 8 * MIB);
    let source = rig.device.pinned_from(&random::<u32>(len, 3))?;
    let mut buffer = rig.device.zeros(len)?;
    for (copier, other) in [(blocking, legacy), (legacy, blocking)] {
        // The lengths make the download begin and end on either stream.
        for part in [len - 1, 6 * MIB, 3 * MIB, 3 * MIB] {
            let (mut result, x) = (rig.device.pinned_zeros(part)?, buffer.device_ptr());
            copier.scope(|s| {
                s.copy(&source[..part], buffer.slice_mut(..part)?)?;
                // SAFETY: CUDA orders the two streams' work as it is queued.
                unsafe {
                    rig.launch_raw_affine(other, x, part)?;
                    rig.delay(other)?;
                    rig.launch_raw_affine(other, x, part)?;
                }
                s.copy(buffer.slice(..part)?, &mut result)
            })?;
            assert_same(&result, &tripled(&tripled(&source[..part])));
        }
    }
    Ok(())
}

fn urgent_and_bulk_copies_share_the_link(rig: &Rig) -> Result<()> {
    let round_trips = |stream: &Stream, sizes: &[usize]| {
        sizes.iter().try_for_each(|&size| {
            let values = random::<u8>(size, size as u64);
            stream.download(&stream.upload(&values)?).map(|back| assert_same(&back, &values))
        })
    };
    let urgent = stream(rig, Priority::High)?;
    std::thread::scope(|scope| {
        let bulk = scope.spawn(|| round_trips(&rig.stream, &[90 * MIB + 1, 33 * MIB]));
        round_trips(&urgent, &[KIB, 300 * KIB, MIB, 5 * MIB + 1, 50 * MIB].repeat(2))?;
        bulk.join().unwrap()
    })?;
    assert!(rig.device.memory_stats().staging_pinned <= 128 * MIB);
    Ok(())
}

fn a_pipeline_makes_way_too(rig: &Rig) -> Result<()> {
    let (_urgent, mut expected) = (stream(rig, Priority::High)?, random::<u32>(12 * MIB, 2));
    let (mut pageable, mut pinned) = (expected.clone(), rig.device.pinned_from(&expected)?);
    apply_affine(&mut expected, 3, 0);
    for (host, rows) in [(&mut pageable[..], 3 * MIB), (&mut pinned, MIB + 1)] {
        Pipeline::new(&rig.device)
            .in_place(&mut *host)
            .chunk_rows(rows)
            .run(|chunk| rig.affine_chunk(chunk))?;
        assert_same(host, &expected);
    }
    Ok(())
}

fn a_pipeline_takes_a_priority(rig: &Rig) -> Result<()> {
    // The streams are reused, so normal comes again after high.
    for priority in [Priority::Normal, Priority::High, Priority::Normal] {
        let (model, mut values) = (stream(rig, priority)?, random::<u32>(3 * MIB, 4));
        let (wanted, expected) = ((model.priority(), model.is_urgent()), tripled(&values));
        let check = |stream: &Stream| assert_eq!((stream.priority(), stream.is_urgent()), wanted);
        let pipeline = Pipeline::new(&rig.device).in_place(&mut values).chunk_rows(MIB);
        pipeline.priority(priority).run(|chunk| {
            check(chunk.stream());
            rig.affine_chunk(chunk)
        })?;
        assert_same(&values, &expected);
        let compute = |chunk: &gpuferry::Chunk<'_>| {
            check(chunk.stream());
            Ok(())
        };
        FramePipeline::new(&rig.device).priority(priority).run(
            [values],
            compute,
            |_, _: &[u32]| Ok(()),
        )?;
    }
    let refused =
        Pipeline::new(&rig.device).input(&[1]).priority(Priority::Level(-99)).run(|_| Ok(()));
    assert_error!(refused, InvalidArgument, "-99");
    Ok(())
}
