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
    /// With `pieces`, its host side is packed, and its addresses there are their offsets.
    block: Block,
    pieces: Option<Arc<Pieces>>,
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
            pieces: source.pieces().or(destination.pieces()).cloned(),
            range: 0..0,
        };
        copy.block.join([source.layout(), destination.layout()])?;
        check_lengths(source.len, destination.len)?;
        copy.range.end = copy.block.bytes();
        let device =
            if direction == Direction::Download { Side::Source } else { Side::Destination };
        if !copy.block.is_in_order_of(device) && copy.pieces.is_none() {
            copy.reorder(device);
        }
        Ok(copy)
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

    pub(super) fn pieces(&self) -> Option<&Pieces> {
        self.pieces.as_deref()
    }

    pub(super) fn host_side(&self) -> Side {
        self.direction.host_side().expect("only copies over the link are asked")
    }

    pub(super) fn is_flat(&self) -> bool {
        self.block.axes.is_empty() && self.pieces.is_none()
    }

    /// The address of the first byte on the host, if the others follow it.
    pub(super) fn flat_host_address(&self) -> Option<usize> {
        let host = self.block.alone(self.host_side());
        (host.axes.is_empty() && self.pieces.is_none())
            .then(|| host.address(self.host_side()).wrapping_add(self.range.start))
    }

    /// From the lowest address on the host to the highest, unless it has pieces.
    #[inline]
    pub(super) fn host_span(&self) -> Range<usize> {
        self.block.span(self.host_side())
    }

    /// All of it as one block, if one of the driver's copies takes that.
    #[inline]
    pub(super) fn as_one_call(&self) -> Option<&Block> {
        let is_whole = self.pieces.is_none() && self.bytes() == self.block.bytes();
        (is_whole && self.block.is_pitched()).then_some(&self.block)
    }

    /// The download that undoes an upload.
    pub(crate) fn reversed(&self) -> Self {
        Self { direction: Direction::Download, block: self.block.reversed(), ..self.clone() }
    }

    /// The same whole copy, in the order of the host's side.
    pub(super) fn in_host_order(&self) -> Self {
        let mut copy = self.clone();
        if self.pieces.is_none() {
            copy.reorder(self.host_side());
        }
        copy
    }

    /// A range of the bytes, between the host's side and a packed bounce buffer at `address`.
    pub(crate) fn host_stage(&self, range: Range<usize>, address: usize) -> Self {
        Self { pieces: self.pieces.clone(), ..self.stage(self.host_side().other(), range, address) }
    }

    /// The rest of that way: between the bounce buffer and the device's side.
    pub(super) fn device_stage(&self, range: Range<usize>, address: usize) -> Self {
        self.stage(self.host_side(), range, address)
    }

    fn stage(&self, replaced: Side, range: Range<usize>, address: usize) -> Self {
        let range = self.absolute(range);
        let block = self.block.packed(replaced, address.wrapping_sub(range.start)).merged();
        Self { direction: self.direction, block, pieces: None, range }
    }

    /// Visits the blocks that make up a range of the bytes. None is empty.
    pub(super) fn for_each_block<E>(
        &self,
        range: Range<usize>,
        visit: &mut impl FnMut(&Block) -> Result<(), E>,
    ) -> Result<(), E> {
        let range = self.absolute(range);
        let Some(pieces) = &self.pieces else { return self.block.for_each_part(range, visit) };
        let mut block = self.block;
        pieces.within(range).try_for_each(|(part, address)| {
            block.addresses[self.host_side() as usize] = address.wrapping_sub(part.start);
            block.for_each_part(part, visit)
        })
    }

    /// Like `for_each_block`, for one thread's share of a host copy. Shares that tile the range of
    /// bytes tile the copy, but in a transposition each gets a compact patch rather than its range.
    pub(super) fn for_each_block_of_share<E>(
        &self,
        share: Range<usize>,
        visit: &mut impl FnMut(&Block) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.block.crossing(self.host_side()).is_none() {
            return self.for_each_block(share, visit);
        }
        let mut passed = 0;
        self.for_each_block(0..self.bytes(), &mut |block| {
            let within = |offset: usize| offset.saturating_sub(passed).min(block.bytes());
            let part = within(share.start)..within(share.end);
            passed += block.bytes();
            block.in_tiles(self.host_side()).for_each_part(part, visit)
        })
    }

    fn absolute(&self, range: Range<usize>) -> Range<usize> {
        assert!(range.end <= self.bytes(), "callers cut within the copy");
        self.range.start + range.start..self.range.start + range.end
    }
}
