//! Each kind of stream orders as CUDA says.

use std::cell::RefCell;
use std::sync::mpsc::{Sender, channel};

use gpuferry::{DeviceBuffer, Error, PerThreadStream, Result, Stream, StreamKind};

use crate::rig::{MIB, RACE_SIZES, Rig, assert_error, assert_same};

crate::cases![
    a_download_sees_earlier_work_on_every_kind,
    the_legacy_stream_takes_turns_with_blocking_ones,
    a_blocking_copy_takes_its_turn_by_every_route,
    other_pairs_of_streams_are_independent,
    each_thread_has_a_default_stream_of_its_own,
    a_per_thread_stream_works_in_a_threads_destructors,
    a_per_thread_stream_refuses_other_threads,
    a_borrowed_handle_keeps_its_kind_and_its_stream,
    waits_and_queries_do_not_hold_up_the_host,
    the_device_waits_for_every_kind,
];

fn a_download_sees_earlier_work_on_every_kind(rig: &Rig) -> Result<()> {
    for size in RACE_SIZES {
        let (mut buffer, mut pinned) =
            (rig.device.zeros::<u8>(size)?, rig.device.pinned_zeros(size)?);
        let mut value = 0;
        rig.on_each_kind(|stream| {
            value += 7;
            rig.delay(stream)?;
            stream.fill(&mut buffer, value)?;
            let pageable = stream.scope(|s| {
                s.copy(&buffer, &mut pinned)?;
                stream.download(&buffer)
            })?;
            assert_same(&pinned, &vec![value; size]);
            assert_same(&pageable, &pinned);
            Ok(())
        })?;
    }
    Ok(())
}

/// Asserts that `work` ends only after what `first` had queued before it.
fn assert_follows(rig: &Rig, first: &Stream, work: impl FnOnce() -> Result<()>) -> Result<()> {
    rig.delay(first)?;
    let delayed = first.record()?;
    work()?;
    assert!(delayed.is_complete()?, "work overtook {first:?}");
    Ok(())
}

fn the_legacy_stream_takes_turns_with_blocking_ones(rig: &Rig) -> Result<()> {
    let [_, blocking, _, legacy] = &rig.streams()?;
    let mut buffer = rig.device.zeros::<u8>(9)?;
    for other in [blocking, &rig.device.per_thread_stream()] {
        for (first, second) in [(legacy, other), (other, legacy)] {
            assert_follows(rig, first, || {
                second.fill(&mut buffer, 1).and_then(|()| second.synchronize())
            })?;
            assert_follows(rig, first, || second.record()?.synchronize())?;
        }
    }
    Ok(())
}

fn a_blocking_copy_takes_its_turn_by_every_route(rig: &Rig) -> Result<()> {
    let [_, blocking, _, legacy] = &rig.streams()?;
    let (pageable, pinned) = (vec![1u8; 4 * MIB], rig.device.pinned_zeros::<u8>(MIB)?);
    for source in [&pageable[..], &pageable[..99], &pinned] {
        let mut buffer = rig.stream.upload(source)?;
        for (first, second) in [(legacy, blocking), (blocking, legacy)] {
            assert_follows(rig, first, || second.copy(source, &mut buffer).map(drop))?;
            assert_follows(rig, first, || second.download(&buffer).map(drop))?;
        }
    }
    Ok(())
}

fn other_pairs_of_streams_are_independent(rig: &Rig) -> Result<()> {
    let [non_blocking, blocking, _, legacy] = &rig.streams()?;
    let (per_thread, mut buffer) =
        (&*rig.device.per_thread_stream(), rig.stream.upload(&[0u8; 9])?);
    for (a, b) in [(legacy, non_blocking), (blocking, non_blocking), (blocking, per_thread)] {
        for (gated, free) in [(a, b), (b, a)] {
            free.copy(&[1; 9], &mut buffer)?;
            let gate = rig.gate(gated)?;
            free.copy(&[2; 9], &mut buffer)?;
            gate.open();
        }
    }
    Ok(())
}

fn each_thread_has_a_default_stream_of_its_own(rig: &Rig) -> Result<()> {
    let (ours, mut buffer) = (rig.device.per_thread_stream(), rig.stream.upload(&[0u8; 9])?);
    let on_another_thread = |buffer: &DeviceBuffer<u8>| {
        std::thread::scope(|scope| {
            scope.spawn(|| rig.device.per_thread_stream().download(buffer)).join().unwrap()
        })
    };
    let gate = rig.gate(&ours)?;
    assert_eq!(on_another_thread(&buffer)?, [0; 9]);
    gate.open();

    // The handles are equal, but the wait between the two streams is needed.
    rig.delay(&ours)?;
    ours.fill(&mut buffer, 7)?;
    assert_eq!(on_another_thread(&buffer)?, [7; 9]);

    // Work outlives the thread that queued it.
    let fill = || {
        let theirs = rig.device.per_thread_stream();
        rig.delay(&theirs).and_then(|()| theirs.fill(&mut buffer, 8))
    };
    std::thread::scope(|scope| scope.spawn(fill).join().unwrap())?;
    assert_eq!(ours.download(&buffer)?, [8; 9]);
    Ok(())
}

fn a_per_thread_stream_works_in_a_threads_destructors(rig: &Rig) -> Result<()> {
    struct Farewell(PerThreadStream, DeviceBuffer<u8>, Sender<Result<Vec<u8>>>);
    impl Drop for Farewell {
        fn drop(&mut self) {
            self.2.send(self.0.download(&self.1)).unwrap();
        }
    }
    thread_local!(static FAREWELL: RefCell<Option<Farewell>> = const { RefCell::new(None) });
    let (device, (tell, told)) = (rig.device.clone(), channel());
    let thread = std::thread::spawn(move || {
        // Made before the device's own thread-local, and so destroyed after it.
        FAREWELL.set(Some(Farewell(device.per_thread_stream(), device.zeros(3)?, tell)));
        device.per_thread_stream().synchronize()
    });
    thread.join().unwrap()?;
    assert_eq!(told.recv().unwrap()?, [0; 3]);
    Ok(())
}

fn a_per_thread_stream_refuses_other_threads(rig: &Rig) -> Result<()> {
    let (stream, source) = (&*rig.device.per_thread_stream(), rig.device.pinned_zeros::<u8>(9)?);
    let (event, mut buffer) = (stream.record()?, rig.device.zeros::<u8>(9)?);
    let misuse = || {
        let outcomes = [
            stream.fill(&mut buffer, 1),
            stream.copy(&source, &mut buffer).map(drop),
            stream.download(&buffer).map(drop),
            stream.upload(&source).map(drop),
            stream.scope(|_| Ok(())),
            rig.stream.scope(|s| s.on(stream).copy(&source, &mut buffer)).map(drop),
            stream.with_raw(|_| Ok(())),
            stream.callback(|| ()),
            stream.record().map(drop),
            stream.wait_event(&event),
            stream.is_idle().map(drop),
            stream.synchronize(),
        ];
        for outcome in outcomes {
            assert!(matches!(outcome, Err(Error::WrongThread { .. })), "{outcome:?}");
        }
    };
    std::thread::scope(|scope| scope.spawn(misuse).join().unwrap());
    assert_eq!(stream.download(&buffer)?, [0; 9]);
    Ok(())
}

fn a_borrowed_handle_keeps_its_kind_and_its_stream(rig: &Rig) -> Result<()> {
    let mut kinds = Vec::new();
    rig.on_each_kind(|stream| {
        let borrowed = rig.borrow(stream)?;
        assert_eq!((borrowed.kind(), borrowed.priority()), (stream.kind(), stream.priority()));
        assert_eq!(borrowed.is_urgent(), stream.is_urgent());
        kinds.push(stream.kind());
        assert_follows(rig, stream, || borrowed.synchronize())?;
        drop(borrowed);
        stream.synchronize()
    })?;
    use StreamKind::*;
    assert_eq!(kinds, [NonBlocking, Blocking, NonBlocking, Legacy, PerThread, NonBlocking]);
    // SAFETY: null is the legacy stream, and the CPU device only looks a handle up.
    unsafe {
        assert_eq!(rig.device.foreign_stream(std::ptr::null_mut())?.kind(), Legacy);
        if !rig.on_gpu() {
            assert_error!(rig.device.foreign_stream(0x4000 as _), InvalidArgument, "0x4000");
        }
    }
    Ok(())
}

fn waits_and_queries_do_not_hold_up_the_host(rig: &Rig) -> Result<()> {
    let waiter = rig.device.stream()?;
    let gate = rig.gate(&rig.stream)?;
    waiter.wait_event(&rig.stream.record()?)?;
    let waited = waiter.record()?;
    let answers = [waited.is_complete()?, waiter.is_idle()?, rig.stream.is_idle()?];
    assert!(!gate.open() || answers == [false; 3]);
    waiter.synchronize()?;
    assert!(waited.is_complete()? && waiter.is_idle()?);
    Ok(())
}

fn the_device_waits_for_every_kind(rig: &Rig) -> Result<()> {
    rig.on_each_kind(|stream| assert_follows(rig, stream, || rig.device.synchronize()))
}
