//! A checked copy as the routes see it: blocks of bytes, in one order.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::endpoint::Endpoint;
use crate::backend::Direction;
use crate::error::{Result, check_lengths};
use crate::layout::{Block, Pieces, Side};

#[derive(Clone, Debug)]
pub(crate) struct RawCopy {
    pub(crate) direction: Direction,
    /// A side that has pieces is packed, and its addresses are their offsets.
    block: Block,
    /// By [`Side`].
    pieces: [Option<Arc<Pieces>>; 2],
    /// The block's bytes that this copy moves. Offsets in the methods count from its start.
    range: Range<usize>,
}

impl RawCopy {
    /// It goes in the order of the device's side, unless pieces dictate theirs.
    #[inline]
    pub(crate) fn between(
        direction: Direction,
        source: &Endpoint<'_>,
        destination: &Endpoint<'_>,
    ) -> Result<Self> {
        let mut copy = Self {
            direction,
            block: Block::flat(source.address, destination.address, source.span.len()),
            pieces: [source.pieces().cloned(), destination.pieces().cloned()],
            range: 0..0,
        };
        copy.block.join([source.layout(), destination.layout()])?;
        check_lengths(source.len, destination.len)?;
        copy.range.end = copy.block.bytes();
        copy.follow_device_order();
        Ok(copy)
    }

    /// The same from a block that is valid.
    pub(crate) fn of_block(direction: Direction, block: Block) -> Self {
        let mut copy = Self { direction, block, pieces: [None, None], range: 0..block.bytes() };
        copy.follow_device_order();
        copy
    }

    /// Each side is its pieces, or else flat memory at its address. Both have `bytes`.
    pub(super) fn of_pieces(
        direction: Direction,
        pieces: [Option<Pieces>; 2],
        [source, destination]: [usize; 2],
        bytes: usize,
    ) -> Self {
        let (block, pieces) =
            (Block::flat(source, destination, bytes), pieces.map(|p| p.map(Arc::new)));
        Self { direction, block, pieces, range: 0..bytes }
    }

    #[inline]
    fn follow_device_order(&mut self) {
        let device =
            if self.direction == Direction::Download { Side::Source } else { Side::Destination };
        if !self.block.is_in_order_of(device) && !self.has_pieces() {
            self.reorder(device);
        }
    }

    #[cold]
    fn reorder(&mut self, side: Side) {
        self.block = self.block.in_order_of(side);
    }

    pub(crate) fn bytes(&self) -> usize {
        self.range.len()
    }

    /// The whole of which this may be a part.
    pub(super) fn block(&self) -> &Block {
        &self.block
    }

    pub(super) fn pieces(&self, side: Side) -> Option<&Pieces> {
        self.pieces[side as usize].as_deref()
    }

    #[inline]
    pub(super) fn has_pieces(&self) -> bool {
        self.pieces.iter().any(Option::is_some)
    }

    pub(super) fn host_side(&self) -> Side {
        self.direction.host_side().expect("only copies over the link are asked")
    }

    pub(crate) fn is_flat(&self) -> bool {
        self.block.axes.is_empty() && !self.has_pieces()
    }

    /// The address of the first byte on the host, if the others follow it.
    pub(super) fn flat_host_address(&self) -> Option<usize> {
        let host = self.block.alone(self.host_side());
        (host.axes.is_empty() && self.pieces(self.host_side()).is_none())
            .then(|| host.address(self.host_side()).wrapping_add(self.range.start))
    }

    /// From the lowest address on the host to the highest, unless it has pieces.
    #[inline]
    pub(crate) fn host_span(&self) -> Range<usize> {
        self.block.span(self.host_side())
    }

    /// All of it as one block, if one of the driver's copies takes that.
    #[inline]
    pub(super) fn as_one_call(&self) -> Option<&Block> {
        let is_whole = !self.has_pieces() && self.bytes() == self.block.bytes();
        (is_whole && self.block.is_pitched()).then_some(&self.block)
    }

    /// The download that undoes an upload.
    pub(crate) fn reversed(&self) -> Self {
        let mut copy = self.clone();
        (copy.direction, copy.block) = (Direction::Download, self.block.reversed());
        copy.pieces.reverse();
        copy
    }

    /// The same whole copy, in the order of the host's side.
    pub(super) fn in_host_order(&self) -> Self {
        let mut copy = self.clone();
        if !self.has_pieces() {
            copy.reorder(self.host_side());
        }
        copy
    }

    /// A range of the bytes, between the host's side and a packed bounce buffer at `address`.
    pub(crate) fn host_stage(&self, range: Range<usize>, address: usize) -> Self {
        self.stage(self.host_side().other(), range, address)
    }

    /// The rest of that way: between the bounce buffer and the device's side.
    pub(super) fn device_stage(&self, range: Range<usize>, address: usize) -> Self {
        self.stage(self.host_side(), range, address)
    }

    fn stage(&self, replaced: Side, range: Range<usize>, address: usize) -> Self {
        let range = self.absolute(range);
        let block = self.block.packed(replaced, address.wrapping_sub(range.start)).merged();
        let (mut pieces, kept) = ([None, None], replaced.other() as usize);
        pieces[kept] = self.pieces[kept].clone();
        Self { direction: self.direction, block, pieces, range }
    }

    /// Visits the blocks that make up a range of the bytes. None is empty.
    pub(crate) fn for_each_block<E>(
        &self,
        range: Range<usize>,
        visit: &mut impl FnMut(&Block) -> Result<(), E>,
    ) -> Result<(), E> {
        let range = self.absolute(range);
        let mut block = self.block;
        let Some(sources) = self.pieces(Side::Source) else {
            return self.for_each_destination(block, range, visit);
        };
        sources.within(range).try_for_each(|(part, piece)| {
            let start = piece.offsets.start;
            let Some(packing) = &piece.packing else {
                block.addresses[0] = piece.address.wrapping_sub(start);
                return self.for_each_destination(block, part, visit);
            };
            assert!(block.axes.is_empty() && self.pieces[1].is_none(), "it goes to flat memory");
            let packing = packing.packed(Side::Destination, block.addresses[1].wrapping_add(start));
            packing.for_each_part(part.start - start..part.end - start, visit)
        })
    }

    /// The same for a range whose source `block` has right.
    fn for_each_destination<E>(
        &self,
        mut block: Block,
        range: Range<usize>,
        visit: &mut impl FnMut(&Block) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some(pieces) = self.pieces(Side::Destination) else {
            return block.for_each_part(range, visit);
        };
        pieces.within(range).try_for_each(|(part, piece)| {
            block.addresses[1] = piece.address.wrapping_sub(piece.offsets.start);
            block.for_each_part(part, visit)
        })
    }

    /// Like `for_each_block`, for one thread's portion of a host copy. Portions that tile the range of
    /// bytes tile the copy, but in a transposition each gets a compact patch rather than its range.
    pub(super) fn for_each_block_of_portion<E>(
        &self,
        portion: Range<usize>,
        visit: &mut impl FnMut(&Block) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.block.crossing(self.host_side()).is_none() {
            return self.for_each_block(portion, visit);
        }
        let mut passed = 0;
        self.for_each_block(0..self.bytes(), &mut |block| {
            let within = |offset: usize| offset.saturating_sub(passed).min(block.bytes());
            let part = within(portion.start)..within(portion.end);
            passed += block.bytes();
            block.in_tiles(self.host_side()).for_each_part(part, visit)
        })
    }

    fn absolute(&self, range: Range<usize>) -> Range<usize> {
        assert!(range.end <= self.bytes(), "callers cut within the copy");
        self.range.start + range.start..self.range.start + range.end
    }
}
