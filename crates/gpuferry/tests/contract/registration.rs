//! Pinning a user's own memory.

use std::sync::Arc;

use gpuferry::{Device, Error, RawArray, Result, Route};

use crate::rig::{KIB, MIB, Rig, assert_error, assert_same, random};

crate::cases![
    registered_memory_is_copied_directly_and_comes_back,
    a_scope_registers_until_its_end,
    scopes_share_a_registration_until_the_last_ends,
    overlapping_ranges_are_shared_or_refused,
    the_neighbours_of_a_registered_range_are_copied_right,
    a_read_only_mapping_can_be_registered,
    the_budget_counts_registered_memory,
    a_raw_registration_does_not_rely_on_a_dropped_one,
    dropping_a_registered_buffer_does_not_wait,
];

fn registered_memory_is_copied_directly_and_comes_back(rig: &Rig) -> Result<()> {
    for len in [0, 1, MIB + 3] {
        let (values, mut buffer) = (random::<u16>(len, 1), rig.device.zeros(len)?);
        let source = rig.device.register(values.clone())?;
        let result = rig.device.register(vec![0; len].into_boxed_slice())?;
        assert_eq!(rig.stream.copy(&source, &mut buffer)?.route, Route::Pinned);
        let download = rig.stream.start_download(&buffer, result)?;
        assert_eq!(download.report().route, Route::Pinned);
        assert_same(&download.wait()?.into_inner()?, &values);
        let source = source.into_inner()?;
        assert_same(&source, &values);
        assert_eq!(rig.stream.copy(&source, &mut buffer)?.route == Route::Pinned, len == 0);
    }
    assert_eq!(rig.device.memory_stats().pinned_in_use, 0);
    Ok(())
}

fn a_scope_registers_until_its_end(rig: &Rig) -> Result<()> {
    let (values, mut result) = (random::<u8>(4 * MIB, 2), vec![0; 4 * MIB]);
    let mut buffer = rig.stream.upload(&result)?;
    rig.stream.scope(|s| {
        let (source, result) = (s.register(&values)?, s.register_mut(&mut result)?);
        let gate = rig.gate(&rig.stream)?;
        s.copy(source, &mut buffer)?;
        s.copy(&buffer, result)?;
        gate.open();
        Ok(())
    })?;
    assert_same(&result, &values);
    let failed =
        rig.stream.scope(|s| s.register(&values).and(Err::<(), _>(Error::user("no luck"))));
    assert_error!(failed, User);
    assert_eq!(rig.stream.copy(&values, &mut buffer)?.route, Route::Staged);
    assert_eq!(rig.device.memory_stats().pinned_in_use, 0);
    Ok(())
}

fn scopes_share_a_registration_until_the_last_ends(rig: &Rig) -> Result<()> {
    let (values, mut buffer) = (random::<u8>(MIB, 5), rig.device.zeros(MIB)?);
    let report = rig.stream.scope(|outer| {
        rig.stream.scope(|inner| inner.register(&values).and(outer.register(&values)))?;
        outer.copy(&values, &mut buffer)
    })?;
    assert_eq!((report.route, rig.device.memory_stats().pinned_in_use), (Route::Pinned, 0));
    Ok(())
}

fn overlapping_ranges_are_shared_or_refused(rig: &Rig) -> Result<()> {
    let (values, pinned) = (random::<u8>(3 * MIB, 3), rig.device.pinned_zeros::<u8>(MIB)?);
    rig.stream.scope(|s| {
        for shared in
            [&values[MIB..2 * MIB], &values[MIB..2 * MIB], &values[MIB + 1..MIB + 9], &pinned]
        {
            s.register(shared)?;
        }
        assert_eq!(rig.device.memory_stats().pinned_in_use, 2 * MIB);
        for refused in [&values[..], &values[..MIB + 1], &values[2 * MIB - 1..]] {
            assert_error!(s.register(refused), PinnedOverlap, &refused.len().to_string());
            assert_same(&rig.stream.download(&rig.stream.upload(refused)?)?, refused);
        }
        Ok(())
    })
}

/// The driver pins whole pages, and these ranges share theirs.
fn the_neighbours_of_a_registered_range_are_copied_right(rig: &Rig) -> Result<()> {
    let (values, mut host) = (random::<u8>(64 * KIB, 4), vec![0; 64 * KIB]);
    let (buffer, page) = (rig.stream.upload(&values)?, host.as_ptr().align_offset(4 * KIB));
    for registered in 0..3 {
        host.fill(0);
        rig.stream.scope(|s| {
            let mut parts = [page + 100, 100, 100, 9 * KIB].map({
                let mut rest = &mut host[..];
                move |len| rest.split_off_mut(..len).unwrap()
            });
            let taken = std::mem::take(&mut parts[registered]);
            parts[registered] = s.register_mut(taken)?;
            parts.into_iter().try_fold(0, |start, part| {
                let end = start + part.len();
                s.copy(buffer.slice(start..end)?, part).map(|_| end)
            })
        })?;
        assert_same(&host[..page + 300 + 9 * KIB], &values[..page + 300 + 9 * KIB]);
    }
    Ok(())
}

fn a_read_only_mapping_can_be_registered(rig: &Rig) -> Result<()> {
    let file = std::fs::File::open(std::env::current_exe().unwrap()).unwrap();
    // SAFETY: a running program's file can't be written.
    let mapping = unsafe { memmap2::Mmap::map(&file) }.unwrap();
    assert_same(&rig.stream.download(&rig.stream.upload(&mapping[..])?)?, &mapping);
    let mut buffer = rig.device.zeros(mapping.len())?;
    match rig.stream.scope(|s| s.copy(s.register(&mapping)?, &mut buffer)) {
        // Not every system pins a file's pages.
        Err(Error::PinningRefused { .. }) if rig.on_gpu() => {
            rig.stream.copy(&mapping[..], &mut buffer).map(drop)?
        }
        report => assert_eq!(report?.route, Route::Pinned),
    }
    assert_same(&rig.stream.download(&buffer)?, &mapping);
    Ok(())
}

fn a_raw_registration_does_not_rely_on_a_dropped_one(rig: &Rig) -> Result<()> {
    let (device, values) = (rig.open(Device::builder())?, Arc::new(random::<u8>(2 * MIB, 1)));
    let register = |bytes| {
        let array = RawArray::on_host(values.as_ptr().expose_provenance(), &[bytes], 1);
        // SAFETY: the owner keeps the range readable.
        unsafe { device.register_raw(&array, false, values.clone()) }
    };
    for (first, second) in [(MIB, MIB), (2 * MIB, MIB), (MIB, 2 * MIB)] {
        drop(register(first)?);
        let registration = register(second)?;
        device.trim()?;
        assert_eq!(device.memory_stats().pinned_in_use, second);
        registration.unregister();
    }
    assert_eq!(Arc::strong_count(&values), 1);
    Ok(())
}

fn the_budget_counts_registered_memory(rig: &Rig) -> Result<()> {
    let device = rig.open(Device::builder().pinned_budget(8 * MIB))?;
    let first = device.register(vec![1u8; 3 * MIB])?;
    let (error, returned) = device.register(vec![2u8; 3 * MIB]).unwrap_err().into_parts();
    assert_error!(Err::<(), Error>(error), PinnedBudgetExceeded, "3145728");
    drop(first);
    assert_eq!(device.memory_stats().pinned_idle, 3 * MIB);
    assert_same(&device.register(returned.unwrap())?, &vec![2; 3 * MIB]);
    // A user's memory is never handed out as a pinned buffer.
    let address = device.register(vec![3u8; MIB])?.as_ptr();
    let fresh = device.pinned_zeros::<u8>(MIB)?;
    assert_ne!(fresh.as_ptr(), address);
    device.trim()?;
    assert_eq!((device.memory_stats().pinned_in_use, device.memory_stats().pinned_idle), (MIB, 0));
    Ok(())
}

fn dropping_a_registered_buffer_does_not_wait(rig: &Rig) -> Result<()> {
    let registered = rig.device.register(vec![1u8; MIB])?;
    let gate = rig.gate(&rig.stream)?;
    drop(registered);
    gate.open();
    Ok(())
}
