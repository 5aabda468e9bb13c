//! How a staged copy is cut up, how many threads it deserves, and how they store.
#![forbid(unsafe_code)]

use crate::backend::Direction;
use crate::host::copy::{LINE, StorePolicy};
use crate::host::pages::HUGE_PAGE;
use crate::order::Urgency;
use crate::transfer::raw_copy::RawCopy;

/// Nothing overlaps a lone copy's first and last slice, so it wants at least this many.
const FEWEST_SLICES: usize = 8;
const SHORTEST_SLICE: usize = 512 << 10;
/// Each slice of an urgent copy may have to wait for a preemption point of the bulk.
const SHORTEST_URGENT_SLICE: usize = 2 << 20;
const PORTION: usize = 128 << 10;
const MOST_EFFORT: usize = 8;
/// About what a thread copies in the time that it takes to wake.
const LEAST_PER_THREAD: usize = 256 << 10;
/// A smaller download fits the cache, where the caller is likely to want it.
const LEAST_NON_TEMPORAL: usize = 4 << 20;
/// The driver reads a smaller upload itself, to send it with its commands.
const LEAST_NON_TEMPORAL_UPLOAD: usize = 32 << 10;
/// A smaller copy is done before a second thread would be up.
const LEAST_SHARED: usize = 1 << 20;
/// Cached stores can pay only once the workers are ahead of the link, which takes this many of them
/// and this long.
const FEWEST_FOR_CACHED: usize = 8;
const LONGEST_NON_TEMPORAL_UPLOAD: usize = 64 << 20;
/// Nothing pushes an upload's end out of the workers' own caches, where the device reads at a third
/// of its rate. So this much gets non-temporal stores in any case.
const NON_TEMPORAL_TAIL: usize = 12 << 20;

/// What else goes on around a staged copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Workload {
    /// Nothing hides its start and its end.
    Single,
    /// A download into pages that fault when touched.
    FreshPages,
    /// One of many that follow each other closely, with so many bytes in them before and after it.
    Pipelined { before: usize, after: usize, both_ways: bool },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Slicing {
    pub(super) urgency: Urgency,
    /// How many workers join the waiting thread.
    pub(super) helpers: usize,
    /// What one thread copies at a time.
    pub(super) portion_bytes: usize,
    /// What the device copies at a time.
    pub(super) slice_bytes: usize,
    /// How much shorter the first slice is.
    phase: usize,
    total: usize,
    pub(super) workload: Workload,
    /// How the host copies up to `non_temporal_from`. `None` leaves it to the tuner.
    stores: Option<StorePolicy>,
    non_temporal_from: usize,
}

impl Slicing {
    /// `slot_bytes` is a power of two.
    pub(super) fn new(
        copy: &RawCopy,
        workload: Workload,
        urgency: Urgency,
        workers: usize,
        slot_bytes: usize,
    ) -> Self {
        let (bytes, effort, host_address) = (copy.bytes(), effort(copy), copy.flat_host_address());
        // Threads that touch one fresh huge page would each clear it, so each takes whole ones.
        let by_huge_pages = workload == Workload::FreshPages && bytes >= 4 * HUGE_PAGE;
        let counted = |bytes| copy.block().counted_bytes(copy.host_side(), bytes);
        let huge_page = counted(HUGE_PAGE);
        let portion_bytes = if by_huge_pages { huge_page } else { PORTION / effort };
        let slice_bytes = match workload {
            Workload::Pipelined { .. } => slot_bytes,
            _ => (bytes / FEWEST_SLICES)
                .next_power_of_two()
                .max(if urgency == Urgency::Urgent {
                    SHORTEST_URGENT_SLICE
                } else {
                    SHORTEST_SLICE
                })
                .max(portion_bytes)
                .min(slot_bytes),
        };
        // Each part of a row would take a call of its own.
        let on_device = copy.block().alone(copy.host_side().other());
        let granule = if by_huge_pages { 1 } else { on_device.granule(slice_bytes) };
        let slice_bytes = slice_bytes / granule * granule;
        let work = bytes.saturating_mul(effort);
        let threads = match workload {
            Workload::Pipelined { .. } => workers,
            _ if work < LEAST_SHARED => 1,
            _ => (work / portion_bytes.max(LEAST_PER_THREAD)).min(workers),
        };
        let (before, rest) = match workload {
            Workload::Pipelined { before, after, .. } => (before, after.saturating_add(bytes)),
            _ => (0, bytes),
        };
        let (stores, non_temporal_from) = match (copy.direction, workload) {
            // Clearing a page has just brought it into the cache.
            (Direction::Download, Workload::FreshPages) => (Some(StorePolicy::Plain), bytes),
            (Direction::Download, Workload::Single) if bytes < LEAST_NON_TEMPORAL => {
                (Some(StorePolicy::Plain), bytes)
            }
            (Direction::Upload, _) if bytes < LEAST_NON_TEMPORAL_UPLOAD => {
                (Some(StorePolicy::Plain), bytes)
            }
            // Packing has rates of its own, which would mislead the tuner.
            (Direction::Upload, _) if host_address.is_none() => (None, 0),
            (Direction::Upload, _)
                if threads >= FEWEST_FOR_CACHED
                    && before.saturating_add(rest) > LONGEST_NON_TEMPORAL_UPLOAD =>
            {
                (None, rest.saturating_sub(NON_TEMPORAL_TAIL))
            }
            _ => (None, 0),
        };
        let phase = host_address
            .filter(|_| by_huge_pages)
            .map_or(0, |address| counted(address % HUGE_PAGE) % slice_bytes);
        Self {
            urgency,
            workload,
            helpers: threads - 1,
            portion_bytes,
            slice_bytes,
            phase,
            total: bytes,
            stores,
            non_temporal_from,
        }
    }

    /// How the host copies the slice that starts at `offset`, or `None` for the tuner's choice.
    pub(super) fn stores(&self, offset: usize) -> Option<StorePolicy> {
        if offset < self.non_temporal_from { self.stores } else { Some(StorePolicy::NonTemporal) }
    }

    /// Where the slice that starts at `offset` ends.
    pub(super) fn end_of_slice(&self, offset: usize) -> usize {
        (offset + self.slice_bytes - (offset + self.phase) % self.slice_bytes).min(self.total)
    }
}

/// How many times longer than a flat one a host copy takes for each byte: it pays for whole cache
/// lines, and for the wider type. A power of two.
fn effort(copy: &RawCopy) -> usize {
    let (block, host) = (copy.block(), copy.host_side());
    let run = block.run_on(host);
    let touched = block.axes.first().map_or(run, |rows| rows.distance(host).min(run + LINE));
    touched.div_ceil(block.run).next_power_of_two().min(MOST_EFFORT)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::made_up::{MIB, rows};

    const PIPELINED: Workload = Workload::Pipelined { before: 0, after: 0, both_ways: false };

    fn slicing(direction: Direction, bytes: usize, workload: Workload) -> Slicing {
        let copy = RawCopy::of_block(direction, rows(direction, 0, bytes, 1, bytes));
        Slicing::new(&copy, workload, Urgency::Bulk, 16, 4 * MIB)
    }

    fn ends(slicing: &Slicing) -> Vec<usize> {
        let next = |&end: &usize| (end < slicing.total).then(|| slicing.end_of_slice(end));
        std::iter::successors(Some(0), next).take(100_000).collect()
    }

    #[test]
    fn slices_tile_any_copy_and_fit_their_slots() {
        let mut rng = fastrand::Rng::with_seed(1);
        for case in 0..3000 {
            let direction = [Direction::Upload, Direction::Download][case % 2];
            let workload = [Workload::Single, Workload::FreshPages, PIPELINED][case % 3];
            let urgency = if rng.bool() { Urgency::Bulk } else { Urgency::Urgent };
            let (width, slot_bytes) = (rng.usize(1..2 << (case % 26)), 1 << rng.u32(16..=22));
            let (count, workers) = (rng.usize(1..=(128 * MIB / width).max(1)), rng.usize(1..20));
            let block = rows(direction, rng.usize(..1 << 30), width, count, width + case % 5);
            let copy = RawCopy::of_block(direction, block);
            let slicing = Slicing::new(&copy, workload, urgency, workers, slot_bytes);
            let ends = ends(&slicing);
            assert_eq!(ends.last(), Some(&copy.bytes()), "{slicing:?}");
            let fits = |pair: &[usize]| (1..=slot_bytes).contains(&(pair[1] - pair[0]));
            assert!(ends.windows(2).all(fits) && slicing.helpers < workers, "{slicing:?}");
        }
    }

    #[test]
    fn a_single_copy_has_enough_slices_to_overlap_and_a_pipelined_one_full_slots() {
        let count = |bytes, workload| ends(&slicing(Direction::Upload, bytes, workload)).len() - 1;
        assert_eq!(
            [MIB / 2, 8 * MIB, 256 * MIB].map(|bytes| count(bytes, Workload::Single)),
            [1, 8, 64]
        );
        assert_eq!(count(8 * MIB, PIPELINED), 2);
    }

    #[test]
    fn a_small_copy_wakes_no_worker() {
        let helpers = |bytes| slicing(Direction::Upload, bytes, Workload::Single).helpers;
        assert_eq!([MIB - 1, MIB, 256 * MIB].map(helpers), [0, 3, 15]);
    }

    #[test]
    fn no_two_slices_share_a_fresh_huge_page() {
        let (down, address) = (Direction::Download, 5 * HUGE_PAGE + 4112);
        let copy = RawCopy::of_block(down, rows(down, address, 64 * MIB, 1, 0));
        let ends = ends(&Slicing::new(&copy, Workload::FreshPages, Urgency::Bulk, 16, 4 * MIB));
        let inner = &ends[1..ends.len() - 1];
        assert!(
            inner.len() > 9 && inner.iter().all(|end| (address + end).is_multiple_of(HUGE_PAGE))
        );
    }

    #[test]
    fn only_the_body_of_a_long_upload_is_tuned() {
        let stores = |direction, bytes, at| slicing(direction, bytes, Workload::Single).stores(at);
        let (up, non_temporal) = (Direction::Upload, Some(StorePolicy::NonTemporal));
        assert_eq!([0, 250 * MIB].map(|at| stores(up, 256 * MIB, at)), [None, non_temporal]);
        assert_eq!(
            [up, Direction::Download].map(|way| stores(way, 16 * MIB, 0)),
            [non_temporal; 2]
        );
        assert_eq!(stores(Direction::Download, MIB, 0), Some(StorePolicy::Plain));
    }
}
