//! Each cause, from spans that have it and from nearly the same ones that don't.

use std::time::Duration;

use super::Cause::{self, *};
use crate::backend::StreamKind;
use crate::route::Route;
use crate::trace::SpanKind::{
    Closure, Download, HostCopyUp, HostWait, Kernel, Pinning, Pipeline, Upload,
};
use crate::trace::sketch::{MS, pageable, pipeline, serial, span, trace, with_bytes};
use crate::trace::{Span, Trace};

/// The gain has to be within a tenth.
#[track_caller]
fn assert_verdict(trace: &Trace, cause: Cause, gain: f64, words: &str) {
    let verdict = trace.verdict();
    let is_right = verdict.cause == cause && (verdict.gain / gain - 1.0).abs() < 0.1;
    assert!(
        is_right && format!("{} {}", verdict.finding, verdict.advice).contains(words),
        "{verdict:#?}"
    );
}

fn each(spans: Vec<Span>, change: impl Fn(Span) -> Span) -> Vec<Span> {
    spans.into_iter().map(change).collect()
}

#[test]
fn the_figures_follow_from_the_spans() {
    let spans =
        [span(Upload, "a", 0.0, 4.0), span(Kernel, "b", 3.0, 5.0), span(Download, "a", 9.0, 1.0)];
    let verdict = trace(spans).verdict();
    let figures = [
        verdict.upload_share,
        verdict.kernel_share,
        verdict.download_share,
        verdict.idle_share,
        verdict.overlap.unwrap(),
    ];
    assert_eq!(figures.map(|share| (share * 100.0).round()), [40.0, 50.0, 10.0, 10.0, 20.0]);
    assert_eq!((verdict.elapsed, verdict.floor.as_micros() / 10), (Duration::from_millis(10), 499));
}

#[test]
fn at_the_link_nothing_can_be_gained() {
    let lone = trace([span(Upload, "a", 0.0, 20.0)]);
    assert_verdict(&lone, TransferBound, 1.0, "Nothing can be gained");
    assert_eq!(lone.verdict().overlap, None);
    let both_ways = each(pipeline(40, 0.625, [0.625, 0.02, 0.625]), |span| {
        with_bytes(span.bytes * 4 / 5, span)
    });
    assert_verdict(&trace(both_ways), TransferBound, 1.0, "Nothing can be gained");
}

#[test]
fn a_link_that_got_faster_lowers_the_floor() {
    let verdict = trace([with_bytes(30 * MS, span(Upload, "a", 0.0, 20.0))]).verdict();
    assert_eq!((verdict.cause, verdict.floor), (TransferBound, verdict.elapsed));
}

#[test]
fn long_kernels_are_the_limit() {
    assert_verdict(
        &trace(pipeline(40, 2.0, [0.5, 2.0, 0.5])),
        KernelBound,
        1.0,
        "Nothing can be gained",
    );
    assert_verdict(
        &trace(serial(["a"; 3], 0.0, [10.0, 60.0, 10.0])),
        NoOverlap,
        1.3,
        "remain the limit",
    );
    // Overlap could hide only a fiftieth.
    assert_verdict(&trace(serial(["a"; 3], 0.0, [1.0, 100.0, 1.0])), KernelBound, 1.0, "98%");
}

#[test]
fn too_few_threads_are_told_from_too_few_cores() {
    let slice = |index: usize| {
        let (start, whole) = (index as f64 * 0.4, |span| Span {
            copy_bytes: 10 * MS,
            ..pageable(Route::Staged, span)
        });
        [
            with_bytes(MS / 10, span(HostCopyUp, "a", start, 0.4)),
            span(Upload, "a", start + 0.4, 0.1),
        ]
        .map(whole)
    };
    let mut trace = trace((0..100).flat_map(slice));
    trace.machine.workers = 2;
    assert_verdict(&trace, HostBound, 3.5, "lift the cap");
    trace.machine.cores = 2;
    assert_verdict(&trace, HostBound, 4.0, "more than its 2 cores");
}

#[test]
fn the_drivers_route_outranks_the_missing_overlap() {
    let slow = |span: Span| match span.kind {
        Kernel => span,
        _ => pageable(Route::Driver, with_bytes(span.bytes / 10, span)),
    };
    assert_verdict(
        &trace(each(serial(["a"; 3], 0.0, [50.0, 1.0, 50.0]), slow)),
        DriverRoute,
        8.3,
        "pageable",
    );
    assert_verdict(
        &trace(each(pipeline(20, 5.0, [2.5, 0.01, 2.5]), slow)),
        DriverRoute,
        11.5,
        "pageable",
    );
}

#[test]
fn a_fault_that_a_kernel_hides_costs_nothing() {
    let pageable = pageable(Route::Driver, with_bytes(5 * MS, span(Upload, "a", 10.0, 50.0)));
    assert_verdict(&trace([pageable, span(Kernel, "b", 0.0, 100.0)]), KernelBound, 1.0, "");
}

#[test]
fn work_in_turns_is_put_down_to_what_orders_it() {
    let turns = |streams| serial(streams, 0.0, [20.0; 3]);
    assert_verdict(&trace(turns(["a"; 3])), NoOverlap, 2.3, "chunks");
    let blocking = each(turns(["a"; 3]), |span| Span { blocking: true, ..span });
    assert_verdict(&trace(blocking), BlockingCalls, 2.3, "blocking call");
    let unpinned = each(turns(["a", "b", "c"]), |span| pageable(Route::Staged, span));
    assert_verdict(&trace(unpinned), BlockingCalls, 2.0, "pageable memory");
    let waits = [0.0, 20.0].map(|start| span(HostWait, "a", start, 20.0));
    assert_verdict(
        &trace(turns(["a", "b", "c"]).into_iter().chain(waits)),
        BlockingCalls,
        2.3,
        "before you wait",
    );
}

#[test]
fn the_legacy_stream_is_blamed_only_beside_blocking_ones() {
    // Each chunk's download overlaps the next one's upload, which slows both.
    let chunks = (0..16).flat_map(|index| {
        serial(["up", "legacy", "down"], f64::from(index) * 2.25, [1.25, 1.0, 1.25])
    });
    let beside = |others| {
        let kind = |span: &Span| if span.kind == Kernel { StreamKind::Legacy } else { others };
        trace(each(chunks.clone().collect(), |span| Span {
            stream_kind: Some(kind(&span)),
            ..with_bytes(span.bytes * 4 / 5, span)
        }))
    };
    assert_verdict(&beside(StreamKind::Blocking), LegacyStream, 1.65, "non-blocking");
    assert_verdict(&beside(StreamKind::NonBlocking), NoOverlap, 1.65, "");
}

#[test]
fn small_copies_are_not_blamed_for_the_cost_of_recording_them() {
    let copies = |count| {
        (0..count).map(|index| with_bytes(4096, span(Upload, "a", f64::from(index) * 0.02, 0.005)))
    };
    let mut many = trace(copies(5000));
    assert_verdict(&many, SmallCopies, 140.0, "5000 small copies, of 4 KiB");
    many.overhead = Duration::from_millis(50);
    assert_verdict(&many, SmallCopies, 70.0, "Gather");
    assert_verdict(&trace(copies(3)), TransferBound, 1.0, "fixed costs");
}

#[test]
fn padding_counts_only_where_rows_would_be_faster() {
    let padded = |width: usize| Span {
        padding_bytes: 20 * MS / 512 * (512 - width),
        row_bytes: Some(width),
        ..span(Upload, "a", 0.0, 20.0)
    };
    assert_verdict(&trace([padded(128)]), Padding, 3.0, "75%");
    assert_verdict(&trace([padded(500)]), TransferBound, 1.0, "");
}

#[test]
fn narrow_rows_are_named() {
    let rows = Span { row_bytes: Some(16), ..with_bytes(5 * MS, span(Upload, "a", 0.0, 20.0)) };
    assert_verdict(&trace([rows]), NarrowRows, 4.0, "rows of 16 bytes");
}

#[test]
fn chunks_can_be_too_few_or_too_many() {
    assert_verdict(&trace(pipeline(2, 10.0, [10.0; 3])), TooFewChunks, 1.5, "2 chunks");
    let run = Span { run: Some(1), depth: Some(1), ..span(Pipeline, "compute", 0.0, 60.0) };
    assert_verdict(
        &trace(pipeline(40, 1.5, [0.5; 3]).into_iter().chain([run])),
        TooFewChunks,
        2.3,
        "depth",
    );
    let frames =
        Span { run: Some(1), name: "frames".into(), ..span(Pipeline, "compute", 0.0, 40.0) };
    assert_verdict(
        &trace(pipeline(2, 10.0, [10.0; 3]).into_iter().chain([frames])),
        TooFewChunks,
        1.5,
        "split the frames",
    );
    let tiny = each(pipeline(4000, 0.025, [0.005; 3]), |span| with_bytes(span.bytes / 5, span));
    assert_verdict(&trace(tiny), TooManyChunks, 18.0, "4000 chunks");
}

#[test]
fn the_runs_of_a_loop_add_up() {
    let later = |run: u64| {
        let shift = Duration::from_millis(40 * run);
        each(pipeline(2, 10.0, [10.0; 3]), move |span| Span {
            run: Some(run),
            start: span.start + shift,
            end: span.end + shift,
            ..span
        })
    };
    assert_verdict(&trace((0..50).flat_map(later)), TooFewChunks, 1.5, "2 chunks");
}

#[test]
fn a_closure_that_waits_is_named() {
    let closure = |index: usize| Span {
        run: Some(1),
        chunk: Some(index),
        ..span(Closure, "compute", index as f64 * 1.5, 1.4)
    };
    let spans = pipeline(40, 1.5, [0.5; 3]).into_iter().chain((0..40).map(closure));
    assert_verdict(&trace(spans), BlockingCalls, 2.3, "closure");
}

#[test]
fn one_copy_engine_is_a_limit_and_no_fault() {
    let mut trace = trace(pipeline(40, 1.1, [0.5, 0.05, 0.5]));
    trace.machine.copy_engines = 1;
    assert_verdict(&trace, OneCopyEngine, 1.0, "one copy engine");
    // The times are the least that the link allows, not measured ones.
    assert_verdict(&trace, OneCopyEngine, 1.0, "The link needs");
    trace.spans.retain(|span| span.kind == Upload && span.chunk == Some(0));
    assert_verdict(&trace, TransferBound, 1.0, "");
}

#[test]
fn time_that_gpuferry_does_not_see_is_said_to_be_elsewhere() {
    assert_verdict(&trace([]), Elsewhere, 1.0, "No copy");
    let spans = [span(Pinning, "a", 0.0, 300.0), span(Upload, "a", 999.0, 1.0)];
    assert_verdict(&trace(spans), Elsewhere, 1.0, "Pinning memory took 30%");
    let spans = [
        Span { name: "loading".into(), ..span(Closure, "a", 0.0, 99.0) },
        span(Upload, "a", 99.0, 1.0),
    ];
    assert_verdict(&trace(spans), Elsewhere, 1.0, "`loading` took 99%");
}
