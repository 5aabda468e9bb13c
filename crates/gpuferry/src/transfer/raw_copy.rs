//! A checked copy as the routes see it: blocks of bytes, in one order.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::endpoint::{Endpoint, Form};
use crate::backend::{Direction, HostKind};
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
    pub(crate) fn new(direction: Direction, block: Block) -> Self {
        Self { direction, block, pieces: None, range: 0..block.bytes() }
    }

    /// It goes in the order of the device's side, unless pieces dictate theirs.
    pub(crate) fn between(
        direction: Direction,
        source: &Endpoint<'_>,
        destination: &Endpoint<'_>,
    ) -> Result<Self> {
        let addresses = [source.address, destination.address];
        let block = match (&source.form, &destination.form) {
            (Form::Strided(read), Form::Strided(written)) => {
                read.check_same_shape(written)?;
                Block::of(read, Side::Source, addresses).with(written, Side::Destination)
            }
            (Form::Strided(read), _) => Block::of(read, Side::Source, addresses),
            (_, Form::Strided(written)) => Block::of(written, Side::Destination, addresses),
            _ => Block::flat(source.address, destination.address, source.bytes()),
        };
        check_lengths(source.len, destination.len)?;
        let pieces = source.form.pieces().or(destination.form.pieces()).cloned();
        let block = match direction {
            _ if block.axes.is_empty() => block,
            _ if pieces.is_some() => block.merged(),
            Direction::Download => block.in_order_of(Side::Source),
            _ => block.in_order_of(Side::Destination),
        };
        Ok(Self { pieces, ..Self::new(direction, block) })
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

    /// What `ask` says of the host's side as a whole, which is not empty.
    pub(super) fn host_kind(&self, ask: impl Fn(usize, usize) -> HostKind) -> HostKind {
        let kind_of = |range: &Range<usize>| ask(range.start, range.len());
        let Some(pieces) = &self.pieces else { return kind_of(&self.block.span(self.host_side())) };
        let mut kinds = pieces.addresses().map(kind_of);
        let first = kinds.next().unwrap_or(HostKind::Ordinary);
        if kinds.all(|kind| kind == first) { first } else { HostKind::Mixed }
    }

    /// The download that undoes an upload.
    pub(crate) fn reversed(&self) -> Self {
        Self { direction: Direction::Download, block: self.block.reversed(), ..self.clone() }
    }

    /// The same whole copy, in the order of the host's side.
    pub(super) fn in_host_order(&self) -> Self {
        if self.pieces.is_some() {
            return self.clone();
        }
        Self::new(self.direction, self.block.in_order_of(self.host_side()))
    }

    /// A range of the bytes, between the host's side and a packed stopover at `address`.
    pub(crate) fn host_leg(&self, range: Range<usize>, address: usize) -> Self {
        Self { pieces: self.pieces.clone(), ..self.leg(self.host_side().other(), range, address) }
    }

    /// The rest of that way: between the stopover and the device's side.
    pub(super) fn device_leg(&self, range: Range<usize>, address: usize) -> Self {
        self.leg(self.host_side(), range, address)
    }

    fn leg(&self, replaced: Side, range: Range<usize>, address: usize) -> Self {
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
