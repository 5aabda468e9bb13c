//! The pending reads and writes of one allocation.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;

use parking_lot::Mutex;
use rangemap::RangeMap;

use super::fence::Fence;
use crate::backend::{Access, SharedBackend};

/// Fewer pending ranges aren't worth asking the device about.
const FIRST_SURVEY: usize = 32;
/// A read of more written ranges than this joins them, so that the next one has less to look at.
const MOST_READ_APART: usize = 64;

pub(crate) struct Tracker {
    pub(crate) backend: SharedBackend,
    /// The width and the pitch of its rows, if they are padded. Only traces use it.
    pub(crate) rows: OnceLock<[usize; 2]>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The latest use, while it is the only one pending. Small copies then never touch the maps.
    only: Option<(Range<usize>, Access, Fence)>,
    /// The last write of each byte, which came after all its earlier uses.
    writes: RangeMap<usize, Fence>,
    /// By stream, its last read of each byte since that write.
    reads: BTreeMap<usize, RangeMap<usize, Fence>>,
    /// The uses that may yet be recorded before ended ones are looked for.
    until_survey: usize,
}

impl State {
    fn maps(&self) -> impl Iterator<Item = &RangeMap<usize, Fence>> {
        [&self.writes].into_iter().chain(self.reads.values())
    }

    fn insert(&mut self, range: Range<usize>, access: Access, fence: Fence) {
        self.until_survey = self.until_survey.saturating_sub(1);
        if access == Access::Write {
            self.reads.retain(|_, reads| {
                reads.remove(range.clone());
                !reads.is_empty()
            });
            return self.writes.insert(range, fence);
        }
        self.join_writes(&range);
        let reads = self.reads.entry(fence.position().0).or_default();
        // Another thread may have noted a later read on this stream first.
        let later = reads.overlapping(&range).filter(|(_, other)| !fence.follows(other));
        let later: Vec<_> = later.map(|(part, other)| (part.clone(), other.clone())).collect();
        reads.insert(range, fence);
        reads.extend(later);
    }

    fn has_maps(&self) -> bool {
        !(self.writes.is_empty() && self.reads.is_empty())
    }

    /// Each survey is paid for by as many uses as it leaves pending.
    fn forget_ended(&mut self) {
        let is_crowded = self.maps().map(RangeMap::len).sum::<usize>() >= FIRST_SURVEY;
        let has_ended = if is_crowded { Fence::has_ended } else { Fence::is_known_complete };
        for map in [&mut self.writes].into_iter().chain(self.reads.values_mut()) {
            *map = std::mem::take(map).into_iter().filter(|(_, fence)| !has_ended(fence)).collect();
        }
        self.reads.retain(|_, map| !map.is_empty());
        self.until_survey = self.maps().map(RangeMap::len).sum::<usize>().max(FIRST_SURVEY);
    }

    /// Lets one stream's last write within the range stand for all the others there.
    fn join_writes(&mut self, range: &Range<usize>) {
        if self.writes.overlapping(range).nth(MOST_READ_APART).is_some() {
            let mut fences = Vec::new();
            self.writes.overlapping(range).for_each(|(_, fence)| fence.join(&mut fences));
            if let Ok([last]) = <[Fence; 1]>::try_from(fences) {
                self.writes.insert(range.clone(), last);
            }
        }
    }
}

/// A range of addresses within a tracked allocation.
#[derive(Clone, Copy)]
pub(crate) struct Region<'a> {
    pub(crate) tracker: &'a Tracker,
    pub(crate) address: usize,
    pub(crate) bytes: usize,
}

/// What an operation does to a region.
#[derive(Clone, Copy)]
pub(crate) struct Use<'a> {
    pub(crate) region: Region<'a>,
    pub(crate) access: Access,
}

impl Tracker {
    pub(crate) fn new(backend: SharedBackend) -> Self {
        Self { backend, rows: OnceLock::new(), state: Mutex::default() }
    }

    /// Everything that must end before the allocation may be released.
    pub(crate) fn take_fences(&mut self) -> Vec<Fence> {
        let (mut fences, state) = (Vec::new(), std::mem::take(self.state.get_mut()));
        let in_maps = state.maps().flat_map(RangeMap::iter).map(|(_, fence)| fence);
        for fence in state.only.iter().map(|(.., fence)| fence).chain(in_maps) {
            if !fence.is_known_complete() {
                fence.join(&mut fences);
            }
        }
        fences
    }
}

impl<'a> Region<'a> {
    pub(crate) fn part(self, offset: usize, bytes: usize) -> Self {
        assert!(offset + bytes <= self.bytes, "callers check their ranges");
        Self { address: self.address + offset, bytes, ..self }
    }

    pub(crate) fn used(self, access: Access) -> Use<'a> {
        Use { region: self, access }
    }

    fn range(&self) -> Range<usize> {
        self.address..self.address + self.bytes
    }
}

impl Use<'_> {
    /// Adds the fences that this use must come after.
    pub(super) fn dependencies(&self, fences: &mut Vec<Fence>) {
        let (range, state) = (self.region.range(), self.region.tracker.state.lock());
        if let Some((other, access, fence)) = &state.only {
            let overlaps = other.start.max(range.start) < other.end.min(range.end);
            let conflicts = *access == Access::Write || self.access == Access::Write;
            if overlaps && conflicts && !fence.is_known_complete() {
                fence.join(fences);
            }
        }
        let conflicting = match self.access {
            _ if range.is_empty() || !state.has_maps() => return,
            Access::Read => 1,
            Access::Write => usize::MAX,
        };
        for (_, fence) in state.maps().take(conflicting).flat_map(|map| map.overlapping(&range)) {
            if !fence.is_known_complete() {
                fence.join(fences);
            }
        }
    }

    /// Notes that this use, queued after its dependencies, ends with `fence`.
    pub(super) fn record(&self, fence: &Fence) {
        let (range, state) = (self.region.range(), &mut *self.region.tracker.state.lock());
        if range.is_empty() {
            return;
        }
        if let Some((range, access, fence)) = state.only.take()
            && !fence.is_known_complete()
        {
            state.insert(range, access, fence);
        }
        if state.until_survey == 0 && state.has_maps() {
            state.forget_ended();
        }
        if state.has_maps() {
            state.insert(range, self.access, fence.clone());
        } else {
            state.only = Some((range, self.access, fence.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::backend::cpu;
    use crate::order::Queue;

    /// Its callback holds up a stream, so that none of its fences ends, until the sender is dropped.
    fn stalled(backend: &SharedBackend) -> (std::sync::mpsc::Sender<()>, Queue) {
        let (queue, (gate, opened)) =
            (Queue::internal(backend, "").unwrap(), std::sync::mpsc::channel());
        backend.add_callback(queue.handle(), Box::new(move || _ = opened.recv())).unwrap();
        (gate, queue)
    }

    #[test]
    fn many_pending_parts_are_joined_once_they_are_read_together() {
        let backend = cpu::open(Default::default());
        let ((_gate, queue), tracker) = (stalled(&backend), Tracker::new(backend));
        let whole = Region { tracker: &tracker, address: 0, bytes: 1000 };
        let write = |byte| queue.track(&[whole.part(byte, 1).used(Access::Write)]).unwrap();
        let last = (0..1000).map(write).max_by_key(Fence::position).unwrap();
        queue.track(&[whole.used(Access::Read)]).unwrap();
        assert_eq!(tracker.state.lock().writes.len(), 1);
        let mut fences = Vec::new();
        whole.part(5, 1).used(Access::Read).dependencies(&mut fences);
        assert!(fences == [last]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn a_use_follows_all_that_it_conflicts_with_and_nothing_else(
            uses in prop::collection::vec((0..3usize, 0..40usize, 0..9usize, any::<bool>()), 0..99)
        ) {
            let backend = cpu::open(Default::default());
            let (streams, tracker) = ([(); 3].map(|()| stalled(&backend)), Tracker::new(backend));
            // Each with the earlier ones that it is ordered after, a bit for each.
            let mut earlier: Vec<(Range<usize>, bool, Fence, u128)> = Vec::new();
            for (stream, address, bytes, writes) in uses {
                let access = if writes { Access::Write } else { Access::Read };
                let (used, mut fences) = (Region { tracker: &tracker, address, bytes }.used(access), Vec::new());
                used.dependencies(&mut fences);
                let fence = streams[stream].1.track(&[used]).unwrap();
                let (mut ordered, mut conflicts) = (0, 0);
                for (index, (range, wrote, other, before)) in earlier.iter().enumerate() {
                    let overlaps = range.start.max(address) < range.end.min(address + bytes);
                    let is_conflict = overlaps && (writes || *wrote);
                    conflicts |= u128::from(is_conflict) << index;
                    prop_assert!(is_conflict || !fences.contains(other));
                    if fences.iter().chain([&fence]).any(|each| each.follows(other)) {
                        ordered |= before | 1 << index;
                    }
                }
                prop_assert_eq!(conflicts & !ordered, 0);
                earlier.push((address..address + bytes, writes, fence, ordered));
            }
        }
    }
}
