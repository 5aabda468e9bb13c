//! Chooses a copy's route. The thresholds are where the routes' times cross on an H100.
#![forbid(unsafe_code)]

use std::ops::Range;

use super::raw_copy::RawCopy;
use crate::backend::{Backend, Direction, HostKind};
use crate::host::copy::LINE;
use crate::layout::{Block, Side};
use crate::order::Urgency;
use crate::route::{Route, RouteChoice};

/// Below these sizes the driver's own route is as fast. It takes small uploads in with its commands,
/// and its buffer stays in the caller's cache.
const LEAST_STAGED_UPLOAD: usize = 1 << 20;
const LEAST_STAGED_DOWNLOAD: usize = 64 << 10;
/// For a download that has no others to overlap with. Until the workers are awake, one thread
/// empties the driver's buffer faster than it does a slot.
const LEAST_STAGED_LONE_DOWNLOAD: usize = 1 << 20;
const LEAST_STAGED_LONE_DOWNLOAD_IN_A_SMALL_CACHE: usize = 2 << 20;
/// The driver would send more in several copies, each of which waits for a preemption point.
const LEAST_STAGED_URGENT_UPLOAD: usize = 256 << 10;

/// The same for long rows.
const LEAST_STAGED_ROWS: usize = 1 << 20;
/// A copy engine takes a nanosecond or so for any row, which limits it below this width.
const NARROW: usize = 20;
/// Between a slot and the device, the rows' cost shows below this width.
const NARROW_FROM_SLOTS: usize = 512;
/// An engine gets through this many rows in the time that it takes to set a kernel to work.
const FEW_ROWS: usize = 16 << 10;
/// What the link moves in the time of a few calls.
const LEAST_PER_CALL: usize = 256 << 10;
/// The driver queues about a thousand calls behind a kernel, and holds up the caller after that.
const MOST_QUEUED_PIECES: usize = 256;
/// Workers transpose less than this before a scratch buffer and a launch would have paid.
const LEAST_REPACKED: usize = 1 << 20;
/// Neither an engine nor a kernel writes narrow rows to the host as fast as this many workers do,
/// if there are this many.
const FEWEST_TO_SCATTER: usize = 8;
const LEAST_SCATTERED_ROWS: usize = 512 << 10;

#[derive(Clone, Copy)]
pub(super) struct RouteInputs {
    pub(super) choice: RouteChoice,
    pub(super) urgency: Urgency,
    pub(super) waiting: Waiting,
    /// Those that have free cores.
    pub(super) workers: usize,
    pub(super) cache_is_small: bool,
}

/// Whether the caller waits for the copy in any case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Waiting {
    Always,
    OnlyIfNeeded,
    /// The driver's route would hold it up, and staging doesn't.
    Never,
}

/// How a route is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Strategy {
    /// It is all handed to the device at once.
    Queued(Route),
    Staged,
    /// Staged and repacked.
    StagedAndRepacked,
    /// The same from or to pinned memory, which needs neither slots nor workers.
    PinnedAndRepacked,
}

impl Strategy {
    pub(super) fn route(self) -> Route {
        match self {
            Self::Queued(route) => route,
            Self::Staged => Route::Staged,
            Self::StagedAndRepacked | Self::PinnedAndRepacked => Route::Repacked,
        }
    }
}

#[inline]
pub(super) fn choose_strategy(
    backend: &dyn Backend,
    copy: &RawCopy,
    inputs: RouteInputs,
) -> Strategy {
    match best_strategy(backend, copy, inputs) {
        Strategy::Queued(Route::Repacked)
        | Strategy::StagedAndRepacked
        | Strategy::PinnedAndRepacked
            if !backend.can_repack() =>
        {
            if copy.direction == Direction::OnDevice {
                Strategy::Queued(Route::OnDevice)
            } else {
                Strategy::Staged
            }
        }
        Strategy::Queued(Route::Driver) if inputs.waiting == Waiting::Never => Strategy::Staged,
        strategy => strategy,
    }
}

#[inline]
fn best_strategy(backend: &dyn Backend, copy: &RawCopy, inputs: RouteInputs) -> Strategy {
    if copy.direction == Direction::OnDevice {
        if copy.converts() || copy.has_pieces() && inputs.choice != RouteChoice::Driver {
            return Strategy::Queued(Route::Repacked);
        }
        return Strategy::Queued(on_device(
            copy.block(),
            inputs.choice,
            backend.info().pitch_alignment,
        ));
    }
    if copy.bytes() == 0 {
        // There is nothing to wait for, as with pinned memory.
        return Strategy::Queued(Route::Pinned);
    }
    if copy.file().is_some() {
        return for_file(copy);
    }
    if copy.converts() {
        return for_conversion(backend, copy, inputs);
    }
    if copy.has_pieces() {
        return for_pieces(backend, copy, inputs);
    }
    let span = copy.host_span();
    let mut kind = backend.own_host_kind(span.start, span.len());
    if kind != HostKind::Pinned {
        let strategy = for_pageable(copy, inputs);
        // Asking the driver adds a sixth to a small copy, and here its answer would change no call.
        let is_small = copy.direction == Direction::Upload || copy.bytes() < LEAST_STAGED_DOWNLOAD;
        if (strategy, inputs.waiting, is_small)
            != (Strategy::Queued(Route::Driver), Waiting::Always, true)
        {
            kind = backend.host_kind(span.start, span.len());
        }
        match (kind, strategy) {
            (HostKind::Pinned, _) => {}
            (HostKind::Mixed, Strategy::Queued(_)) => return Strategy::Staged,
            _ => return strategy,
        }
    }
    for_pinned(copy, inputs)
}

/// One route serves all chunks of an operand, in both directions. Even a small one is staged, since
/// the driver's route would hold the calling thread until each chunk's kernel has ended. None is
/// repacked, which would take the GPU from the user's kernel.
pub(crate) fn choose_pipelined_route(
    backend: &dyn Backend,
    copy: &RawCopy,
    choice: RouteChoice,
) -> Route {
    let choice = match choice {
        RouteChoice::Auto | RouteChoice::Repacked if copy.is_flat() => RouteChoice::Staged,
        RouteChoice::Repacked => RouteChoice::Auto,
        other => other,
    };
    let (urgency, waiting) = (Urgency::Bulk, Waiting::OnlyIfNeeded);
    let inputs = RouteInputs { choice, urgency, waiting, workers: 1, cache_is_small: false };
    match choose_strategy(backend, copy, inputs) {
        Strategy::Queued(Route::Pinned)
            if choice == RouteChoice::Auto && !suits_engine(copy.block(), NARROW) =>
        {
            Route::Staged
        }
        Strategy::Queued(route) if route == Route::Pinned || choice == RouteChoice::Driver => route,
        _ => Route::Staged,
    }
}

#[inline(never)]
fn on_device(block: &Block, choice: RouteChoice, alignment: usize) -> Route {
    // CUDA allows the driver to refuse other pitches here.
    let is_aligned = |pitch: isize| pitch.unsigned_abs().is_multiple_of(alignment);
    let by_driver = match (block.axes.first(), choice) {
        (None, _) | (_, RouteChoice::Driver) => true,
        (_, RouteChoice::Repacked) => false,
        (Some(rows), _) => {
            suits_engine(block, NARROW_FROM_SLOTS) && rows.strides.into_iter().all(is_aligned)
        }
    };
    if by_driver { Route::OnDevice } else { Route::Repacked }
}

#[inline]
fn for_pageable(copy: &RawCopy, inputs: RouteInputs) -> Strategy {
    let (block, host) = (copy.block(), copy.host_side());
    let least_staged = match (host, inputs.urgency) {
        (Side::Source, Urgency::Urgent) => LEAST_STAGED_URGENT_UPLOAD,
        (Side::Source, Urgency::Bulk) => LEAST_STAGED_UPLOAD,
        (Side::Destination, Urgency::Bulk) if inputs.workers == 1 => usize::MAX,
        (Side::Destination, Urgency::Bulk) if inputs.waiting == Waiting::Always => {
            if inputs.cache_is_small {
                LEAST_STAGED_LONE_DOWNLOAD_IN_A_SMALL_CACHE
            } else {
                LEAST_STAGED_LONE_DOWNLOAD
            }
        }
        (Side::Destination, _) => LEAST_STAGED_DOWNLOAD,
    };
    match inputs.choice {
        RouteChoice::Driver => Strategy::Queued(Route::Driver),
        RouteChoice::Staged => Strategy::Staged,
        _ if copy.is_flat() && copy.bytes() < least_staged => Strategy::Queued(Route::Driver),
        _ if copy.is_flat() => Strategy::Staged,
        RouteChoice::Repacked => Strategy::StagedAndRepacked,
        RouteChoice::Auto if suits_driver(block, host) => Strategy::Queued(Route::Driver),
        RouteChoice::Auto => by_workers(block, host),
    }
}

#[inline]
fn for_pinned(copy: &RawCopy, inputs: RouteInputs) -> Strategy {
    match inputs.choice {
        _ if copy.is_flat() => Strategy::Queued(Route::Pinned),
        RouteChoice::Driver => Strategy::Queued(Route::Pinned),
        RouteChoice::Staged => Strategy::Staged,
        RouteChoice::Repacked => Strategy::Queued(Route::Repacked),
        RouteChoice::Auto if suits_engine(copy.block(), NARROW) => Strategy::Queued(Route::Pinned),
        RouteChoice::Auto => for_awkward_pinned(copy.block(), copy.host_side(), inputs),
    }
}

/// Only the workers can read a file, so no route is forced here.
#[inline(never)]
fn for_file(copy: &RawCopy) -> Strategy {
    if copy.converts_on_device() || copy.pieces(Side::Destination).is_some() {
        return Strategy::StagedAndRepacked;
    }
    by_workers(copy.block(), Side::Source)
}

/// The driver can't convert, so its route is no choice here.
#[inline(never)]
fn for_conversion(backend: &dyn Backend, copy: &RawCopy, inputs: RouteInputs) -> Strategy {
    if !copy.converts_on_device() {
        return match inputs.choice {
            RouteChoice::Staged => Strategy::Staged,
            RouteChoice::Repacked if !copy.is_flat() => Strategy::StagedAndRepacked,
            _ => by_workers(copy.block(), copy.host_side()),
        };
    }
    let start = copy.in_host_order().flat_host_address();
    if start.is_some_and(|start| backend.host_kind(start, copy.bytes()) == HostKind::Pinned) {
        Strategy::PinnedAndRepacked
    } else {
        Strategy::StagedAndRepacked
    }
}

#[inline(never)]
fn for_pieces(backend: &dyn Backend, copy: &RawCopy, inputs: RouteInputs) -> Strategy {
    let (host, choice) = (copy.host_side(), inputs.choice);
    let pieces = copy.pieces(host).expect("the device's side has pieces only if the host's has");
    let all_are = |kind| {
        let is_of_kind = |run: Range<usize>| backend.host_kind(run.start, run.len()) == kind;
        pieces.iter().all(|piece| piece.run().is_some_and(is_of_kind))
    };
    // Only a queued upload can be taken in stream order, which is worth the calls.
    let count = pieces.iter().len();
    let are_worth_calls = copy.bytes() / count >= LEAST_PER_CALL
        || (inputs.waiting == Waiting::Never
            && host == Side::Source
            && count <= MOST_QUEUED_PIECES);
    let suit_engine =
        choice == RouteChoice::Driver || (are_worth_calls && suits_engine(copy.block(), NARROW));
    match choice {
        RouteChoice::Staged => Strategy::Staged,
        RouteChoice::Repacked => Strategy::StagedAndRepacked,
        _ if pieces.are_rows() => by_workers(copy.block(), host),
        _ if suit_engine && all_are(HostKind::Pinned) => Strategy::Queued(Route::Pinned),
        RouteChoice::Driver if all_are(HostKind::Pageable) => Strategy::Queued(Route::Driver),
        _ if copy.pieces(host.other()).is_some() => Strategy::StagedAndRepacked,
        _ => by_workers(copy.block(), host),
    }
}

#[inline(never)]
fn for_awkward_pinned(block: &Block, host: Side, inputs: RouteInputs) -> Strategy {
    let host_run = block.in_order_of(host).alone(host).run;
    if host == Side::Source || host_run >= NARROW {
        return Strategy::Queued(Route::Repacked);
    }
    let RouteInputs { waiting, workers, .. } = inputs;
    let are_many = block.bytes() / host_run >= LEAST_SCATTERED_ROWS;
    if waiting == Waiting::Always && workers >= FEWEST_TO_SCATTER && are_many {
        return by_workers(block, host);
    }
    Strategy::Queued(if suits_engine(block, 1) { Route::Pinned } else { Route::Repacked })
}

/// Whether the driver moves rows of pageable memory as fast as staging would. It starts sooner, but
/// takes half a microsecond for each row, or much less if the width divides the pitch.
#[inline]
fn suits_driver(block: &Block, host: Side) -> bool {
    let most_rows = match (block.run, block.axes[0].distance(host).is_multiple_of(block.run)) {
        (2048.., _) | (1024.., true) => usize::MAX,
        (16.., true) if host == Side::Source => usize::MAX,
        (..=8, true) => 1024,
        (run, true) => (2048 / run).max(24),
        (_, false) => 24,
    };
    block.bytes() < LEAST_STAGED_ROWS
        && block.bytes() <= most_rows.saturating_mul(block.run)
        && block.is_pitched()
}

/// Workers alone serve if they can go in the host's own order, and an engine can do the rest.
#[inline(never)]
fn by_workers(block: &Block, host: Side) -> Strategy {
    let fights_host_order = block.bytes() >= LEAST_REPACKED
        && block.run < LINE * 2
        && (block.crossing(host).is_some()
            || block.in_order_of(host).alone(host).run > block.alone(host).run);
    let needs_kernel =
        fights_host_order || !suits_engine(&block.alone(host.other()), NARROW_FROM_SLOTS);
    if needs_kernel { Strategy::StagedAndRepacked } else { Strategy::Staged }
}

/// Whether a copy engine takes it in few calls, and in few rows or ones of at least `least_width`.
#[inline]
fn suits_engine(block: &Block, least_width: usize) -> bool {
    let bytes = block.bytes();
    (block.is_pitched() || bytes / block.calls() >= LEAST_PER_CALL)
        && (block.run >= least_width || bytes <= FEW_ROWS * block.run)
}

#[cfg(test)]
mod tests {
    use super::Strategy::{Queued, Staged, StagedAndRepacked};
    use super::*;
    use crate::backend::Direction::{Download, Upload};
    use crate::backend::cpu::Cpu;
    use crate::made_up::{MIB, rows, with_pinned_range};

    const BLOCKING: RouteInputs = RouteInputs {
        choice: RouteChoice::Auto,
        urgency: Urgency::Bulk,
        waiting: Waiting::Always,
        workers: 16,
        cache_is_small: false,
    };
    const FUTURE: RouteInputs = RouteInputs { waiting: Waiting::Never, ..BLOCKING };
    /// Choosing touches no memory, so these are only addresses. The first GiB is pinned.
    const PINNED: usize = 1 << 32;
    const PAGEABLE: usize = 1 << 33;

    fn backend() -> Cpu {
        with_pinned_range(PINNED, 1 << 30)
    }

    fn copy(direction: Direction, address: usize, [width, count, pitch]: [usize; 3]) -> RawCopy {
        RawCopy::of_block(direction, rows(direction, address, width, count, pitch))
    }

    fn flat(direction: Direction, address: usize, bytes: usize, inputs: RouteInputs) -> Strategy {
        choose_strategy(&backend(), &copy(direction, address, [bytes, 1, 0]), inputs)
    }

    #[test]
    fn pageable_memory_is_staged_from_a_size_on() {
        let urgent = RouteInputs { urgency: Urgency::Urgent, ..BLOCKING };
        for (direction, inputs, least) in [
            (Upload, BLOCKING, MIB),
            (Upload, urgent, 256 << 10),
            (Download, BLOCKING, MIB),
            (Download, RouteInputs { cache_is_small: true, ..BLOCKING }, 2 * MIB),
            (Download, urgent, 64 << 10),
            (Download, RouteInputs { waiting: Waiting::OnlyIfNeeded, ..BLOCKING }, 64 << 10),
        ] {
            let strategies =
                [least - 1, least].map(|bytes| flat(direction, PAGEABLE, bytes, inputs));
            assert_eq!(strategies, [Queued(Route::Driver), Staged]);
        }
    }

    #[test]
    fn one_free_core_stages_uploads_and_leaves_downloads_to_the_driver() {
        let inputs = RouteInputs { workers: 1, ..BLOCKING };
        let strategies = [Upload, Download].map(|way| flat(way, PAGEABLE, 256 * MIB, inputs));
        assert_eq!(strategies, [Staged, Queued(Route::Driver)]);
    }

    #[test]
    fn a_future_never_takes_the_drivers_route() {
        for choice in [RouteChoice::Auto, RouteChoice::Driver] {
            for shape in [[1, 1, 0], [4096, 8, 8192], [64 * MIB, 1, 0]] {
                for copy in [Upload, Download].map(|direction| copy(direction, PAGEABLE, shape)) {
                    let inputs = RouteInputs { choice, ..FUTURE };
                    assert_eq!(choose_strategy(&backend(), &copy, inputs), Staged);
                }
            }
        }
    }

    #[test]
    fn only_memory_that_is_pinned_throughout_is_queued_as_such() {
        assert_eq!(flat(Upload, PINNED, 64 * MIB, FUTURE), Queued(Route::Pinned));
        assert_eq!(flat(Upload, PAGEABLE, 0, FUTURE), Queued(Route::Pinned));
        let inputs = RouteInputs { waiting: Waiting::OnlyIfNeeded, ..BLOCKING };
        assert_eq!(flat(Upload, PINNED + (1 << 30) - 8, 16, inputs), Staged);
    }

    #[test]
    fn a_future_queues_no_more_small_pieces_than_the_driver_takes_at_once() {
        let gathered = |count: usize| {
            let mut pieces = crate::layout::Pieces::default();
            (0..count).for_each(|piece| pieces.push(PINNED + 128 * piece, 64));
            let copy = RawCopy::of_pieces(Upload, [Some(pieces), None], [0, 1 << 40], 64 * count);
            choose_strategy(&backend(), &copy, FUTURE)
        };
        assert_eq!([9, 4000].map(gathered), [Queued(Route::Pinned), Staged]);
    }

    #[test]
    fn narrow_rows_go_to_a_kernel_or_to_the_workers() {
        let narrow = |direction, address, inputs| {
            choose_strategy(&backend(), &copy(direction, address, [4, 8 * MIB, 16]), inputs)
        };
        assert_eq!(narrow(Upload, PAGEABLE, BLOCKING), Staged);
        assert_eq!(narrow(Upload, PINNED, BLOCKING), Queued(Route::Repacked));
        assert_eq!(narrow(Download, PINNED, BLOCKING), Staged);
        for inputs in [FUTURE, RouteInputs { workers: 2, ..BLOCKING }] {
            assert_eq!(narrow(Download, PINNED, inputs), Queued(Route::Pinned));
        }
    }

    #[test]
    fn a_large_transposition_is_left_to_the_device() {
        let transposed = |edge: isize| {
            let axis = |strides| crate::layout::Axis { extent: edge as usize, strides };
            let axes = [axis([4 * edge, 4]), axis([4, 4 * edge])].into_iter().collect();
            let block = Block { addresses: [PAGEABLE, 1 << 40], run: 4, axes, conversion: None };
            choose_strategy(&backend(), &RawCopy::of_block(Upload, block), BLOCKING)
        };
        assert_eq!([100, 4096].map(transposed), [Staged, StagedAndRepacked]);
    }

    #[test]
    fn a_pipeline_stages_even_small_chunks_and_never_repacks() {
        let route = |address, shape| {
            choose_pipelined_route(&backend(), &copy(Upload, address, shape), RouteChoice::Auto)
        };
        assert_eq!(
            [PAGEABLE, PINNED].map(|at| route(at, [9, 1, 0])),
            [Route::Staged, Route::Pinned]
        );
        assert_eq!(route(PINNED, [4, 8 * MIB, 16]), Route::Staged);
    }
}
