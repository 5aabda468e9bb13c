//! Chooses a copy's route. The thresholds are where the routes' times cross on an H100.
#![forbid(unsafe_code)]

use super::{RawCopy, Route, RouteChoice};
use crate::backend::{Backend, Direction, HostKind};
use crate::layout::{Block, Side};
use crate::order::Urgency;

/// Below these sizes the driver's own route is as fast. It takes small uploads in with its commands,
/// and its buffer stays in the caller's cache.
const LEAST_STAGED_UPLOAD: usize = 2 << 20;
const LEAST_STAGED_DOWNLOAD: usize = 64 << 10;
/// The driver would send more in several copies, each of which waits for a gap in the bulk.
const LEAST_STAGED_URGENT_UPLOAD: usize = 256 << 10;

/// A copy engine takes a nanosecond or so for any row, which limits it below this width.
const NARROW: usize = 32;
/// Between a slot and the device, the rows' cost shows below this width.
const NARROW_FROM_SLOTS: usize = 512;
/// An engine gets through this many rows in the time that it takes to set a kernel to work.
const FEW_ROWS: usize = 16 << 10;
/// What the link moves in the time of a few calls.
const LEAST_PER_CALL: usize = 256 << 10;
/// Workers transpose less than this before a scratch buffer and a launch would have paid.
const LEAST_REPACKED: usize = 1 << 20;
/// Neither an engine nor a kernel writes narrow rows to the host as fast as this many workers do,
/// if there are this many.
const FEWEST_TO_SCATTER: usize = 8;
const LEAST_SCATTERED_ROWS: usize = 512 << 10;

#[derive(Clone, Copy)]
pub(super) struct Circumstances {
    pub(super) choice: RouteChoice,
    pub(super) urgency: Urgency,
    pub(super) waiting: Waiting,
    pub(super) workers: usize,
}

/// Whether the caller waits for the copy in any case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Waiting {
    Always,
    OnlyIfNeeded,
}

/// How a route is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    /// It is all handed to the device at once.
    Queued(Route),
    Staged,
    /// Staged and repacked.
    InBands,
}

pub(super) fn choose_way(
    backend: &dyn Backend,
    copy: &RawCopy,
    circumstances: Circumstances,
) -> Way {
    let Circumstances { choice, urgency, waiting, .. } = circumstances;
    if copy.direction == Direction::OnDevice {
        return Way::Queued(on_device(copy.block(), choice, backend.info().pitch_alignment));
    }
    if copy.bytes() == 0 {
        // There is nothing to wait for, as with pinned memory.
        return Way::Queued(Route::Pinned);
    }
    let [for_pinned, for_ordinary] = if copy.is_flat() {
        for_flat(copy, choice, urgency)
    } else {
        for_shaped(copy, circumstances)
    };
    if for_pinned == for_ordinary {
        return for_ordinary;
    }
    // Asking the driver adds a sixth to a small copy, and here its answer would change no call.
    let same_calls = [for_pinned, for_ordinary] == [Route::Pinned, Route::Driver].map(Way::Queued);
    let kind = match waiting {
        Waiting::Always if same_calls => {
            copy.host_kind(|at, bytes| backend.own_host_kind(at, bytes))
        }
        _ => copy.host_kind(|at, bytes| backend.host_kind(at, bytes)),
    };
    match (kind, for_ordinary) {
        (HostKind::Pinned, _) => for_pinned,
        (HostKind::Mixed, Way::Queued(_)) => Way::Staged,
        _ => for_ordinary,
    }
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
    match choose_way(backend, copy, Circumstances { choice, urgency, waiting, workers: 1 }) {
        Way::Queued(Route::Pinned)
            if choice == RouteChoice::Auto && !suits_engine(copy.block(), NARROW) =>
        {
            Route::Staged
        }
        Way::Queued(route) if route == Route::Pinned || choice == RouteChoice::Driver => route,
        _ => Route::Staged,
    }
}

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

/// The ways for pinned and for ordinary memory.
fn for_flat(copy: &RawCopy, choice: RouteChoice, urgency: Urgency) -> [Way; 2] {
    let least_staged = match (copy.direction, urgency) {
        (Direction::Upload, Urgency::Urgent) => LEAST_STAGED_URGENT_UPLOAD,
        (Direction::Upload, Urgency::Bulk) => LEAST_STAGED_UPLOAD,
        _ => LEAST_STAGED_DOWNLOAD,
    };
    let staged = match choice {
        RouteChoice::Auto | RouteChoice::Repacked => copy.bytes() >= least_staged,
        forced => forced == RouteChoice::Staged,
    };
    [Way::Queued(Route::Pinned), if staged { Way::Staged } else { Way::Queued(Route::Driver) }]
}

/// As `for_flat`.
fn for_shaped(copy: &RawCopy, circumstances: Circumstances) -> [Way; 2] {
    let (block, host) = (copy.block(), copy.host_side());
    match (circumstances.choice, copy.pieces()) {
        (RouteChoice::Driver, _) => [Route::Pinned, Route::Driver].map(Way::Queued),
        (RouteChoice::Staged, _) => [Way::Staged; 2],
        (RouteChoice::Repacked, None) => [Way::Queued(Route::Repacked), Way::InBands],
        (RouteChoice::Repacked, Some(_)) => [Way::InBands; 2],
        (RouteChoice::Auto, None) => [
            for_pinned_rows(block, host, circumstances),
            if suits_driver(block, host) {
                Way::Queued(Route::Driver)
            } else {
                by_workers(block, host)
            },
        ],
        (RouteChoice::Auto, Some(pieces)) => {
            let are_long = copy.bytes() / pieces.addresses().len() >= LEAST_PER_CALL;
            let (staged, direct) =
                (by_workers(block, host), are_long && suits_engine(block, NARROW));
            [if direct { Way::Queued(Route::Pinned) } else { staged }, staged]
        }
    }
}

fn for_pinned_rows(block: &Block, host: Side, circumstances: Circumstances) -> Way {
    if suits_engine(block, NARROW) {
        return Way::Queued(Route::Pinned);
    }
    let host_run = block.in_order_of(host).alone(host).run;
    if host == Side::Source || host_run >= NARROW {
        return Way::Queued(Route::Repacked);
    }
    let Circumstances { waiting, workers, .. } = circumstances;
    let are_many = block.bytes() / host_run >= LEAST_SCATTERED_ROWS;
    if waiting == Waiting::Always && workers >= FEWEST_TO_SCATTER && are_many {
        return by_workers(block, host);
    }
    Way::Queued(if suits_engine(block, 1) { Route::Pinned } else { Route::Repacked })
}

/// Whether the driver moves ordinary memory as fast as staging would. It starts sooner, but takes up
/// to a microsecond for each row, unless those are short and go up.
fn suits_driver(block: &Block, host: Side) -> bool {
    let most_rows = match block.run {
        4096.. => ((1 << 20) - 1) / block.run,
        ..=128 if host == Side::Source => 2048,
        run => (1024 / run).max(8),
    };
    block.calls() == 1 && block.bytes() / block.run <= most_rows
}

/// Workers alone serve if they can go in the host's own order, and an engine can do the rest.
fn by_workers(block: &Block, host: Side) -> Way {
    let fights_host_order = block.bytes() >= LEAST_REPACKED
        && block.run < 4 * NARROW
        && (block.crossing(host).is_some()
            || block.in_order_of(host).alone(host).run > block.alone(host).run);
    let needs_kernel =
        fights_host_order || !suits_engine(&block.alone(host.other()), NARROW_FROM_SLOTS);
    if needs_kernel { Way::InBands } else { Way::Staged }
}

/// Whether a copy engine takes it in few calls, and in few rows or ones of at least `least_width`.
fn suits_engine(block: &Block, least_width: usize) -> bool {
    let (bytes, calls) = (block.bytes(), block.calls());
    (calls == 1 || bytes / calls >= LEAST_PER_CALL)
        && (block.run >= least_width || bytes <= FEW_ROWS * block.run)
}
