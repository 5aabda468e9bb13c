//! Faults in how single copies travel.

use super::model::{Work, memory, row_share, way};
use super::{CALL_GAP, Case, Cause, Diagnosis, MOST_OVERHEAD, is_brief_call};
use crate::route::Route;
use crate::trace::link::{DOWN, UP};
use crate::trace::words::{count, percent, rate, size};
use crate::trace::{Machine, MemoryKind, Span};

/// Staging gains little on smaller uploads and downloads, and with one worker on no download.
const LEAST_MISROUTED: [usize; 2] = [2 << 20, 4 << 20];
/// A smaller copy spends much of its time on its fixed cost.
const SMALL: usize = 512 << 10;
const FEWEST_SMALL: f64 = 16.0;
/// What gathering spends on each piece, in seconds.
const PIECE_COST: f64 = 50e-9;
const WIDE_ROW: usize = 1024;
/// More workers than this gain nothing.
const MOST_WORKERS: usize = 14;
/// Staging with enough workers takes this much longer than the link: one way, and both at once.
const STAGING_TOLL: [f64; 2] = [1.15, 1.4];

fn moves_bytes(span: &Span) -> bool {
    span.kind.crosses_link() || span.kind.is_host_copy()
}

/// A slice's share of the time that its whole copy takes as a blocking call, if it is flat.
fn flat_time(machine: &Machine, span: &Span, memory: MemoryKind) -> f64 {
    let whole = span.copy_bytes.max(span.bytes).max(1) as f64;
    machine.link.time(way(span), memory, whole) * span.bytes as f64 / whole
}

fn rate_of(work: &Work<'_>) -> String {
    rate(work.bytes() / work.times().length().max(1e-9))
}

pub(super) fn driver_route(case: &Case<'_>) -> Option<Diagnosis> {
    let concerned = |span: &Span| {
        (span.route, span.memory, span.run)
            == (Some(Route::Driver), Some(MemoryKind::Ordinary), None)
            && span.copy_bytes
                >= LEAST_MISROUTED[if case.machine.interposed { UP } else { way(span) }]
            && (case.machine.interposed || case.machine.workers > 1 || way(span) == UP)
    };
    let (work, pageable) = (case.work.only(concerned), MemoryKind::Ordinary);
    let staged = work.total(|span| {
        flat_time(case.machine, span, pageable) / row_share(span.row_bytes, pageable)
    });
    let saving = case.saving(concerned, &work.times(), staged);
    let mut diagnosis = (!work.0.is_empty()).then(|| on_driver_route(&work, saving))?;
    if case.machine.interposed {
        diagnosis.finding +=
            " Such a copy holds its thread, even if the call's name ends in Async.";
        diagnosis.advice =
            "Let `gpuferry exec` take these copies, or allocate their memory with cudaMallocHost."
                .into();
    }
    Some(diagnosis)
}

pub(super) fn on_driver_route(work: &Work<'_>, saving: f64) -> Diagnosis {
    Diagnosis {
        cause: Cause::DriverRoute,
        finding: format!("{} of pageable memory took the driver's own route, at {}.", size(work.bytes()), rate_of(work)),
        advice: "Let gpuferry stage it: force no route, and leave staging its share of the pinned budget and some free cores.".into(),
        overhead: 0.0,
        saving,
    }
}

pub(super) fn small_copies(case: &Case<'_>) -> Option<Diagnosis> {
    let concerned = |span: &Span| {
        (moves_bytes(span) || is_brief_call(span)) && span.run.is_none() && span.copy_bytes < SMALL
    };
    let work = case.all.only(concerned);
    let copies = work.total(|span| span.bytes as f64 / span.copy_bytes.max(1) as f64).round();
    if copies < FEWEST_SMALL {
        return None;
    }
    let bytes = work.each_way(|span| span.bytes as f64);
    let gathered = [UP, DOWN].map(|way| match bytes[way] {
        0.0 => 0.0,
        bytes => case.machine.link.time(way, MemoryKind::Ordinary, bytes),
    });
    let (times, mended) =
        (work.times().bridged(CALL_GAP), gathered[UP] + gathered[DOWN] + copies * PIECE_COST);
    let saving = case.saving(concerned, &times, mended);
    let overhead = case.overhead_of(&work).min(MOST_OVERHEAD * saving);
    Some(Diagnosis {
        cause: Cause::SmallCopies,
        finding: format!(
            "{copies} small copies, of {} on average, took {} of the time and moved {}.",
            size((work.bytes() / copies).round()),
            percent(case.share(times.length())),
            rate(work.bytes() / times.length().max(1e-9))
        ),
        advice: case
            .worded(
                "Move many at once: with Gather and Scatter, or as one list in Python.",
                "Pack the pieces into one buffer and copy that, or use cudaMemcpy2D for rows.",
            )
            .into(),
        overhead,
        saving: saving - overhead,
    })
}

pub(super) fn padding(case: &Case<'_>) -> Option<Diagnosis> {
    let concerned = |span: &Span| moves_bytes(span) && span.padding_bytes > 0;
    let work = case.work.only(concerned);
    let (padding, times) = (work.total(|span| span.padding_bytes as f64), work.times());
    let as_rows = |span: &Span| {
        span.bytes.saturating_sub(span.padding_bytes) as f64
            / row_share(span.row_bytes, memory(span))
    };
    (padding > 0.0).then(|| Diagnosis {
        cause: Cause::Padding,
        finding: format!(
            "{} of padding crossed the link, which is {} of those copies.",
            size(padding),
            percent(padding / work.bytes().max(padding))
        ),
        advice: "Copy the PitchedBuffer itself rather than padded(), so that only its rows move."
            .into(),
        overhead: 0.0,
        saving: case.saving(
            concerned,
            &times,
            times.length() * work.total(as_rows) / work.bytes().max(1.0),
        ),
    })
}

pub(super) fn narrow_rows(case: &Case<'_>) -> Option<Diagnosis> {
    let concerned = |span: &Span| {
        let is_narrow = span.padding_bytes == 0 && span.row_bytes.is_some_and(|row| row < WIDE_ROW);
        moves_bytes(span)
            && is_narrow
            && span.copy_bytes >= SMALL
            && span.route != Some(Route::Driver)
    };
    let work = case.work.only(concerned);
    let row = work.0.iter().max_by_key(|span| span.copy_bytes)?.row_bytes?;
    let flat = work.total(|span| flat_time(case.machine, span, memory(span)));
    Some(Diagnosis {
        cause: Cause::NarrowRows,
        finding: format!(
            "{} moved in rows of {}, at {}.",
            size(work.bytes()),
            count(row, "byte"),
            rate_of(&work)
        ),
        advice: "Keep the elements that you move next to each other, in rows of 1 KiB or more."
            .into(),
        overhead: 0.0,
        saving: case.saving(concerned, &work.times(), flat),
    })
}

pub(super) fn host_bound(case: &Case<'_>) -> Option<Diagnosis> {
    let concerned = |span: &Span| {
        let is_staged = matches!(span.route, Some(Route::Staged | Route::Repacked));
        moves_bytes(span)
            && is_staged
            && memory(span) == MemoryKind::Ordinary
            && span.copy_bytes >= SMALL
    };
    let (work, Machine { workers, cores, .. }) = (case.work.only(concerned), case.machine);
    let (times, copying) = (work.times(), work.time(|span| span.kind.is_host_copy()));
    if copying <= times.length() / 2.0 {
        return None;
    }
    // From pinned memory, the two directions would overlap as much as they do now.
    let [up, down] = work.transfer_times();
    let overlap = ((up + down - times.length()) / up.min(down).max(1e-9)).clamp(0.0, 1.0);
    let alone = work.each_way(|span| case.machine.steady_time(span, MemoryKind::Pinned));
    let together = case.machine.together(alone, MemoryKind::Pinned);
    let pinned = overlap * together + (1.0 - overlap) * (alone[UP] + alone[DOWN]);

    let most = (*cores).min(MOST_WORKERS);
    let toll = (1.0 - overlap) * STAGING_TOLL[0] + overlap * STAGING_TOLL[1];
    let with_most = (times.length() * *workers as f64 / most.max(1) as f64).max(pinned * toll);
    let needed = (*workers as f64 * copying / pinned.max(1e-9)).ceil();
    let (advice, mended) = if with_most * 1.25 < times.length() {
        (
            format!(
                "Let more threads copy: lift the cap on workers, as the process has {cores} cores."
            ),
            with_most,
        )
    } else if *cores < MOST_WORKERS && needed > *cores as f64 {
        (
            format!(
                "Keep the data in pinned memory, or give the process more than its {}.",
                count(*cores, "core")
            ),
            pinned,
        )
    } else {
        ("Keep the data in pinned memory, which needs no host copy.".into(), pinned)
    };
    Some(Diagnosis {
        cause: Cause::HostBound,
        finding: format!(
            "{} staged {} of pageable memory at {}, where the link would carry {}.",
            count(*workers, "thread"),
            size(work.bytes()),
            rate_of(&work),
            rate(work.bytes() / pinned.max(1e-9))
        ),
        advice,
        overhead: 0.0,
        saving: case.saving(concerned, &times, mended),
    })
}
