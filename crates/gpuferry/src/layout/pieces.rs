//! Scattered runs of host memory, taken as one array.

use std::ops::Range;

#[derive(Debug, Default)]
pub(crate) struct Pieces {
    /// Where each ends in the array, and its addresses. None is empty.
    runs: Vec<(usize, Range<usize>)>,
}

impl Pieces {
    /// The total stays below `usize::MAX`, which is longer than anything that it can be copied to.
    pub(crate) fn push(&mut self, address: usize, bytes: usize) {
        if bytes > 0 {
            self.runs.push((self.bytes().saturating_add(bytes), address..address + bytes));
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.runs.last().map_or(0, |&(end, _)| end)
    }

    pub(crate) fn addresses(&self) -> impl ExactSizeIterator<Item = &Range<usize>> {
        self.runs.iter().map(|(_, addresses)| addresses)
    }

    /// The parts of the pieces that make up a range of the array, each with its address.
    pub(crate) fn within(
        &self,
        range: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, usize)> {
        let first = self.runs.partition_point(|&(end, _)| end <= range.start);
        self.runs[first..].iter().map_while(move |(end, addresses)| {
            let part = (end - addresses.len()).max(range.start)..range.end.min(*end);
            (!part.is_empty()).then(|| (part.clone(), addresses.end - (end - part.start)))
        })
    }
}
