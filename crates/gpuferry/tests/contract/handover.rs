//! Host memory that is handed over to a copy, or lent to a scope.

use std::sync::Arc;

use gpuferry::{Device, Error, PinnedBuffer, Result, Route};

use crate::rig::{
    MIB, RACE_SIZES, Rig, apply_affine, assert_error, assert_same, panic_quietly, random,
};

crate::cases![
    a_buffer_comes_back_on_any_thread,
    a_wait_is_for_its_copy_and_not_for_later_work,
    a_dropped_or_forgotten_upload_keeps_its_source,
    an_abandoned_buffer_is_released_after_its_copy,
    a_users_drop_runs_in_no_drop_of_ours_and_may_panic,
    abandoned_copies_do_not_use_up_the_budget,
    pageable_memory_is_copied_within_the_call,
    a_refused_buffer_comes_back,
    one_buffer_goes_up_and_comes_down_on_four_streams,
    lent_memory_is_ordered_between_streams,
    lent_parts_are_checked,
];

fn a_buffer_comes_back_on_any_thread(rig: &Rig) -> Result<()> {
    let values = random::<u8>(MIB, 1);
    rig.on_each_kind(|stream| {
        let (source, result) = (rig.device.pinned_from(&values)?, rig.device.pinned_zeros(MIB)?);
        let mut buffer = rig.stream.upload(&vec![0u8; MIB])?;
        let gate = rig.gate(stream)?;
        let upload = stream.start_upload(source, &mut buffer)?;
        let download = stream.start_download(&buffer, result)?;
        let early = upload.is_complete()? || download.is_complete()?;
        assert!(!(gate.open() && early));
        assert_eq!(download.report().route, Route::Pinned);
        assert_same(&std::thread::spawn(|| download.wait()).join().unwrap()?, &values);
        assert!(upload.is_complete()?);
        assert_same(&upload.wait()?, &values);
        Ok(())
    })
}

fn a_wait_is_for_its_copy_and_not_for_later_work(rig: &Rig) -> Result<()> {
    let (sevens, result) = (rig.stream.upload(&[7u8; 9])?, rig.device.pinned_zeros(9)?);
    rig.delay(&rig.stream)?;
    let download = rig.stream.start_download(&sevens, result)?;
    let gate = rig.gate(&rig.stream)?;
    assert_eq!(*download.wait()?, [7; 9]);
    gate.open();
    Ok(())
}

fn a_dropped_or_forgotten_upload_keeps_its_source(rig: &Rig) -> Result<()> {
    for size in RACE_SIZES {
        for (seed, abandon) in [(1, drop as fn(_)), (2, std::mem::forget)] {
            let (values, mut buffer) = (random::<u8>(size, seed), rig.device.zeros(size)?);
            let source = rig.device.pinned_from(&values)?;
            rig.delay(&rig.stream)?;
            abandon(rig.stream.start_upload(source, &mut buffer)?);
            rig.device.pinned_zeros::<u8>(size)?.fill(9);
            drop(std::hint::black_box(vec![9u8; size]));
            assert_same(&rig.stream.download(&buffer)?, &values);
        }
    }
    Ok(())
}

fn an_abandoned_buffer_is_released_after_its_copy(rig: &Rig) -> Result<()> {
    let (sevens, result) = (rig.stream.upload(&vec![7u8; MIB])?, rig.device.pinned_zeros(MIB)?);
    let gate = rig.gate(&rig.stream)?;
    drop(rig.stream.start_download(&sevens, result)?);
    let held = rig.device.memory_stats().pinned_in_use;
    assert!(!gate.open() || held > MIB);
    rig.stream.synchronize()?;
    assert_eq!(rig.device.memory_stats().pinned_in_use, 0);
    Ok(())
}

fn a_users_drop_runs_in_no_drop_of_ours_and_may_panic(rig: &Rig) -> Result<()> {
    struct Touchy(PinnedBuffer<u8>, #[allow(dead_code)] Arc<()>);
    impl AsRef<[u8]> for Touchy {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Touchy {
        fn drop(&mut self) {
            panic_quietly()
        }
    }
    let (witness, mut buffer) = (Arc::new(()), rig.device.zeros::<u8>(9)?);
    let sources = [rig.device.pinned_zeros(9)?, rig.device.pinned_zeros(9)?];
    rig.delay(&rig.stream)?;
    for source in sources {
        drop(rig.stream.start_upload(Touchy(source, witness.clone()), &mut buffer)?);
    }
    rig.stream.record()?.synchronize()?;
    drop(rig.stream.start_download(&buffer, vec![0; 9])?);
    drop(buffer);
    assert_eq!(Arc::strong_count(&witness), 3);
    rig.stream.synchronize()?;
    assert_eq!(Arc::strong_count(&witness), 1);
    Ok(())
}

fn abandoned_copies_do_not_use_up_the_budget(rig: &Rig) -> Result<()> {
    let device = rig.open(Device::builder().pinned_budget(8 * MIB))?;
    let (stream, mut buffer) = (device.stream()?, device.zeros(MIB)?);
    rig.delay(&stream)?;
    for value in 0..20u8 {
        drop(stream.start_upload(device.pinned_from(&vec![value; MIB])?, &mut buffer)?);
    }
    assert_same(&stream.download(&buffer)?, &vec![19; MIB]);
    Ok(())
}

fn pageable_memory_is_copied_within_the_call(rig: &Rig) -> Result<()> {
    for size in [0, 99, 4 * MIB] {
        let (values, mut buffer) = (Arc::<[u8]>::from(random(size, 3)), rig.device.zeros(size)?);
        assert!(rig.stream.start_upload(values.clone(), &mut buffer)?.is_complete()? || size == 0);
        assert_same(&rig.stream.start_download(&buffer, vec![0; size])?.wait()?, &values);
    }
    // These elements move with their owner.
    assert_eq!(rig.stream.start_download(&rig.stream.upload(&[7u8; 3])?, [0; 3])?.wait()?, [7; 3]);
    Ok(())
}

fn a_refused_buffer_comes_back(rig: &Rig) -> Result<()> {
    let mut buffer = rig.device.zeros::<u8>(4)?;
    let refusals = [
        rig.stream.start_upload(vec![7; 3], &mut buffer).unwrap_err(),
        rig.stream.start_download(&buffer, vec![7; 3]).unwrap_err(),
    ];
    for (error, returned) in refusals.map(|refusal| refusal.into_parts()) {
        assert_error!(Err::<(), Error>(error), LengthMismatch, "3", "4");
        assert_eq!(returned.unwrap(), [7; 3]);
    }
    assert_eq!(rig.stream.download(&buffer)?, [0; 4]);
    Ok(())
}

fn one_buffer_goes_up_and_comes_down_on_four_streams(rig: &Rig) -> Result<()> {
    let (streams, mut expected) = (rig.streams()?, random::<u32>(4 * MIB - 5, 4));
    let (mut pageable, mut pinned) = (expected.clone(), rig.device.pinned_from(&expected)?);
    apply_affine(&mut expected, 3, 0);
    for host in [&mut pageable[..], &mut pinned] {
        let mut buffer = rig.device.zeros(host.len())?;
        rig.stream.scope(|s| {
            let parts = s.lend(host).chunks(MIB)?.zip(buffer.chunks_mut(MIB)?);
            for (index, ((part, mut on_device), stream)) in parts.zip(&streams).enumerate() {
                s.on(stream).copy(&part, &mut on_device)?;
                rig.launch_affine(stream, on_device.as_view_mut(), 3, index * MIB)?;
                s.on(stream).copy(&on_device, &part)?;
            }
            Ok(())
        })?;
        assert_same(host, &expected);
    }
    Ok(())
}

fn lent_memory_is_ordered_between_streams(rig: &Rig) -> Result<()> {
    let (second, third) = (rig.device.stream()?, rig.device.stream()?);
    for size in RACE_SIZES {
        let (mut host, twos) =
            (rig.device.pinned_from(&vec![1u8; size])?, second.upload(&vec![2; size])?);
        let (mut before, mut after) = (rig.device.zeros(size)?, rig.device.zeros(size)?);
        rig.delay(&rig.stream)?;
        rig.stream.scope(|s| {
            let host = s.lend(&mut host);
            s.copy(&host, &mut before)?;
            s.on(&second).copy(&twos, &host)?;
            s.on(&third).copy(&host, &mut after)
        })?;
        assert_same(&second.download(&before)?, &vec![1; size]);
        assert_same(&second.download(&after)?, &vec![2; size]);
    }
    Ok(())
}

fn lent_parts_are_checked(rig: &Rig) -> Result<()> {
    let (mut host, buffer) = ([7u16; 10], rig.device.zeros::<u16>(4)?);
    rig.stream.scope(|s| {
        let host = s.lend(&mut host);
        assert_error!(host.slice(8..11), OutOfBounds, "8..11");
        assert_error!(host.chunks(0), InvalidArgument);
        assert_error!(s.copy(&host, &host), InvalidArgument, "both sides");
        assert_error!(s.copy(&buffer, &host), LengthMismatch, "4", "10");
        s.copy(&buffer, host.slice(2..)?.split_at(4)?.0)
    })?;
    assert_eq!(host, [7, 7, 0, 0, 0, 0, 7, 7, 7, 7]);
    Ok(())
}
