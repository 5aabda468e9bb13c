//! The process's threads. Each case runs alone, and shows as ignored on one core, which needs no worker.

use std::time::Duration;

use gpuferry::{Device, Error, Pipeline, Result};

use crate::rig::{MIB, Rig, assert_error, assert_same, is_alone, random};

crate::cases![
    a_thread_that_cannot_start_is_reported_and_tried_again,
    devices_share_their_threads_which_sleep_when_idle,
];

const STACK_BYTES: usize = 512 * MIB;

fn a_thread_that_cannot_start_is_reported_and_tried_again(rig: &Rig) -> Result<()> {
    if !is_alone() {
        return rig.passes_alone(&[("RUST_MIN_STACK", &STACK_BYTES.to_string())]);
    }
    let mut values = random::<u8>(9 * MIB, 1);
    let mut buffer = rig.device.zeros(values.len())?;
    // The CPU device's streams are threads too, and these are kept for later.
    Pipeline::new(&rig.device).in_place(&mut rig.device.pinned_from(&values)?).run(|_| Ok(()))?;
    for is_refused in [true, false] {
        limit_address_space(is_refused.then_some(STACK_BYTES / 2));
        values.reverse();
        let report = rig.stream.copy(&values, &mut buffer)?;
        let summary = Pipeline::new(&rig.device).in_place(&mut values).run(|_| Ok(()))?;
        assert_eq!([report.threads_refused, summary.threads_refused], [is_refused; 2]);
        assert_same(&rig.stream.download(&buffer)?, &values);
        match rig.stream.upload_async(values.clone()) {
            Ok(upload) => assert!(!is_refused && upload.wait().is_ok()),
            Err(refused) => {
                let (error, source) = refused.into_parts();
                assert!(is_refused && source.as_ref() == Some(&values));
                assert_error!(Err::<(), Error>(error), NoThread, "thread limit");
            }
        }
    }
    assert!(rig.device.memory_stats().staging_refusals > 0);
    Ok(())
}

/// Lets the process map only `room` more bytes, or any number.
fn limit_address_space(room: Option<usize>) {
    let kib = field("/proc/self/status", "VmSize:");
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each call uses one structure, which outlives it.
    unsafe {
        assert_eq!(libc::getrlimit(libc::RLIMIT_AS, &mut limit), 0);
        limit.rlim_cur = room.map_or(limit.rlim_max, |room| (kib * 1024 + room) as libc::rlim_t);
        assert_eq!(libc::setrlimit(libc::RLIMIT_AS, &limit), 0);
    }
}

fn devices_share_their_threads_which_sleep_when_idle(rig: &Rig) -> Result<()> {
    if !is_alone() {
        return rig.passes_alone(&[]);
    }
    let values = random::<u8>(9 * MIB, 1);
    rig.stream.upload(&values)?;
    assert!(!engine_threads().iter().any(|(name, _)| name == "progress"));
    let devices = (0..8).map(|_| rig.open(Device::builder())).collect::<Result<Vec<_>>>()?;
    for device in &devices {
        let stream = device.stream()?;
        let (_, buffer) = stream.upload_async(values.clone())?.wait()?;
        assert_same(&stream.download(&buffer)?, &values);
    }
    // The calling thread counts as a worker, which makes up for the progress thread.
    assert!((2..=rig.device.workers()).contains(&engine_threads().len()));
    let is_still = |_| {
        let before = engine_threads();
        std::thread::sleep(Duration::from_millis(100));
        engine_threads() == before
    };
    assert!((0..50).any(is_still), "{:?}", engine_threads());
    Ok(())
}

/// The workers and the progress thread, each with the clock ticks and the turns that it has had.
fn engine_threads() -> Vec<(String, [usize; 2])> {
    let describe = |task: std::fs::DirEntry| {
        let read = |file| std::fs::read_to_string(task.path().join(file)).ok();
        let name = match read("comm")?.trim().strip_prefix("gpuferry-")? {
            // The system cuts names short.
            "progre" => "progress".into(),
            other => other.parse::<usize>().ok()?.to_string(),
        };
        let ticks = read("stat")?.split(' ').skip(13).take(2).flat_map(str::parse::<usize>).sum();
        let turns = field(task.path().join("status"), "voluntary_ctxt_switches:");
        Some((name, [ticks, turns]))
    };
    std::fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(describe).collect()
}

fn field(file: impl AsRef<std::path::Path>, name: &str) -> usize {
    let text = std::fs::read_to_string(file).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    value.split_whitespace().next().unwrap().parse().unwrap()
}
