//! Scattered memory, taken as one array.

use std::ops::Range;
use std::sync::Arc;

use super::block::Block;
use super::row_indices::RowIndices;
use super::side::Side;

/// One thread lists them before any copy can start, so each takes as few bytes as it can.
#[derive(Debug, Default)]
pub(crate) struct Pieces {
    /// Where each ends in the array, and its address.
    runs: Vec<(usize, usize)>,
    /// Of each piece, up to the last that has gaps.
    packings: Vec<Option<Box<Block>>>,
    /// With this, the pieces are rows of a table, and the lists are empty.
    table: Option<Box<Table>>,
}

#[derive(Debug)]
struct Table {
    /// The copy that packs row 0.
    packing: Block,
    row_bytes: usize,
    stride: isize,
    indices: Arc<RowIndices>,
}

/// None is empty.
#[derive(Clone, Debug)]
pub(crate) struct Piece<'a> {
    /// Where it lies in the array.
    pub(crate) offsets: Range<usize>,
    pub(crate) address: usize,
    /// If it has gaps or is converted: the copy that packs it, but for the addresses.
    pub(crate) packing: Option<&'a Block>,
}

impl Pieces {
    pub(crate) fn with_capacity(count: usize) -> Self {
        Self { runs: Vec::with_capacity(count), ..Self::default() }
    }

    /// Rows that lie `stride` bytes apart, of which the source of `first_row` is the first.
    pub(crate) fn of_rows(first_row: &Block, stride: isize, indices: Arc<RowIndices>) -> Self {
        let (packing, row_bytes) = (first_row.alone(Side::Source), first_row.bytes());
        let table = (row_bytes > 0).then(|| Table { packing, row_bytes, stride, indices });
        Self { table: table.map(Box::new), ..Self::default() }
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
        if block.bytes() > 0 && !packing.is_plain() {
            self.packings.resize_with(self.runs.len(), || None);
            self.packings.push(Some(Box::new(packing)));
        }
        self.push(block.addresses[0], block.bytes());
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.len().checked_sub(1).map_or(0, |last| self.piece(last).offsets.end)
    }

    pub(crate) fn are_rows(&self) -> bool {
        self.table.is_some()
    }

    /// Whether none has a packing.
    pub(crate) fn are_runs(&self) -> bool {
        self.packings.is_empty() && self.table.iter().all(|table| table.packing.is_plain())
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = Piece<'_>> {
        (0..self.len()).map(|index| self.piece(index))
    }

    /// The pieces that make up a range of the array, each with its part of that range. Of a
    /// destination's rows that are the same, only the last is among them.
    #[inline]
    pub(crate) fn within(
        &self,
        range: Range<usize>,
        side: Side,
    ) -> impl Iterator<Item = (Range<usize>, Piece<'_>)> + Clone {
        let first = match &self.table {
            Some(table) => range.start / table.row_bytes,
            None => self.runs.partition_point(|&(end, _)| end <= range.start),
        };
        let written = self.table.as_ref().filter(|_| side == Side::Destination);
        let overwritten = written.map_or(&[][..], |table| table.indices.overwritten());
        let parts = (first..self.len()).map_while(move |index| {
            let piece = self.piece(index);
            let part = piece.offsets.start.max(range.start)..piece.offsets.end.min(range.end);
            let is_needed = overwritten.get(index) != Some(&true);
            (!part.is_empty()).then_some(is_needed.then_some((part, piece)))
        });
        parts.flatten()
    }

    #[inline]
    fn len(&self) -> usize {
        self.table.as_ref().map_or(self.runs.len(), |table| table.indices.rows().len())
    }

    #[inline]
    fn piece(&self, index: usize) -> Piece<'_> {
        if let Some(Table { packing, row_bytes, stride, indices }) = self.table.as_deref() {
            let (start, row) = (index * row_bytes, indices.rows()[index] as isize);
            return Piece {
                offsets: start..start + row_bytes,
                address: packing.addresses[0].wrapping_add_signed(row.wrapping_mul(*stride)),
                packing: Some(packing).filter(|packing| !packing.is_plain()),
            };
        }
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
