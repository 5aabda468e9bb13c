//! The race checker and the shuffle.

use std::sync::mpsc::channel;
use std::time::Duration;

use gpuferry::{Device, DeviceKind, DeviceSelector, Error, Kernel, Pipeline, Race, Result};

use crate::rig::{self, MIB, Rig, assert_error, is_alone};

crate::cases![
    a_report_names_both_sides_and_the_missing_wait,
    neither_timing_nor_housekeeping_hides_a_race,
    a_recording_hides_no_race,
    every_kind_of_wait_removes_the_race,
    reads_and_disjoint_ranges_do_not_race,
    a_staged_copy_is_reported_as_the_users_call,
    two_threads_default_streams_are_told_apart,
    a_release_counts_as_a_write,
    a_seed_picks_a_schedule_and_repeats_it,
    a_seed_repeats_the_schedule_of_a_pipeline,
    a_polling_program_is_not_starved,
    a_race_that_no_call_returned_fails_the_test,
    a_futures_race_counts_as_returned_only_once_it_is,
    one_variable_turns_the_checker_on,
];

/// The race that `program` ends in, if any.
fn race_in(rig: &Rig, program: impl FnOnce() -> Result<()>) -> Option<Race> {
    match program().and_then(|()| rig.device.synchronize()) {
        Err(Error::Race(race)) => Some(Race::clone(&race)),
        ended => ended.map(|()| None).unwrap(),
    }
}

/// Queues a kernel that writes through a pointer.
#[track_caller]
fn raw_write(rig: &Rig, stream: &gpuferry::Stream, x: u64, len: usize) -> Result<()> {
    // SAFETY: the range is within a buffer, and these devices check for races.
    unsafe { rig.launch_raw_affine(stream, x, len) }
}

fn a_recording_hides_no_race(rig: &Rig) -> Result<()> {
    let rig = &rig.reopen(Device::builder().check_races(true))?;
    let (recording, other) = (rig.device.start_trace("race")?, rig.device.stream()?);
    let (mut buffer, mut busywork) = (rig.device.zeros::<u32>(100)?, rig.device.zeros::<u32>(1)?);
    let race = race_in(rig, || {
        rig.stream.fill(&mut buffer, 1)?;
        // So many spans make the recorder read the first one's events.
        (0..5000).try_for_each(|_| other.fill(&mut busywork, 1))?;
        recording.synchronize_timeout(Duration::MAX)?;
        recording.snapshot()?;
        raw_write(rig, &other, buffer.device_ptr(), 100)
    });
    assert!(race.is_some());

    // Nor does its end count as having returned the race.
    let unheard = rig.reopen(Device::builder().check_races(true))?;
    let (recording, other) = (unheard.device.start_trace("race")?, unheard.device.stream()?);
    let buffer = unheard.device.zeros::<u32>(1)?;
    // Held back, so that the calls which queue the race can't return it.
    let (open, opened) = channel::<()>();
    unheard.stream.callback(move || _ = opened.recv())?;
    raw_write(&unheard, &unheard.stream, buffer.device_ptr(), 1)?;
    raw_write(&unheard, &other, buffer.device_ptr(), 1)?;
    drop(open);
    recording.finish()?;
    let last = std::panic::AssertUnwindSafe((other, buffer, unheard));
    assert!(std::panic::catch_unwind(move || drop(last)).is_err());
    Ok(())
}

fn a_report_names_both_sides_and_the_missing_wait(rig: &Rig) -> Result<()> {
    for seed in 0..8 {
        let rig = &rig.fresh_checked(seed)?;
        let [loader, worker] = ["loader", "worker"]
            .map(|name| rig.device.stream_builder().name(name).build().unwrap());
        let mut buffer = loader.upload(&[0u32; 100])?;
        let (start, line) = (buffer.device_ptr(), line!());
        let race = race_in(rig, || {
            loader.fill(buffer.slice_mut(..60)?, 1)?;
            raw_write(rig, &worker, start + 200, 50)
        });
        let race = race.unwrap();
        assert_eq!(race.addresses, start + 200..start + 240);
        assert_eq!([race.earlier.site.line, race.later.site.line], [line + 2, line + 3]);
        let (first, second) = (&race.earlier.site, &race.later.site);
        assert_eq!((&*first.file, &*second.file), (file!(), file!()));
        assert_eq!(
            race.to_string(),
            format!(
                "a race on 40 bytes at {:#x}:\n  \
                 written by a fill on `loader`, queued at {first}\n  \
                 written by the kernel `affine` on `worker`, queued at {second}\n\
                 the missing wait: record an event on `loader` after {first}, and make `worker` wait for it before {second}",
                start + 200
            )
        );
        assert!(matches!(loader.download(&buffer), Err(Error::Race(_))));
    }
    Ok(())
}

fn neither_timing_nor_housekeeping_hides_a_race(rig: &Rig) -> Result<()> {
    let rig = &Rig::new(rig::checked(0).shuffle(None), DeviceSelector::Cpu, rig.case.clone())?;
    let (other, mut buffer) = (rig.device.stream()?, rig.stream.upload(&[0u32; 9])?);
    rig.stream.fill(&mut buffer, 1)?;
    let mut later = rig.device.zeros::<u8>(99)?;
    later.chunks_mut(1)?.try_for_each(|byte| rig.stream.fill(byte, 1))?;
    let (tell, told) = channel();
    rig.stream.callback(move || tell.send(()).unwrap())?;
    told.recv().unwrap();
    // The fill has long ended, and this drop could find that out.
    drop(later);
    assert!(race_in(rig, || raw_write(rig, &other, buffer.device_ptr(), 9)).is_some());
    Ok(())
}

fn every_kind_of_wait_removes_the_race(rig: &Rig) -> Result<()> {
    let [other, go_between, ..] = &rig.streams()?;
    let waits: [&dyn Fn() -> Result<()>; 7] = [
        &|| other.wait_event(&rig.stream.record()?),
        &|| {
            go_between
                .wait_event(&rig.stream.record()?)
                .and_then(|()| other.wait_event(&go_between.record()?))
        },
        &|| rig.stream.record()?.synchronize(),
        &|| rig.stream.synchronize(),
        &|| rig.device.synchronize(),
        &|| std::thread::scope(|scope| scope.spawn(|| rig.stream.synchronize()).join().unwrap()),
        &|| {
            std::iter::repeat_with(|| rig.stream.is_idle())
                .find(|idle| !matches!(idle, Ok(false)))
                .unwrap()
                .map(drop)
        },
    ];
    let mut buffer = rig.device.zeros::<u32>(9)?;
    for wait in waits {
        rig.stream.fill(&mut buffer, 1)?;
        wait()?;
        assert_eq!(race_in(rig, || raw_write(rig, other, buffer.device_ptr(), 9)), None);
    }
    // An event stands for the work before it only.
    let too_early = rig.stream.record()?;
    rig.stream.fill(&mut buffer, 1)?;
    other.wait_event(&too_early)?;
    assert!(race_in(rig, || raw_write(rig, other, buffer.device_ptr(), 9)).is_some());
    Ok(())
}

fn reads_and_disjoint_ranges_do_not_race(rig: &Rig) -> Result<()> {
    let reader = Kernel::from_fn("reader", |call| {
        // SAFETY: the range is within a buffer, and the device checks for races.
        unsafe { call.read_raw::<u32>(call.value(0)?, 5) }.map(drop)
    });
    let (streams, buffer) = (rig.streams()?, rig.stream.upload(&[0u32; 10])?);
    let (front, back) = (buffer.device_ptr(), buffer.device_ptr() + 20);
    // SAFETY: as above.
    let read =
        |stream: &gpuferry::Stream| unsafe { stream.launch(&reader).grid(1).value(front).submit() };
    let harmless =
        || streams.iter().try_for_each(read).and_then(|()| raw_write(rig, &rig.stream, back, 5));
    assert_eq!(race_in(rig, harmless), None);

    // A write after the second of two reads still races with the first.
    let race = race_in(rig, || {
        read(&streams[0]).and_then(|()| read(&rig.stream))?;
        raw_write(rig, &rig.stream, back - 4, 5)
    });
    let Race { earlier, later, addresses, .. } = race.unwrap();
    assert_eq!((earlier.writes, later.writes, addresses), (false, true, back - 4..back));
    Ok(())
}

fn a_staged_copy_is_reported_as_the_users_call(rig: &Rig) -> Result<()> {
    let (other, buffer) = (rig.device.stream()?, rig.stream.upload(&vec![0u32; 4 * MIB])?);
    raw_write(rig, &other, buffer.slice(3 * MIB..)?.device_ptr(), 9)?;
    let (later, line) = (race_in(rig, || rig.stream.download(&buffer).map(drop)), line!());
    let later = later.unwrap().later;
    assert_eq!((&*later.operation, later.site.line), ("a download", line));
    assert_eq!(later.stream.unwrap(), rig.stream.name());
    Ok(())
}

fn two_threads_default_streams_are_told_apart(rig: &Rig) -> Result<()> {
    let buffer = rig.device.zeros::<u32>(9)?;
    let write = || raw_write(rig, &rig.device.per_thread_stream(), buffer.device_ptr(), 9);
    let race = race_in(rig, || {
        std::thread::scope(|scope| scope.spawn(write).join().unwrap()).and(write())
    })
    .unwrap();
    assert_ne!(race.earlier.stream, race.later.stream);
    Ok(())
}

fn a_release_counts_as_a_write(rig: &Rig) -> Result<()> {
    for seed in 0..8 {
        let rig = &rig.fresh_checked(seed)?;
        let (mut buffer, line) = (rig.stream.upload(&[0u32; 9])?, line!());
        if seed >= 4 {
            // The release then waits for this fill, and so takes place after the next wait.
            rig.stream.fill(&mut buffer, 1)?;
        }
        raw_write(rig, &rig.stream, buffer.device_ptr(), 9)?;
        std::thread::sleep(Duration::from_millis(seed % 2));
        drop(buffer);
        let race = race_in(rig, || Ok(())).unwrap();
        assert_eq!((&*race.later.operation, race.later.site.line), ("the release", line));
        assert!(race.to_string().contains("before the buffer is dropped"));
    }
    Ok(())
}

fn a_seed_picks_a_schedule_and_repeats_it(rig: &Rig) -> Result<()> {
    let schedule = |seed| -> Result<Vec<(usize, usize)>> {
        let (streams, (tell, told)) = (rig.fresh_checked(seed)?.streams()?, channel());
        for step in 0..4 {
            for (index, stream) in streams[..3].iter().enumerate() {
                let tell = tell.clone();
                stream.callback(move || tell.send((index, step)).unwrap())?;
            }
        }
        streams[0].device().synchronize()?;
        Ok(told.try_iter().collect())
    };
    let mut schedules = (0..20).map(schedule).collect::<Result<Vec<_>>>()?;
    for (seed, first) in (0..).zip(&schedules) {
        assert_eq!(*first, schedule(seed)?);
        let steps_of =
            |stream| first.iter().filter(move |(index, _)| *index == stream).map(|(_, step)| *step);
        assert!((0..3).all(|stream| steps_of(stream).eq(0..4)));
    }
    schedules.sort();
    schedules.dedup();
    assert!(schedules.len() >= 15, "{schedules:?}");
    Ok(())
}

fn a_seed_repeats_the_schedule_of_a_pipeline(rig: &Rig) -> Result<()> {
    let schedule = |seed| -> Result<Vec<(usize, usize)>> {
        let (rig, (tell, told)) = (rig.fresh_checked(seed)?, channel());
        let (streams, mut pageable) = (rig.streams()?, vec![0u32; MIB / 4]);
        let pinned = rig.device.pinned_from(&pageable)?;
        Pipeline::new(&rig.device)
            .in_place(&mut pageable)
            .input(&pinned)
            .chunk_rows(MIB / 32)
            .run(|chunk| {
                [chunk.stream(), &streams[0], &streams[2]].iter().enumerate().try_for_each(
                    |(index, stream)| {
                        let (tell, step) = (tell.clone(), chunk.index());
                        stream.callback(move || tell.send((index, step)).unwrap())
                    },
                )
            })?;
        rig.device.synchronize().map(|()| told.try_iter().collect())
    };
    for seed in 0..8 {
        let first = schedule(seed)?;
        (0..4).try_for_each(|_| schedule(seed).map(|again| assert_eq!(again, first)))?;
    }
    Ok(())
}

fn a_polling_program_is_not_starved(rig: &Rig) -> Result<()> {
    let (other, (tell, told)) = (rig.device.stream()?, channel());
    let gate = rig.gate(&rig.stream)?;
    while rig.stream.is_idle()? || told.try_recv().is_err() {
        let tell = tell.clone();
        other.callback(move || tell.send(()).unwrap_or_default())?;
        std::thread::sleep(Duration::from_millis(10));
    }
    gate.open();
    Ok(())
}

fn a_race_that_no_call_returned_fails_the_test(rig: &Rig) -> Result<()> {
    if !is_alone() {
        for panics in ["no", "yes"] {
            let (succeeded, output) = rig.run_alone(&[("PANICS", panics)]);
            assert!(
                !succeeded && output.contains("1 failed") && output.contains("the missing wait"),
                "{output}"
            );
        }
        return Ok(());
    }
    let rig = rig.fresh_checked(0)?;
    let mut buffer = rig.device.zeros::<u32>(9)?;
    rig.stream.fill(&mut buffer, 1)?;
    raw_write(&rig, &rig.device.stream()?, buffer.device_ptr(), 9)?;
    assert_eq!(std::env::var("PANICS").unwrap(), "no");
    Ok(())
}

fn one_variable_turns_the_checker_on(rig: &Rig) -> Result<()> {
    assert_error!(rig::checked(0).open(DeviceSelector::Cuda(0)), Unsupported, "CPU device");
    if !is_alone() {
        let (succeeded, output) =
            rig.run_alone(&[("GPUFERRY_CHECK", "1"), ("GPUFERRY_DEVICE", "")]);
        assert!(succeeded && output.contains("1 passed"), "{output}");
        let (succeeded, output) =
            rig.run_alone(&[("GPUFERRY_CHECK", "1"), ("GPUFERRY_DEVICE", "0")]);
        assert!(!succeeded && output.contains("unset one of them"), "{output}");
        return Ok(());
    }
    assert_eq!(Device::auto()?.info().kind, DeviceKind::Cpu);
    let rig = &Rig::new(Device::builder(), DeviceSelector::Auto, rig.case.clone())?;
    let mut buffer = rig.device.zeros::<u32>(9)?;
    rig.device.stream()?.fill(&mut buffer, 1)?;
    assert!(race_in(rig, || raw_write(rig, &rig.stream, buffer.device_ptr(), 9)).is_some());
    Ok(())
}

fn a_futures_race_counts_as_returned_only_once_it_is(rig: &Rig) -> Result<()> {
    for is_collected in [false, true] {
        let own = rig.reopen(Device::builder().check_races(true))?;
        let (other, buffer) = (own.device.stream()?, own.device.zeros::<u32>(9)?);
        let (source, (open, opened)) = (own.device.zeros::<u32>(9)?, channel::<()>());
        own.stream.callback(move || _ = opened.recv())?;
        raw_write(&own, &own.stream, buffer.device_ptr(), 9)?;
        raw_write(&own, &other, buffer.device_ptr(), 9)?;
        let (download, (sender, ended)) = (own.stream.download_async(source)?, channel());
        rig::call_at_end(&download, move || sender.send(()).unwrap());
        // The race shows at the later write, which has to be the one before the download.
        other.synchronize()?;
        drop(open);
        ended.recv().unwrap();
        if is_collected {
            assert_error!(download.is_complete(), Race);
        }
        let dropped = std::panic::AssertUnwindSafe(move || drop((download, other, buffer, own)));
        assert_eq!(std::panic::catch_unwind(dropped).is_ok(), is_collected);
    }
    Ok(())
}
