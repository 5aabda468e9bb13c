//! Work that reaches gpuferry's memory through raw pointers and handles.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use gpuferry::{Device, Error, Pipeline, Result};

use crate::rig::{MIB, Rig, assert_same, panic_quietly, random, tripled};

crate::cases![
    raw_work_is_ordered_at_both_ends_even_if_it_fails,
    a_chunk_gives_its_pointers_and_its_stream,
    a_foreign_buffer_keeps_its_owner_until_its_work_has_ended,
    an_owner_that_holds_a_buffer_goes_with_the_device,
    a_stray_pointer_is_refused,
    new_zeros_are_ready_for_raw_work,
    the_devices_event_follows_every_stream,
];

fn raw_work_is_ordered_at_both_ends_even_if_it_fails(rig: &Rig) -> Result<()> {
    let (raw_stream, reader) = (rig.device.stream()?, rig.device.stream()?);
    let mut buffer = rig.device.zeros::<u32>(MIB)?;
    let endings: [fn() -> Result<()>; 3] =
        [|| Ok(()), || Err(Error::user("no luck")), || panic_quietly()];
    for (value, ending) in (1..).zip(endings) {
        rig.delay(&rig.stream)?;
        rig.stream.fill(&mut buffer, value)?;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            raw_stream.with_raw(|raw| {
                let x = raw.write(&mut buffer)?;
                rig.delay(&raw_stream)?;
                // SAFETY: `with_raw` orders it.
                unsafe { rig.launch_raw_affine(&raw_stream, x, MIB) }.and_then(|()| ending())
            })
        }));
        assert_eq!(matches!(outcome, Ok(Ok(()))), value == 1);
        assert_same(&reader.download(&buffer)?, &tripled(&vec![value; MIB]));
    }
    Ok(())
}

fn a_chunk_gives_its_pointers_and_its_stream(rig: &Rig) -> Result<()> {
    let values = random::<u32>(3 * MIB + 1, 1);
    let expected: Vec<_> = values.chunks(MIB / 2).flat_map(tripled).collect();
    for host in [&mut values.clone()[..], &mut rig.device.pinned_from(&values)?] {
        Pipeline::new(&rig.device).in_place(&mut *host).chunk_rows(MIB / 2).run(|chunk| {
            let (library, x) =
                (rig.borrow(chunk.stream())?, chunk.in_place::<u32>(0)?.device_ptr());
            // SAFETY: the pipeline orders what is queued on the chunk's stream.
            unsafe { rig.launch_raw_affine(&library, x, chunk.rows()) }
        })?;
        assert_same(host, &expected);
    }
    Ok(())
}

fn a_foreign_buffer_keeps_its_owner_until_its_work_has_ended(rig: &Rig) -> Result<()> {
    let (values, witness) = (random::<u32>(MIB, 2), Arc::new(()));
    let (theirs, result) = (rig.stream.upload(&values)?, rig.device.pinned_zeros(MIB - 1)?);
    let second = theirs.slice(1..)?.device_ptr();
    // SAFETY: the range lies in the owner's memory, which nothing else uses.
    let wrapped =
        unsafe { rig.device.foreign_buffer::<u32, _>(second, MIB - 1, (theirs, witness.clone())) }?;
    let gate = rig.gate(&rig.stream)?;
    let download = rig.stream.start_download(&wrapped, result)?;
    drop(wrapped);
    let kept = Arc::strong_count(&witness) == 2;
    assert!(!gate.open() || kept);
    assert_same(&download.wait()?, &values[1..]);
    rig.stream.synchronize()?;
    assert_eq!((Arc::strong_count(&witness), rig.device.memory_stats().device_in_use), (1, 0));
    Ok(())
}

fn an_owner_that_holds_a_buffer_goes_with_the_device(rig: &Rig) -> Result<()> {
    let (stream, witness) = (rig.open(Device::builder())?.stream()?, Arc::new(()));
    let theirs = stream.upload(&[0u8; 9])?;
    // SAFETY: the range is the owner's memory, which nothing else uses.
    let mut wrapped = unsafe {
        stream.device().foreign_buffer(theirs.device_ptr(), 9, (theirs, witness.clone()))
    }?;
    stream.fill(&mut wrapped, 1u8)?;
    drop((wrapped, stream));
    assert_eq!(Arc::strong_count(&witness), 1);
    Ok(())
}

fn a_stray_pointer_is_refused(rig: &Rig) -> Result<()> {
    let (buffer, host) = (rig.device.zeros::<u32>(9)?, [0u32; 9]);
    // SAFETY: no work is queued on any result.
    let wrap = |address, len| unsafe { rig.device.foreign_buffer::<u32, _>(address, len, "owner") };
    let start = buffer.device_ptr();
    assert!(wrap(0, 0)?.is_empty());
    let on_gpu = [(host.as_ptr() as u64, 9), (start, 1 << 44)].into_iter().filter(|_| rig.on_gpu());
    for (address, len) in
        [(0, 1), (start + 1, 1), (u64::MAX - 3, 2), (start, usize::MAX)].into_iter().chain(on_gpu)
    {
        let refusal = wrap(address, len).unwrap_err().into_parts();
        assert!(matches!(refusal, (Error::InvalidArgument { .. }, Some("owner"))), "{refusal:?}");
    }
    Ok(())
}

fn new_zeros_are_ready_for_raw_work(rig: &Rig) -> Result<()> {
    let buffer = rig.device.zeros::<u32>(16 * MIB)?;
    let end = buffer.slice(16 * MIB - 9..)?;
    // SAFETY: nothing is pending on a new buffer, and the download is on the same stream.
    unsafe { rig.launch_raw_affine(&rig.stream, end.device_ptr(), 9) }?;
    assert_same(&rig.stream.download(end)?, &tripled(&[0; 9]));
    Ok(())
}

fn the_devices_event_follows_every_stream(rig: &Rig) -> Result<()> {
    rig.on_each_kind(|stream| {
        rig.delay(stream)?;
        let delayed = stream.record()?;
        rig.device.record()?.synchronize()?;
        assert!(delayed.is_complete()?);
        Ok(())
    })?;
    if rig.device.info().driver_version.is_some_and(|v| (v.major, v.minor) >= (12, 5)) {
        let gate = rig.gate(&rig.stream)?;
        let is_complete = rig.device.record()?.is_complete()?;
        assert!(!(gate.open() && is_complete));
    }
    Ok(())
}
