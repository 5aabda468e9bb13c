//! Scattered memory, taken as one array.

use std::ops::Range;

use super::block::{Block, Side};

/// One thread lists them before any copy can start, so each takes as few bytes as it can.
#[derive(Debug, Default)]
pub(crate) struct Pieces {
    /// Where each ends in the array, and its address.
    runs: Vec<(usize, usize)>,
    /// Of each piece, up to the last that has gaps.
    packings: Vec<Option<Box<Block>>>,
}

/// None is empty.
#[derive(Debug)]
pub(crate) struct Piece<'a> {
    /// Where it lies in the array.
    pub(crate) offsets: Range<usize>,
    pub(crate) address: usize,
    /// If it has gaps: the copy that packs it, to address 0. Only a source has such pieces.
    pub(crate) packing: Option<&'a Block>,
}

impl Pieces {
    pub(crate) fn with_capacity(count: usize) -> Self {
        Self { runs: Vec::with_capacity(count), packings: Vec::new() }
    }

    #[inline]
    pub(crate) fn push(&mut self, address: usize, bytes: usize) {
        if bytes > 0 {
            self.runs.push((self.bytes().saturating_add(bytes), address));
        }
    }

    /// Adds the source of a block, in the block's order.
    pub(crate) fn push_source(&mut self, block: &Block) {
        let packing = block.alone(Side::Source);
        if block.bytes() > 0 && !packing.axes.is_empty() {
            self.packings.resize_with(self.runs.len(), || None);
            self.packings.push(Some(Box::new(packing)));
        }
        self.push(block.addresses[0], block.bytes());
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.runs.last().map_or(0, |&(end, _)| end)
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = Piece<'_>> {
        (0..self.runs.len()).map(|index| self.piece(index))
    }

    /// The pieces that make up a range of the array, each with its part of that range.
    pub(crate) fn within(
        &self,
        range: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, Piece<'_>)> {
        let first = self.runs.partition_point(|&(end, _)| end <= range.start);
        (first..self.runs.len()).map(|index| self.piece(index)).map_while(move |piece| {
            let part = piece.offsets.start.max(range.start)..piece.offsets.end.min(range.end);
            (!part.is_empty()).then_some((part, piece))
        })
    }

    #[inline]
    fn piece(&self, index: usize) -> Piece<'_> {
        let (end, address) = self.runs[index];
        let start = index.checked_sub(1).map_or(0, |before| self.runs[before].0);
        let packing = self.packings.get(index).and_then(Option::as_deref);
        Piece { offsets: start..end, address, packing }
    }
}

impl Piece<'_> {
    /// Its addresses, if it has no gaps.
    pub(crate) fn run(&self) -> Option<Range<usize>> {
        self.packing.is_none().then(|| self.address..self.address + self.offsets.len())
    }
}
