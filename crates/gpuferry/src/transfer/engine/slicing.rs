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
/// The first slices of a lone upload are short, so that the link starts early. Each is at most this
/// share of all before it, whose DMA then covers its filling.
const RAMP_SHARE: usize = 2;
/// Slots that are demoted to a small last-level cache stay in it only up to this much of each.
const LONGEST_SLICE_IN_A_SMALL_CACHE: usize = 2 << 20;
const PORTION: usize = 128 << 10;
/// Each portion of a file takes two system calls.
const FILE_PORTION: usize = 256 << 10;
/// Each portion begins with misses that nothing has prefetched, so a few threads take longer ones.
const LONGEST_PORTION: usize = 512 << 10;
const MOST_EFFORT: usize = 8;
/// About what a thread copies in the time that it takes to wake.
const LEAST_PER_THREAD: usize = 256 << 10;
/// A smaller download fits the cache, where the caller is likely to want it.
const LEAST_NON_TEMPORAL: usize = 4 << 20;
/// The driver reads a smaller upload itself, to send it with its commands.
const LEAST_NON_TEMPORAL_UPLOAD: usize = 32 << 10;
/// A smaller copy is done before a second thread would be up.
const LEAST_SHARED: usize = 1 << 20;
/// Cached stores are slower for a core and faster for the device, so they pay with this many threads.
const FEWEST_FOR_CACHED: usize = 8;
/// Demoting is slower still.
const FEWEST_FOR_DEMOTED: usize = 10;
const NARROWEST_DEMOTED_ROW: usize = 128;
/// Without demotion they also need the workers to be ahead of the link, which takes this long.
const LONGEST_UNTUNED_UPLOAD: usize = 64 << 20;
/// Nothing but demotion pushes an upload's end out of the workers' own caches, where the device
/// reads at a third of its rate. Without that, this much gets non-temporal stores.
const UNTUNED_TAIL: usize = 12 << 20;

/// The slots, and the caches that they are filled through.
#[derive(Clone, Copy)]
pub(super) struct SlotTraits {
    /// A power of two.
    pub(super) bytes: usize,
    /// Whether a core can hand what it has written to the last-level cache.
    pub(super) can_demote: bool,
    pub(super) cache_is_small: bool,
}

/// What else goes on around a staged copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Workload {
    /// Nothing hides its start and its end.
    Single,
    /// A download into pages that fault when touched.
    FreshPages,
    /// One of many that follow each other closely, with so many bytes in them before and after it.
    Pipelined { before: usize, after: usize, traffic: Traffic },
}

/// What a pipeline with staged uploads does in the other direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Traffic {
    /// Nothing, or it has no staged uploads.
    OneWay,
    DirectDownloads,
    StagedBothWays,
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
    /// The same for demoted stores, and no more.
    demoted_slice_bytes: usize,
    /// How much shorter the first slice is.
    phase: usize,
    total: usize,
    pub(super) workload: Workload,
    has_ramp: bool,
    /// Up to here the tuner chooses how the host copies, and from here on it is `stores`.
    tuned_until: usize,
    stores: StorePolicy,
}

impl Slicing {
    pub(super) fn new(
        copy: &RawCopy,
        workload: Workload,
        urgency: Urgency,
        workers: usize,
        slots: SlotTraits,
    ) -> Self {
        let (bytes, effort) = (copy.bytes(), effort(copy));
        // Threads that touch one fresh huge page would each clear it, so each takes whole ones.
        let by_huge_pages = workload == Workload::FreshPages && bytes >= 4 * HUGE_PAGE;
        let counted = |bytes| copy.block().counted_bytes(copy.host_side(), bytes);
        let portion = if copy.file().is_some() { FILE_PORTION } else { PORTION };
        let least_portion = if by_huge_pages { counted(HUGE_PAGE) } else { portion / effort };
        let work = bytes.saturating_mul(effort);
        let threads = match workload {
            Workload::Pipelined { .. } => workers,
            _ if work < LEAST_SHARED => 1,
            _ => (work / least_portion.max(LEAST_PER_THREAD)).min(workers).max(1),
        };
        let (tuned_until, stores) = choose_stores(copy, workload, threads, slots);
        let shortest =
            if urgency == Urgency::Urgent { SHORTEST_URGENT_SLICE } else { SHORTEST_SLICE };
        let slice_bytes = match workload {
            Workload::Pipelined { .. } => slots.bytes,
            _ => (bytes / FEWEST_SLICES)
                .next_power_of_two()
                .max(shortest)
                .max(least_portion)
                .min(slots.bytes),
        };
        let even_portion = (slice_bytes / (2 * threads).next_power_of_two()).min(LONGEST_PORTION);
        // Each part of a row would take a call of its own.
        let on_device = copy.block().alone(copy.host_side().other());
        let granule = if by_huge_pages { 1 } else { on_device.granule(slice_bytes) };
        let slice_bytes = slice_bytes / granule * granule;
        let most = LONGEST_SLICE_IN_A_SMALL_CACHE;
        let demoted_slice_bytes = if slots.cache_is_small && most < slice_bytes {
            most - most % on_device.granule(most)
        } else {
            slice_bytes
        };
        let address = copy.flat_host_address().filter(|_| by_huge_pages);
        Self {
            urgency,
            workload,
            helpers: threads - 1,
            portion_bytes: least_portion.max(even_portion / effort),
            slice_bytes,
            demoted_slice_bytes,
            phase: address.map_or(0, |address| counted(address % HUGE_PAGE) % slice_bytes),
            total: bytes,
            has_ramp: (copy.direction, workload, urgency, granule)
                == (Direction::Upload, Workload::Single, Urgency::Bulk, 1),
            tuned_until,
            stores,
        }
    }

    /// How the host copies the slice that starts at `offset`, or `None` for the tuner's choice.
    pub(super) fn stores(&self, offset: usize) -> Option<StorePolicy> {
        (offset >= self.tuned_until).then_some(self.stores)
    }

    /// The stores that serve for a choice of the tuner's, or for its own.
    pub(super) fn refine(&self, chosen: StorePolicy) -> StorePolicy {
        match chosen {
            StorePolicy::Demoted if self.stores != StorePolicy::Demoted => StorePolicy::Cached,
            _ => chosen,
        }
    }

    /// Where the slice that starts at `offset` ends, if it gets the `chosen` stores.
    pub(super) fn end_of_slice(&self, offset: usize, chosen: StorePolicy) -> usize {
        let is_demoted = self.refine(chosen) == StorePolicy::Demoted;
        let longest = if is_demoted { self.demoted_slice_bytes } else { self.slice_bytes };
        let bytes = if self.has_ramp {
            let steps = (offset / RAMP_SHARE / SHORTEST_SLICE).max(1);
            (steps * SHORTEST_SLICE).min(longest)
        } else {
            longest - (offset + self.phase) % longest
        };
        (offset + bytes).min(self.total)
    }
}

/// How many of its bytes are left to the tuner, and the stores for the rest.
fn choose_stores(
    copy: &RawCopy,
    workload: Workload,
    threads: usize,
    slots: SlotTraits,
) -> (usize, StorePolicy) {
    let bytes = copy.bytes();
    let (before, rest) = match workload {
        Workload::Pipelined { before, after, .. } => (before, after.saturating_add(bytes)),
        _ => (0, bytes),
    };
    match (copy.direction, workload) {
        // Clearing a page has just brought it into the cache.
        (Direction::Download, Workload::FreshPages) => (0, StorePolicy::Plain),
        (Direction::Download, Workload::Single) if bytes < LEAST_NON_TEMPORAL => {
            (0, StorePolicy::Plain)
        }
        (Direction::Upload, _) if bytes < LEAST_NON_TEMPORAL_UPLOAD => (0, StorePolicy::Plain),
        // Demoting what the kernel has read takes a second pass. Full slots leave a core's caches anyway.
        (Direction::Upload, _) if copy.file().is_some() => (0, StorePolicy::NonTemporal),
        // Converting is slower than the link in any case.
        (Direction::Upload, _)
            if threads >= FEWEST_FOR_CACHED && !copy.block().converts_on(copy.host_side()) =>
        {
            let is_long = before.saturating_add(rest) > LONGEST_UNTUNED_UPLOAD;
            // Packing has rates of its own, which would mislead the tuner.
            let is_tuned = is_long && copy.flat_host_address().is_some();
            let tuned = if is_tuned { rest.saturating_sub(UNTUNED_TAIL) } else { 0 };
            // Beside downloads, or for many strided rows, demoting takes longer than it saves.
            let is_long_and_strided = is_long && !is_tuned && !copy.has_pieces();
            let is_two_way = matches!(workload, Workload::Pipelined { traffic, .. } if traffic != Traffic::OneWay);
            let demotes = slots.can_demote
                && threads >= FEWEST_FOR_DEMOTED
                && copy.block().alone(copy.host_side()).run >= NARROWEST_DEMOTED_ROW
                && !is_two_way
                && !is_long_and_strided;
            (tuned, if demotes { StorePolicy::Demoted } else { StorePolicy::NonTemporal })
        }
        _ => (0, StorePolicy::NonTemporal),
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
    use crate::element::ElementType;
    use crate::input_file::InputFile;
    use crate::layout::{Block, Conversion, Side};
    use crate::made_up::{MIB, rows};

    const PIPELINED: Workload =
        Workload::Pipelined { before: 0, after: 0, traffic: Traffic::OneWay };

    const SLOTS: SlotTraits =
        SlotTraits { bytes: 4 * MIB, can_demote: false, cache_is_small: false };

    fn slicing(direction: Direction, bytes: usize, workload: Workload) -> Slicing {
        let copy = RawCopy::of_block(direction, rows(direction, 0, bytes, 1, bytes));
        Slicing::new(&copy, workload, Urgency::Bulk, 16, SLOTS)
    }

    fn ends(slicing: &Slicing) -> Vec<usize> {
        // The tuner may change its choice at any slice.
        let mut rng = fastrand::Rng::with_seed(2);
        let next = |&end: &usize| {
            let tuned = if rng.bool() { StorePolicy::Demoted } else { StorePolicy::Cached };
            let chosen = slicing.stores(end).unwrap_or(tuned);
            (end < slicing.total).then(|| slicing.end_of_slice(end, chosen))
        };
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
            let slots = SlotTraits {
                bytes: slot_bytes,
                can_demote: rng.bool(),
                cache_is_small: rng.bool(),
            };
            let slicing = Slicing::new(&copy, workload, urgency, workers, slots);
            let ends = ends(&slicing);
            assert_eq!(ends.last(), Some(&copy.bytes()), "{slicing:?}");
            let fits = |pair: &[usize]| (1..=slicing.slice_bytes).contains(&(pair[1] - pair[0]));
            assert!(slicing.slice_bytes <= slot_bytes, "{slicing:?}");
            assert!(ends.windows(2).all(fits) && slicing.helpers < workers, "{slicing:?}");
        }
    }

    #[test]
    fn a_single_copy_has_enough_slices_to_overlap_and_a_pipelined_one_full_slots() {
        let count =
            |bytes, workload| ends(&slicing(Direction::Download, bytes, workload)).len() - 1;
        assert_eq!(
            [MIB / 2, 8 * MIB, 256 * MIB].map(|bytes| count(bytes, Workload::Single)),
            [1, 8, 64]
        );
        assert_eq!(count(8 * MIB, PIPELINED), 2);
    }

    #[test]
    fn a_lone_upload_begins_with_short_slices() {
        let ends = ends(&slicing(Direction::Upload, 64 * MIB, Workload::Single));
        let halves = Vec::from_iter(ends.windows(2).map(|pair| (pair[1] - pair[0]) / (MIB / 2)));
        assert_eq!(halves[..10], [1, 1, 1, 1, 2, 3, 4, 6, 8, 8]);
    }

    #[test]
    fn many_threads_that_can_demote_fill_the_slots_through_the_cache() {
        let stores = |workers, width, can_demote| {
            let block = rows(Direction::Upload, 0, width, 16 * MIB / width, 4096);
            let (copy, slots) =
                (RawCopy::of_block(Direction::Upload, block), SlotTraits { can_demote, ..SLOTS });
            Slicing::new(&copy, Workload::Single, Urgency::Bulk, workers, slots).stores(0)
        };
        assert_eq!(stores(14, 4096, true), Some(StorePolicy::Demoted));
        let others = [stores(8, 4096, true), stores(14, 16, true), stores(14, 4096, false)];
        assert_eq!(others, [Some(StorePolicy::NonTemporal); 3]);
    }

    #[test]
    fn a_long_upload_is_demoted_only_where_the_tuner_says_so() {
        use StorePolicy::{Cached, Demoted, NonTemporal};
        let slots = SlotTraits { can_demote: true, cache_is_small: true, ..SLOTS };
        let in_rows = |width| {
            let block = rows(Direction::Upload, 0, width, 256 * MIB / width, 4 * width);
            let copy = RawCopy::of_block(Direction::Upload, block);
            Slicing::new(&copy, Workload::Single, Urgency::Bulk, 14, slots)
        };
        assert_eq!(in_rows(4096).stores(0), Some(NonTemporal));
        let flat = in_rows(256 * MIB);
        let slice = |chosen| (flat.refine(chosen), flat.end_of_slice(32 * MIB, chosen) / MIB);
        assert_eq!(flat.stores(32 * MIB), None);
        assert_eq!(
            [Demoted, Cached, NonTemporal].map(slice),
            [(Demoted, 34), (Cached, 36), (NonTemporal, 36)]
        );
    }

    #[test]
    fn a_pipeline_that_copies_both_ways_demotes_nothing() {
        let up = Direction::Upload;
        let slots = SlotTraits { can_demote: true, cache_is_small: true, ..SLOTS };
        let tuned = |traffic| {
            let workload = Workload::Pipelined { before: 0, after: 1024 * MIB, traffic };
            let copy = RawCopy::of_block(up, rows(up, 0, 8 * MIB, 1, 0));
            let slicing = Slicing::new(&copy, workload, Urgency::Bulk, 14, slots);
            (slicing.refine(StorePolicy::Demoted), slicing.end_of_slice(0, StorePolicy::Demoted))
        };
        assert_eq!(tuned(Traffic::OneWay), (StorePolicy::Demoted, 2 * MIB));
        assert_eq!(
            [Traffic::DirectDownloads, Traffic::StagedBothWays].map(tuned),
            [(StorePolicy::Cached, SLOTS.bytes); 2]
        );
    }

    #[test]
    fn a_file_is_read_into_full_slots_that_are_not_demoted() {
        let file = InputFile::open(&std::env::current_exe().unwrap()).unwrap().into();
        let up = Direction::Upload;
        let copy = RawCopy::of_block(up, rows(up, 0, 256 * MIB, 1, 0)).reading(&file);
        let slots = SlotTraits { can_demote: true, cache_is_small: true, ..SLOTS };
        let slicing = Slicing::new(&copy, PIPELINED, Urgency::Bulk, 14, slots);
        assert_eq!((slicing.slice_bytes, slicing.portion_bytes), (SLOTS.bytes, FILE_PORTION));
        assert_eq!(slicing.stores(0), Some(StorePolicy::NonTemporal));
    }

    #[test]
    fn a_copy_that_the_host_converts_has_a_thread_whatever_its_types() {
        let types = [ElementType::U8, ElementType::I16, ElementType::F32, ElementType::I64];
        for (case, size) in (0..32).flat_map(|case| (0..20).map(move |size| (case, size))) {
            let (types, swapped) = ([types[case % 4], types[case / 4 % 4]], [false; 2]);
            let (direction, side, workload) = match case / 16 {
                0 => (Direction::Upload, Side::Source, Workload::Single),
                _ => (Direction::Download, Side::Destination, Workload::FreshPages),
            };
            let conversion = Some(Conversion { types, swapped, side });
            let block = Block { conversion, ..rows(direction, 0, 192 << size, 1, 0) };
            let copy = RawCopy::of_block(direction, block);
            let slicing = Slicing::new(&copy, workload, Urgency::Bulk, 16, SLOTS);
            assert!(slicing.helpers < 16 && ends(&slicing).last() == Some(&copy.bytes()));
        }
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
        let ends = ends(&Slicing::new(&copy, Workload::FreshPages, Urgency::Bulk, 16, SLOTS));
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
