//! Faults that keep uploads, kernels and downloads from overlapping.

use std::collections::BTreeMap;

use super::copies::on_driver_route;
use super::model::{Overlapped, Work, memory};
use super::{CALL_GAP, Case, Cause, Diagnosis, MOST_OVERHEAD};
use crate::backend::StreamKind;
use crate::route::Route;
use crate::trace::link::{DOWN, UP};
use crate::trace::words::{count, percent, size, time};
use crate::trace::{FRAMES, MemoryKind, Span, SpanKind};

/// The most that a chunk's own calls can be blamed for.
const MOST_CHUNK_COST: f64 = 60e-6;
/// One each for upload, kernel and download.
const LEAST_DEPTH: usize = 3;

/// Looks at the work outside pipelines.
pub(super) fn serial(case: &Case<'_>) -> Option<Diagnosis> {
    let concerned = |span: &Span| span.run.is_none();
    let work = case.work.only(concerned);
    let (transfers, kernels) = (work.transfer_times(), work.time(|span| span.kind.computes()));
    // The driver's route holds its thread, so it overlaps no other copy.
    let by_driver = work.only(|span| span.route == Some(Route::Driver)).transfer_times();
    let others = [UP, DOWN].map(|way| transfers[way] - by_driver[way]);
    let together =
        case.machine.together(others, work.main_memory()) + by_driver[UP] + by_driver[DOWN];
    // Copies that overlap already have been slowed by each other.
    let together = together.min(work.time(|span| !span.kind.computes()));
    let overlapped = Overlapped::new(transfers, together, kernels);
    let saving = case.saving(concerned, &work.times(), overlapped.best_time());
    if saving <= 0.0 {
        return None;
    }
    let turns = format!(
        "Uploads ({}), kernels ({}) and downloads ({}) took turns",
        time(transfers[UP]),
        time(kernels),
        time(transfers[DOWN])
    );
    let (cause, reason, advice) = why_serial(case, &work);
    Some(Diagnosis { cause, finding: format!("{turns}, {reason}."), advice, overhead: 0.0, saving })
}

fn why_serial(case: &Case<'_>, work: &Work<'_>) -> (Cause, &'static str, String) {
    let cut_it_up = case.worded(
        "cut the work into chunks that overlap, with Pipeline or map_chunks",
        "cut the work into chunks on several streams, with cudaMemcpyAsync and pinned memory",
    );
    let is_on = |kinds: &[StreamKind]| {
        let time = work.time(|span| span.stream_kind.is_some_and(|kind| kinds.contains(&kind)));
        time > work.times().length() / 10.0
    };
    let transfers = work.only(|span| span.kind.crosses_link());
    let blocking = transfers.only(|span| span.blocking);
    if 2.0 * blocking.bytes() > transfers.bytes() {
        let reason = match blocking.main_memory() {
            MemoryKind::Pinned => "as each copy was a blocking call",
            MemoryKind::Ordinary => "as a copy of pageable memory blocks its thread, on any stream",
        };
        return (
            Cause::BlockingCalls,
            reason,
            format!("Where parts are independent, {cut_it_up}."),
        );
    }
    if is_on(&[StreamKind::Legacy]) && is_on(&[StreamKind::Blocking, StreamKind::PerThread]) {
        let advice = case.worded(
            "Use non-blocking streams, such as those of Device::stream, for all of the work.",
            "Make your streams with cudaStreamNonBlocking, and put no work on the default one.",
        );
        return (
            Cause::LegacyStream,
            "as the legacy default stream does with every blocking stream",
            advice.into(),
        );
    }
    // A wait that more work follows has kept that work from being queued.
    let last_start = work.0.iter().map(|span| span.start).max().unwrap_or_default();
    let early_waits =
        case.all.only(|span| span.kind == SpanKind::HostWait && span.end <= last_start);
    let streams = |span: &&Span| span.stream != work.0[0].stream;
    if work.0.iter().any(streams) && early_waits.times().length() > work.times().length() / 2.0 {
        let advice = format!("Queue all the work before you wait, or {cut_it_up}.");
        return (Cause::BlockingCalls, "as the host waited between them", advice);
    }
    let is_default = |span: &&Span| span.stream_kind == Some(StreamKind::Legacy);
    let reason = if work.0.iter().all(is_default) {
        "as all were on the default stream"
    } else {
        "as each was queued behind the other"
    };
    (Cause::NoOverlap, reason, format!("Where parts are independent, {cut_it_up}."))
}

/// One diagnosis for each fault that any run has. The words are those of its worst run.
pub(super) fn pipelines(case: &Case<'_>) -> Vec<Diagnosis> {
    let mut runs = BTreeMap::<u64, Vec<&Span>>::new();
    for &span in &case.all.0 {
        span.run.inspect(|&run| runs.entry(run).or_default().push(span));
    }
    let mut found = Vec::from_iter(runs.into_values().filter_map(|spans| run(case, &Work(spans))));
    found.sort_by(|a, b| (a.cause as u8).cmp(&(b.cause as u8)).then(b.saving.total_cmp(&a.saving)));
    found.dedup_by(|next, worst| {
        let is_alike = next.cause == worst.cause;
        if is_alike {
            (worst.saving, worst.overhead) =
                (worst.saving + next.saving, worst.overhead + next.overhead);
        }
        is_alike
    });
    found
}

fn run(case: &Case<'_>, all: &Work<'_>) -> Option<Diagnosis> {
    let indices = || all.0.iter().filter_map(|span| span.chunk);
    let chunks = (indices().max()? - indices().min()?).saturating_add(1);
    let (work, closures) =
        (all.only(|span| span.kind.is_work()), all.time(|span| span.kind == SpanKind::Closure));
    // The time between frames is their source's.
    let taken = all.only(|span| span.kind.is_work() || span.kind == SpanKind::Closure).times();
    let taken = taken.bridged(4.0 * CALL_GAP).length();

    let kernels = work.net_kernel_time();
    let transfers = work.each_way(|span| case.machine.steady_time(span, memory(span)));
    let best =
        Overlapped::new(transfers, case.machine.together(transfers, work.main_memory()), kernels);
    let excess = taken - best.best_time();

    let by_driver = work.only(|span| span.route == Some(Route::Driver));
    if 2.0 * by_driver.bytes() > work.bytes() {
        return Some(on_driver_route(&by_driver, excess));
    }
    let chunk = size((work.bytes() / chunks as f64).round());
    let resize =
        if all.0.iter().any(|span| span.kind == SpanKind::Pipeline && &*span.name == FRAMES) {
            format!("Join or split the frames, so that there are about {:.0}.", best.best_chunks())
        } else {
            format!("Use about {:.0} chunks, or leave their size to gpuferry.", best.best_chunks())
        };
    let depth =
        all.0.iter().find_map(|span| span.depth).filter(|&depth| depth < LEAST_DEPTH.min(chunks));
    let fault = |cause, finding, advice, most: f64| Diagnosis {
        cause,
        finding,
        advice,
        overhead: 0.0,
        saving: excess.min(most),
    };
    if chunks as f64 > 4.0 * best.best_chunks().max(8.0) {
        let finding = format!(
            "A pipeline had {chunks} chunks that each moved {chunk}, and spent most of its time on their calls."
        );
        let overhead = case.overhead_of(&work).min(MOST_OVERHEAD * excess);
        let saving = (excess - overhead).min(chunks as f64 * MOST_CHUNK_COST + closures);
        Some(Diagnosis { cause: Cause::TooManyChunks, finding, advice: resize, overhead, saving })
    } else if let Some(depth) = depth {
        let finding = format!(
            "A pipeline had room for {} at a time, which is too few to overlap.",
            count(depth, "chunk")
        );
        let advice = format!(
            "Give it a depth of {LEAST_DEPTH} or more, and a device budget that holds so many chunks."
        );
        Some(fault(Cause::TooFewChunks, finding, advice, best.hidden))
    } else if (chunks as f64) < best.best_chunks() / 2.0 {
        let finding = format!(
            "A pipeline had {}, and nothing overlaps the first upload or the last download.",
            count(chunks, "chunk")
        );
        Some(fault(Cause::TooFewChunks, finding, resize, 1.25 * best.hidden / chunks as f64))
    } else {
        let finding = format!(
            "A pipeline's closure held its thread for {} of the run.",
            percent(closures / taken.max(1e-9))
        );
        let advice =
            "In the closure, queue the chunk's work and return without waiting for it.".into();
        (closures > taken / 2.0).then(|| fault(Cause::BlockingCalls, finding, advice, closures))
    }
}
