//! Holds items until their fences end, and asks the device as little as it can.

use std::collections::BTreeMap;

use super::fence::Fence;

/// A stream's fences end in order, so only the first of each stream has to be asked about, however
/// many items wait behind it.
pub(crate) struct FenceList<T> {
    /// By the fence's stream, and then its number. No stream's map is empty.
    streams: BTreeMap<usize, BTreeMap<u64, (Fence, Vec<T>)>>,
}

impl<T> Default for FenceList<T> {
    fn default() -> Self {
        Self { streams: BTreeMap::new() }
    }
}

impl<T> FenceList<T> {
    pub(crate) fn insert(&mut self, fence: Fence, item: T) {
        let (stream, number) = fence.position();
        let fences = self.streams.entry(stream).or_default();
        fences.entry(number).or_insert_with(|| (fence, Vec::new())).1.push(item);
    }

    /// How many streams have items, which is how many fences `take_ended` asks about at least.
    pub(crate) fn streams(&self) -> usize {
        self.streams.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&Fence, &T)> {
        let fences = self.streams.values().flat_map(BTreeMap::values);
        fences.flat_map(|(fence, items)| items.iter().map(move |item| (fence, item)))
    }

    /// Removes the items of each fence for which `ask` has an outcome, in each stream's order.
    pub(crate) fn take_ended<R>(&mut self, ask: impl Fn(&Fence) -> Option<R>) -> Vec<(R, Vec<T>)> {
        let mut ended = Vec::new();
        self.streams.retain(|_, fences| {
            while let Some(first) = fences.first_entry()
                && let Some(outcome) = ask(&first.get().0)
            {
                ended.push((outcome, first.remove().1));
            }
            !fences.is_empty()
        });
        ended
    }
}
