//! Scattered memory, taken as one array.

use std::ops::Range;

use super::block::{Block, Side};

#[derive(Debug, Default)]
pub(crate) struct Pieces(Vec<Piece>);

/// None is empty.
#[derive(Debug)]
pub(crate) struct Piece {
    /// Where it lies in the array.
    pub(crate) offsets: Range<usize>,
    pub(crate) address: usize,
    /// If it has gaps: the copy that packs it, to address 0. Only a source has such pieces.
    pub(crate) packing: Option<Box<Block>>,
}

impl Pieces {
    pub(crate) fn with_capacity(count: usize) -> Self {
        Self(Vec::with_capacity(count))
    }

    /// The total stays below `usize::MAX`, which is longer than anything that it can be copied to.
    pub(crate) fn push(&mut self, address: usize, bytes: usize) {
        self.add(address, bytes, None);
    }

    /// Adds the source of a block, in the block's order.
    pub(crate) fn push_source(&mut self, block: &Block) {
        let packing = Some(block.alone(Side::Source));
        let packing = packing.filter(|packing| !packing.axes.is_empty()).map(Box::new);
        self.add(block.addresses[0], block.bytes(), packing);
    }

    fn add(&mut self, address: usize, bytes: usize, packing: Option<Box<Block>>) {
        let start = self.bytes();
        if bytes > 0 {
            self.0.push(Piece { offsets: start..start.saturating_add(bytes), address, packing });
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.last().map_or(0, |piece| piece.offsets.end)
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = &Piece> {
        self.0.iter()
    }

    /// The pieces that make up a range of the array, each with its part of that range.
    pub(crate) fn within(
        &self,
        range: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, &Piece)> {
        let first = self.0.partition_point(|piece| piece.offsets.end <= range.start);
        self.0[first..].iter().map_while(move |piece| {
            let part = piece.offsets.start.max(range.start)..piece.offsets.end.min(range.end);
            (!part.is_empty()).then_some((part, piece))
        })
    }
}

impl Piece {
    /// Its addresses, if it has no gaps.
    pub(crate) fn run(&self) -> Option<Range<usize>> {
        self.packing.is_none().then(|| self.address..self.address + self.offsets.len())
    }
}
