//! Raw arrays: many copies as one job.

use gpuferry::{Batch, Error, RawArray, Result};

use crate::rig::{KIB, MIB, Rig, assert_error, assert_same, random, tripled};

crate::cases![
    arrays_of_any_sizes_go_up_and_come_down,
    a_batch_follows_the_stream,
    of_overlapping_destinations_the_later_wins,
    copies_within_the_device_are_queued,
    arrays_that_do_not_fit_are_refused,
];

fn on_host(values: &mut [u32]) -> RawArray {
    RawArray::on_host(values.as_mut_ptr().expose_provenance(), &[values.len()], 4)
}

fn on_device(address: u64, len: usize) -> RawArray {
    RawArray::on_device(address as usize, &[len], 4)
}

fn finish(batch: Batch<'_>, in_background: bool) -> Result<()> {
    if in_background { Ok(batch.run_async(())?.wait()?) } else { batch.run(|| Ok(())) }
}

fn arrays_of_any_sizes_go_up_and_come_down(rig: &Rig) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    for (case, count) in [0, 1, 3, 4, 5, 60, 700, 701].into_iter().enumerate() {
        let longest = |at: usize| [KIB, 9, KIB, 100 * KIB, MIB][if at < 10 { at % 5 } else { 0 }];
        let array = |at| random::<u32>(rng.usize(..longest(at)), at as u64);
        let mut sources = Vec::from_iter((0..count).map(array));
        let mut results = Vec::from_iter(sources.iter().map(|source| vec![0; source.len()]));
        // Every third is read backwards, and every fourth is big-endian.
        let describe = |(at, source): (usize, &mut Vec<u32>)| {
            let mut array = on_host(source);
            if at % 3 == 2 && !source.is_empty() {
                let last = array.address() + array.bytes() - 4;
                array = RawArray::on_host(last, array.shape(), 4).with_byte_strides(&[-4])?;
            }
            if at % 4 == 3 { array.byte_swapped(4) } else { Ok(array) }
        };
        let arrays = sources.iter_mut().enumerate().map(describe).collect::<Result<Vec<_>>>()?;
        let (mut up, mut down) = (rig.stream.batch(), rig.stream.batch());
        // SAFETY: the sources are left alone until the batch has ended.
        let places = unsafe { up.copy_to_new(&arrays) }?;
        finish(up, case % 2 == 1)?;
        for ((buffer, offset), result) in places.iter().zip(&mut results) {
            let source = on_device(buffer.device_ptr() + *offset as u64, result.len());
            // SAFETY: the same for both sides of these.
            unsafe { down.copy(&source, &on_host(result)) }?;
        }
        finish(down, case % 2 == 1)?;
        for (at, (mut expected, result)) in sources.into_iter().zip(results).enumerate() {
            if at % 3 == 2 {
                expected.reverse();
            }
            expected.iter_mut().filter(|_| at % 4 == 3).for_each(|word| *word = word.swap_bytes());
            assert_same(&result, &expected);
        }
    }
    Ok(())
}

fn a_batch_follows_the_stream(rig: &Rig) -> Result<()> {
    for in_background in [false, true] {
        let (values, mut back) = (random::<u32>(MIB, 2), vec![0; MIB]);
        let (mut buffer, mut batch) = (rig.stream.upload(&values)?, rig.stream.batch());
        rig.delay(&rig.stream)?;
        rig.launch_affine(&rig.stream, buffer.as_view_mut(), 3, 0)?;
        // In reverse, so that the parts are no neighbours in the order of the copies.
        for (at, part) in back.chunks_mut(KIB).enumerate().rev() {
            let source = on_device(buffer.device_ptr() + (4 * at * KIB) as u64, KIB);
            // SAFETY: the kernel is on this stream, and nothing else touches either side.
            unsafe { batch.copy(&source, &on_host(part)) }?;
        }
        finish(batch, in_background)?;
        assert_same(&back, &tripled(&values));
    }
    Ok(())
}

fn of_overlapping_destinations_the_later_wins(rig: &Rig) -> Result<()> {
    let buffer = rig.device.zeros::<u32>(2 * MIB)?;
    for (in_background, len, step) in
        [(false, KIB, 0), (true, MIB, 0), (true, KIB, 9), (false, MIB, 9)]
    {
        let mut sources = Vec::from_iter((0..6).map(|seed| random::<u32>(len, seed)));
        let (mut expected, mut batch) = (rig.stream.download(&buffer)?, rig.stream.batch());
        for (at, source) in sources.iter_mut().enumerate() {
            expected[at * step..][..len].copy_from_slice(source);
            let destination = on_device(buffer.device_ptr() + (4 * at * step) as u64, len);
            // SAFETY: nothing but the batch touches either side until it has ended.
            unsafe { batch.copy(&on_host(source), &destination) }?;
        }
        finish(batch, in_background)?;
        assert_same(&rig.stream.download(&buffer)?, &expected);
    }
    Ok(())
}

fn copies_within_the_device_are_queued(rig: &Rig) -> Result<()> {
    let values = random::<u8>(40 * KIB, 3);
    let (buffer, reader) = (rig.stream.upload(&values)?, rig.device.stream()?);
    let part = |at: usize| on_device(buffer.device_ptr() + (4 * KIB * at) as u64, KIB - at);
    let (mut batch, gate) = (rig.stream.batch(), rig.gate(&rig.stream)?);
    // SAFETY: `queue` keeps the source, and later reads of the new buffer come after the copies.
    let places = unsafe { batch.copy_to_new(&Vec::from_iter((0..10).map(part))) }?;
    batch.queue(&[&buffer])?;
    drop(buffer);
    gate.open();
    for (at, (new, offset)) in places.into_iter().enumerate() {
        let expected = &values[4 * KIB * at..][..4 * (KIB - at)];
        assert_same(&reader.download(new.slice(offset..offset + expected.len())?)?, expected);
    }
    Ok(())
}

fn arrays_that_do_not_fit_are_refused(rig: &Rig) -> Result<()> {
    let (mut values, buffer) = (vec![0; 9], rig.device.zeros::<u32>(9)?);
    let (host, device) = (on_host(&mut values), on_device(buffer.device_ptr(), 9));
    let mut batch = rig.stream.batch();
    // SAFETY: the batch never runs.
    let mut copy =
        |source: &RawArray, destination: &RawArray| unsafe { batch.copy(source, destination) };
    assert_error!(copy(&host, &host), InvalidArgument, "both sides");
    let mismatch =
        copy(&host, &on_device(buffer.device_ptr(), 8)).map_err(|error: Error| error.to_string());
    assert!(mismatch.is_err_and(|message| message.contains("[9]") && message.contains("[8]")));
    assert!(copy(&host, &device.clone().with_byte_strides(&[0])?).is_err());
    assert!(copy(&host.clone().with_byte_strides(&[isize::MAX])?, &device).is_err());
    copy(&host, &device)?;
    assert_error!(batch.queue(&[]), InvalidArgument, "host memory");
    Ok(())
}
