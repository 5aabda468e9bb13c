//! Recordings see all of a device's work, on one clock, and change none of it.

use std::time::Duration;

use gpuferry::trace::{MemoryKind, Report, Span, SpanKind, Trace};
use gpuferry::{Device, Layout, Pipeline, Result, Route, RouteChoice, Stream};

use crate::rig::{KIB, MIB, Rig, assert_error, assert_same, is_alone, random, tripled};

crate::cases![
    each_copy_has_its_stream_bytes_route_and_memory,
    device_spans_lie_within_the_hosts_on_one_clock,
    a_stream_that_is_held_up_shows_its_wait,
    a_pipeline_shows_each_stage_of_each_chunk,
    another_librarys_work_counts_as_a_kernel,
    a_closures_later_work_is_charged_to_no_copy,
    only_padding_that_moves_is_counted,
    a_recording_keeps_its_latest_spans,
    recordings_overlap_and_see_only_their_own_time,
    a_snapshot_waits_for_nothing,
    a_callback_may_drop_a_recording,
    one_variable_traces_a_program,
];

fn record(rig: &Rig, program: impl FnOnce() -> Result<()>) -> Result<Trace> {
    let recording = rig.device.start_trace("case")?;
    program()?;
    recording.finish()
}

fn of_kind(trace: &Trace, kind: SpanKind) -> Vec<&Span> {
    trace.spans.iter().filter(|span| span.kind == kind).collect()
}

fn bytes(trace: &Trace, kind: SpanKind) -> usize {
    of_kind(trace, kind).iter().map(|span| span.bytes).sum()
}

/// How far apart the two clocks may be.
const SKEW: Duration = Duration::from_micros(100);

fn each_copy_has_its_stream_bytes_route_and_memory(rig: &Rig) -> Result<()> {
    let (stream, data) =
        (rig.device.stream_builder().name("mine").build()?, random::<u8>(9 * MIB, 1));
    let (pinned, mut buffer) = (rig.device.pinned_from(&data)?, rig.device.zeros(data.len())?);
    let turned = Layout::<u8>::contiguous([3 * KIB; 2])?.transpose();
    for (source, route, memory) in [
        (&pinned[..], Route::Pinned, MemoryKind::Pinned),
        (&data[..], Route::Staged, MemoryKind::Ordinary),
        (&data[..KIB], Route::Driver, MemoryKind::Ordinary),
        (&data[..], Route::Repacked, MemoryKind::Ordinary),
    ] {
        let trace = record(rig, || match route {
            Route::Repacked => stream.copy(turned.over(source), &mut buffer).map(drop),
            _ => stream.copy(source, buffer.slice_mut(..source.len())?).map(drop),
        })?;
        let by_host =
            if matches!(route, Route::Staged | Route::Repacked) { source.len() } else { 0 };
        let kinds = [SpanKind::Upload, SpanKind::HostWait, SpanKind::HostCopyUp];
        assert_eq!(kinds.map(|kind| bytes(&trace, kind)), [source.len(), source.len(), by_host]);
        assert_eq!(bytes(&trace, SpanKind::DeviceCopy) > 0, route == Route::Repacked);
        for span in kinds.into_iter().flat_map(|kind| of_kind(&trace, kind)) {
            assert_eq!(
                (span.stream.as_deref(), span.route, span.memory),
                (Some("mine"), Some(route), Some(memory))
            );
        }
    }
    // Otherwise a download's route would depend on the free cores.
    let stream = rig.device.stream_builder().route(RouteChoice::Staged).build()?;
    let trace = record(rig, || {
        stream.copy(&data, &mut buffer)?;
        stream.download(&buffer).map(|back| assert_same(&back, &data))
    })?;
    assert_eq!(
        [SpanKind::Download, SpanKind::HostCopyDown].map(|kind| bytes(&trace, kind)),
        [data.len(); 2]
    );
    Ok(())
}

fn device_spans_lie_within_the_hosts_on_one_clock(rig: &Rig) -> Result<()> {
    let (pinned, mut buffer) = (rig.device.pinned_zeros::<u8>(MIB)?, rig.device.zeros(MIB)?);
    // The pauses outlast an anchor of the clock.
    let trace = record(rig, || {
        (0..3).try_for_each(|_| {
            std::thread::sleep(Duration::from_millis(250));
            rig.stream.copy(&pinned, &mut buffer).map(drop)
        })
    })?;
    let (calls, copies) = (of_kind(&trace, SpanKind::HostWait), of_kind(&trace, SpanKind::Upload));
    assert_eq!((calls.len(), copies.len(), trace.dropped), (3, 3, 0));
    for (call, copy) in calls.into_iter().zip(copies) {
        assert!(
            call.start <= copy.start && copy.start < copy.end && copy.end <= call.end + SKEW,
            "{call:?} {copy:?}"
        );
    }
    Ok(())
}

fn a_stream_that_is_held_up_shows_its_wait(rig: &Rig) -> Result<()> {
    let (other, mut buffer) =
        (rig.device.stream_builder().name("second").build()?, rig.device.zeros::<u32>(KIB)?);
    let trace = record(rig, || {
        let gate = rig.gate(&rig.stream)?;
        rig.stream.fill(&mut buffer, 1)?;
        rig.launch_affine(&other, buffer.as_view_mut(), 3, 0)?;
        std::thread::sleep(Duration::from_millis(20));
        gate.open();
        Ok(())
    })?;
    let named = |name: &str| trace.spans.iter().find(|span| &*span.name == name).unwrap();
    let (fill, wait, kernel) = (named("fill"), named("wait before affine"), named("affine"));
    assert!(fill.end <= kernel.start + SKEW && wait.end == kernel.start && fill.bytes == 4 * KIB);
    assert!(
        wait.stream.as_deref() == Some("second") && wait.duration() > Duration::from_millis(19)
    );
    Ok(())
}

fn a_pipeline_shows_each_stage_of_each_chunk(rig: &Rig) -> Result<()> {
    let data = random::<u32>(MIB, 2);
    for values in [&mut data.clone()[..], &mut rig.device.pinned_from(&data)?] {
        let mut zeros = vec![1u8; MIB];
        let pipeline = Pipeline::new(&rig.device)
            .in_place(&mut *values)
            .output(&mut zeros)
            .chunk_rows(MIB / 8);
        let trace = record(rig, || pipeline.run(|chunk| rig.affine_chunk(chunk)).map(drop))?;
        assert_same(values, &tripled(&data));
        assert_eq!(
            [SpanKind::Upload, SpanKind::Download].map(|kind| bytes(&trace, kind)),
            [4 * MIB, 5 * MIB]
        );
        assert_eq!(
            [SpanKind::Pipeline, SpanKind::Closure, SpanKind::Kernel]
                .map(|kind| of_kind(&trace, kind).len()),
            [1, 8, 8]
        );
        let mut kernel_before = Duration::ZERO;
        for chunk in 0..8 {
            let stages = [SpanKind::Upload, SpanKind::Fill, SpanKind::Kernel, SpanKind::Download];
            let stages = stages.map(|kind| {
                of_kind(&trace, kind).into_iter().find(|span| span.chunk == Some(chunk)).unwrap()
            });
            assert!(
                stages.is_sorted_by(|a, b| a.end <= b.start + SKEW) && &*stages[2].name == "affine",
                "{stages:#?}"
            );
            assert!(std::mem::replace(&mut kernel_before, stages[2].end) <= stages[1].start + SKEW);
        }
    }
    Ok(())
}

fn another_librarys_work_counts_as_a_kernel(rig: &Rig) -> Result<()> {
    // A callback has no span of its own, just as another library's kernel has none.
    let foreign =
        |stream: &Stream| stream.callback(|| std::thread::sleep(Duration::from_millis(30)));
    let mut values = [0u8; 2];
    let trace = record(rig, || {
        rig.stream.with_raw(|_| foreign(&rig.stream))?;
        rig.stream.synchronize()?;
        let pipeline = Pipeline::new(&rig.device).in_place(&mut values).chunk_rows(1);
        pipeline.run(|chunk| foreign(chunk.stream())).map(drop)
    })?;
    let kernels = of_kind(&trace, SpanKind::Kernel);
    assert!(
        kernels.iter().map(|span| &*span.name).eq(["raw work", "closure", "closure"]),
        "{kernels:#?}"
    );
    assert!(kernels.iter().all(|span| span.duration() > Duration::from_millis(29)), "{kernels:#?}");
    Ok(())
}

fn a_closures_later_work_is_charged_to_no_copy(rig: &Rig) -> Result<()> {
    let (mut values, mut zeros) = (rig.device.pinned_zeros::<u32>(2)?, [0u8; 2]);
    let pipeline =
        Pipeline::new(&rig.device).in_place(&mut values).output(&mut zeros).chunk_rows(1);
    let compute = |chunk: &gpuferry::Chunk<'_>| {
        rig.affine_chunk(chunk)?;
        chunk.stream().callback(|| std::thread::sleep(Duration::from_millis(30)))
    };
    let trace = record(rig, || pipeline.run(compute).map(drop))?;
    let rests =
        of_kind(&trace, SpanKind::StreamWait).into_iter().filter(|span| &*span.name == "closure");
    let rests = Vec::from_iter(rests.filter(|span| span.duration() > Duration::from_millis(29)));
    let first_of = |kind, chunk| {
        of_kind(&trace, kind).into_iter().find(|span| span.chunk == Some(chunk)).unwrap().start
    };
    assert!(
        rests.len() == 2
            && rests[0].end <= first_of(SpanKind::Download, 0).min(first_of(SpanKind::Fill, 1)),
        "{trace:#?}"
    );
    Ok(())
}

fn only_padding_that_moves_is_counted(rig: &Rig) -> Result<()> {
    let image = rig.device.pitched_zeros::<u32>([4 * KIB, 25])?;
    let padding = |trace: Trace| {
        of_kind(&trace, SpanKind::Download).iter().map(|span| span.padding_bytes).sum::<usize>()
    };
    assert_eq!(padding(record(rig, || rig.stream.download(&image).map(drop))?), 0);
    let moved = padding(record(rig, || rig.stream.download(image.padded()).map(drop))?);
    assert_eq!(moved, 4 * KIB * (image.pitch_bytes() - 100));
    Ok(())
}

fn a_recording_keeps_its_latest_spans(rig: &Rig) -> Result<()> {
    let (mut buffer, recording) =
        (rig.device.zeros::<u8>(3000)?, rig.device.start_trace("bounded")?.max_spans(100));
    for len in 1..=3000 {
        rig.stream.copy(&vec![0; len], buffer.slice_mut(..len)?)?;
    }
    let trace = recording.finish()?;
    assert!((1..=100).contains(&trace.spans.len()) && trace.spans.len() + trace.dropped >= 6000);
    let sizes = Vec::from_iter(of_kind(&trace, SpanKind::Upload).iter().map(|span| span.bytes));
    assert!(sizes.len() >= 20 && sizes.iter().copied().eq(3001 - sizes.len()..=3000), "{sizes:?}");
    Ok(())
}

fn recordings_overlap_and_see_only_their_own_time(rig: &Rig) -> Result<()> {
    let mut buffer = rig.device.zeros::<u8>(8)?;
    let mut fill = |len| rig.stream.fill(buffer.slice_mut(..len)?, 1);
    fill(8)?;
    let first = rig.device.start_trace("first")?;
    fill(1)?;
    let second = rig.device.start_trace("second")?;
    fill(2)?;
    let first = first.finish()?;
    fill(4)?;
    assert_eq!(
        [first, second.finish()?, record(rig, || Ok(()))?]
            .map(|trace| bytes(&trace, SpanKind::Fill)),
        [3, 6, 0]
    );
    Ok(())
}

fn a_snapshot_waits_for_nothing(rig: &Rig) -> Result<()> {
    let recording = rig.device.start_trace("live")?;
    let (gate, meanwhile) = (rig.gate(&rig.stream)?, recording.snapshot()?);
    let timed_out = !rig.stream.record()?.synchronize_timeout(Duration::from_millis(1))?;
    if gate.open() {
        assert!(
            timed_out && meanwhile.dropped == 1 && of_kind(&meanwhile, SpanKind::Kernel).is_empty()
        );
    }
    assert!(rig.stream.record()?.synchronize_timeout(Duration::MAX)?);
    assert_eq!(of_kind(&recording.finish()?, SpanKind::Kernel).len(), 1);
    Ok(())
}

fn a_callback_may_drop_a_recording(rig: &Rig) -> Result<()> {
    let (recording, (tell, told)) =
        (rig.device.start_trace("dropped")?, std::sync::mpsc::channel());
    rig.stream.callback(move || tell.send(recording.finish()).unwrap())?;
    rig.stream.synchronize()?;
    assert_error!(told.recv().unwrap(), InCallback);
    Ok(())
}

fn one_variable_traces_a_program(rig: &Rig) -> Result<()> {
    if is_alone() {
        // One device is closed by the exit, and the other is still open then.
        let open = Box::leak(Box::new(rig.reopen(Device::builder())?));
        let own = record(rig, || rig.stream.upload(&[0u8; 100]).map(drop))?;
        assert_eq!(bytes(&own, SpanKind::Upload), 100);
        return open.stream.upload(&[0u8; 7]).map(drop);
    }
    let folder = tempfile::tempdir().unwrap();
    let run = |name: &str| {
        rig.run_alone(&[("GPUFERRY_TRACE", folder.path().join(name).to_str().unwrap())])
    };
    for name in ["%p.json", "page.HTML"] {
        let (succeeded, output) = run(name);
        assert!(succeeded && !output.contains("gpuferry:"), "{output}");
    }
    let mut files =
        Vec::from_iter(folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path()));
    files.sort();
    assert!(files[0].file_stem().unwrap().to_str().unwrap().parse::<u32>().is_ok());
    let report = Report::read_json(std::fs::File::open(&files[0]).unwrap())?;
    assert!(report.traces.iter().map(|trace| bytes(trace, SpanKind::Upload)).eq([100, 7]));
    assert!(std::fs::read_to_string(&files[1]).unwrap().starts_with("<!DOCTYPE html>"));
    assert!(rig.run_alone(&[("GPUFERRY_TRACE", "1")]).1.contains("no switch"));
    let (succeeded, output) = run("missing/trace.json");
    assert!(!succeeded && output.contains("GPUFERRY_TRACE: can't write"), "{output}");
    Ok(())
}
