//! Forks and exits.

use std::time::{Duration, Instant};

use gpuferry::{Checkpoint, Device, DeviceSelector, Error, Pipeline, Result};

use crate::rig::{MIB, Rig, assert_error, assert_same, block_on, is_alone, is_serialized, random};

crate::cases![
    a_fork_never_catches_the_progress_thread_with_a_lock,
    a_fork_never_catches_a_save_with_a_lock,
    a_fork_never_catches_a_thread_that_starts_or_ends,
    a_forked_child_gets_errors_and_may_drop_anything,
    a_child_keeps_pinned_values_as_of_the_fork_unless_they_are_skipped,
    an_exit_with_pending_work_is_quiet
];

fn a_forked_child_gets_errors_and_may_drop_anything(rig: &Rig) -> Result<()> {
    // Another case's thread could be holding a lock at the fork.
    if !is_alone() {
        return rig.passes_alone(&[]);
    }
    let (own, mut values) = (rig.reopen(Device::builder())?, random::<u8>(9 * MIB, 1));
    let (buffer, recording) = (own.stream.upload(&values)?, own.device.start_trace("fork")?);
    let pinned =
        own.stream.start_download(&buffer, own.device.pinned_zeros(values.len())?)?.wait()?;
    let gate = own.gate(&own.stream)?;
    // It comes first, so that its end never proves the later copy's, even if the gate lapses.
    let future = own.stream.upload_async(values.clone())?;
    let (event, pending) = (
        own.stream.record()?,
        own.stream.start_download(&buffer, own.device.pinned_zeros(values.len())?)?,
    );
    std::thread::sleep(Duration::from_millis(20));

    // SAFETY: the other threads are asleep or in a kernel, and the child ends in `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let in_child = move || {
            assert_same(&pinned, &values);
            assert_error!(own.stream.download(&buffer), Forked, "spawn");
            assert_error!(own.stream.upload(&values), Forked);
            assert_error!(own.stream.scope(|_| Ok(())), Forked);
            assert_error!(own.device.synchronize(), Forked);
            assert_error!(future.is_complete(), Forked);
            assert_error!(block_on(future).map_err(Error::from), Forked);
            assert_error!(block_on(&event), Forked);
            assert_error!(own.stream.upload_async([1]).map_err(Error::from), Forked);
            assert_error!(event.synchronize(), Forked);
            assert_error!(pending.wait().map_err(Error::from), Forked);
            assert_error!(Pipeline::new(&own.device).in_place(&mut values).run(|_| Ok(())), Forked);
            if let Some(ordinal) = own.device.info().ordinal {
                assert_error!(Device::cuda(ordinal), Forked);
            }
            drop((recording.finish(), buffer, pinned, event, own));
            let fresh = Device::builder().open(DeviceSelector::Cpu).unwrap().stream().unwrap();
            let (values, buffer) = block_on(fresh.upload_async(values).unwrap()).unwrap();
            assert_same(&fresh.download(&buffer).unwrap(), &values);
        };
        exit_child(in_child);
    }
    let status = wait_for(child);
    drop(gate);
    assert_eq!(status, 0);
    assert_same(&pending.wait()?, &values);
    assert_same(&rig.stream.download(&rig.stream.upload(&block_on(future)?.0)?)?, &values);
    Ok(())
}

fn a_fork_never_catches_the_progress_thread_with_a_lock(rig: &Rig) -> Result<()> {
    if !is_alone() {
        return rig.passes_alone(&[]);
    }
    // This buffer waits to be released, so the child's allocation asks the device about its fence.
    let (mut dropped, gate) = (rig.device.zeros::<u8>(9)?, rig.gate(&rig.stream)?);
    rig.stream.fill(&mut dropped, 1)?;
    drop(dropped);
    // So does the progress thread, for each of these streams in turn.
    let held = |_| {
        let stream = rig.device.stream()?;
        stream.wait_event(&rig.stream.record()?)?;
        Ok(stream.upload_async([1u8])?)
    };
    let _uploads = (0..8).map(held).collect::<Result<Vec<_>>>()?;
    for _ in 0..if rig.on_gpu() { 5 } else { 400 } {
        assert_passes_in_child(|| assert_error!(rig.device.zeros::<u8>(9), Forked));
    }
    drop(gate);
    Ok(())
}

fn a_fork_never_catches_a_save_with_a_lock(rig: &Rig) -> Result<()> {
    if !is_alone() {
        return rig.passes_alone(&[]);
    }
    let (folder, buffer) = (tempfile::tempdir().unwrap(), rig.device.zeros::<u8>(9)?);
    let [parents, childs] = ["parent", "child"].map(|name| folder.path().join(name));
    for round in 0..if rig.on_gpu() { 5 } else { 100 } {
        let mut checkpoint = Checkpoint::new();
        checkpoint.add("values", &[9], &buffer, &rig.stream)?;
        // The parent and the child each take their own copy.
        let mut saving = Some(checkpoint.save_async(&parents)?);
        std::thread::sleep(Duration::from_micros(5 * round));
        assert_passes_in_child(|| {
            let saving = saving.take().unwrap();
            assert_error!(rig.device.zeros::<u8>(9), Forked);
            assert_error!(saving.is_complete(), Forked);
            assert_error!(saving.wait_timeout(Duration::MAX), Forked);
            assert_error!(saving.wait(), Forked);
            Checkpoint::new().save_async(&childs).unwrap().wait().unwrap();
        });
        saving.unwrap().wait()?;
    }
    Ok(())
}

fn a_fork_never_catches_a_thread_that_starts_or_ends(rig: &Rig) -> Result<()> {
    if !is_alone() {
        return rig.passes_alone(&[]);
    }
    let fork_after = |microseconds| {
        let started = Instant::now();
        while started.elapsed() < Duration::from_micros(microseconds) {}
        assert_passes_in_child(|| std::thread::spawn(|| ()).join().unwrap());
    };
    for round in 0..if rig.on_gpu() || is_serialized() { 1 } else { 600 } {
        assert_passes_in_child(|| {
            let device = Device::builder().open(DeviceSelector::Cpu).unwrap();
            // After a fork, page faults make a thread's start last long enough to be caught.
            fork_after(0);
            // Each stream of this device is a thread.
            let stream = device.stream().unwrap();
            fork_after(round % 200);
            drop(stream);
            fork_after(round % 200);
        });
    }
    Ok(())
}

fn a_child_keeps_pinned_values_as_of_the_fork_unless_they_are_skipped(rig: &Rig) -> Result<()> {
    if !is_alone() {
        return rig.passes_alone(&[]);
    }
    let (values, later) = (random::<u8>(3 * MIB + 1, 1), random::<u8>(3 * MIB + 1, 2));
    let (mut kept, mut skipped) =
        (rig.device.pinned_from(&values)?, rig.device.pinned_from(&values)?);
    let mut registered = rig.device.register(values.clone())?;
    skipped.skip_at_fork();
    // SAFETY: no other thread of the test's is in a call, and the child ends in `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        exit_child(|| {
            std::thread::sleep(Duration::from_millis(50));
            assert!(kept[..] == values && registered[..] == values);
            assert_eq!(skipped.iter().all(|&byte| byte == 0), rig.on_gpu());
        });
    }
    assert_same(&skipped, &values);
    rig.stream.scope(|scope| scope.register(&registered[9..99]).map(drop))?;
    // A kernel that shares the pages with the child would move the parent off them here.
    for memory in [&mut kept[..], &mut skipped[..], &mut registered[..]] {
        memory.copy_from_slice(&later);
        assert_same(&rig.stream.download(&rig.stream.upload(&*memory)?)?, &later);
    }
    assert_eq!(wait_for(child), 0);
    Ok(())
}

/// No other thread of the test's may be in a call.
fn assert_passes_in_child(test: impl FnOnce()) {
    // SAFETY: no other thread holds a lock that the child needs, and the child ends in `_exit`.
    match unsafe { libc::fork() } {
        0 => exit_child(test),
        child => assert_eq!(wait_for(child), 0),
    }
}

fn exit_child(test: impl FnOnce()) -> ! {
    // SAFETY: it takes a number. It ends a child that hangs, even if its parent is killed first.
    unsafe { libc::alarm(25) };
    let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(test)).is_err();
    // SAFETY: it takes a number and doesn't return.
    unsafe { libc::_exit(failed.into()) }
}

/// Its status. One that hangs is killed.
fn wait_for(child: libc::pid_t) -> i32 {
    let (mut status, started) = (-1, Instant::now());
    // SAFETY: the process is our child, and the call writes one integer.
    while unsafe { libc::waitpid(child, &mut status, libc::WNOHANG) } == 0 {
        if started.elapsed() > Duration::from_secs(30) {
            // SAFETY: as above.
            unsafe { libc::kill(child, libc::SIGKILL) };
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    status
}

fn an_exit_with_pending_work_is_quiet(rig: &Rig) -> Result<()> {
    if is_alone() {
        let mut buffer = rig.stream.upload(&vec![1u8; 3 * MIB])?;
        let _under_way = rig.stream.start_download(&buffer, rig.device.pinned_zeros(3 * MIB)?)?;
        rig.delay(&rig.stream)?;
        let _waiting =
            rig.stream.start_upload(rig.device.register(vec![2; 3 * MIB])?, &mut buffer)?;
        let _held = rig.stream.upload_async(vec![3u8; 3 * MIB])?;
        let _running = rig.device.stream()?.upload_async(vec![4u8; 9 * MIB])?;
        rig.stream.callback(|| ())?;
        print!("leaving");
        std::process::exit(0);
    }
    // The repeats look for a race, and each would take seconds under a sanitizer.
    let (threads, repeats) = if is_serialized() { (2, 1) } else { (10, 10) };
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                for _ in 0..repeats {
                    let (succeeded, output) = rig.run_alone(&[]);
                    assert!(succeeded && output.ends_with("leaving"), "{output}");
                }
            });
        }
    });
    Ok(())
}
