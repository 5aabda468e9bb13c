//! A checked copy as the routes see it: blocks of bytes, in one order.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::endpoint::Endpoint;
use crate::backend::Direction;
use crate::error::{Result, check_lengths};
use crate::input_file::InputFile;
use crate::layout::{Block, Conversion, Pieces, Side};

/// With less than this on the device, the host converts whichever type is wider. A kernel's launch
/// would take longer than the additional bytes do.
const LEAST_CONVERTED_ON_DEVICE: usize = 128 << 10;

#[derive(Clone, Debug)]
pub(crate) struct RawCopy {
    pub(crate) direction: Direction,
    /// A side that has pieces is packed, and its addresses are their offsets.
    block: Block,
    /// By [`Side`].
    pieces: [Option<Arc<Pieces>>; 2],
    /// With this, it is an upload whose source addresses are offsets in the file.
    file: Option<Arc<InputFile>>,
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
            file: None,
            range: 0..0,
        };
        if source.converted.is_some() || destination.converted.is_some() {
            let host = direction.host_side().unwrap_or(Side::Source);
            let converted = [source.converted, destination.converted];
            copy.block.conversion = Conversion::between(converted, [false; 2], host)?;
            copy.block.run = copy.block.counted_bytes(Side::Source, copy.block.run);
        }
        copy.block.join([source.layout(), destination.layout()])?;
        check_lengths(source.len, destination.len)?;
        copy.range.end = copy.block.bytes();
        copy.settle();
        Ok(copy)
    }

    /// The same from a block that is valid.
    pub(crate) fn of_block(direction: Direction, block: Block) -> Self {
        let mut copy =
            Self { direction, block, pieces: [None, None], file: None, range: 0..block.bytes() };
        copy.settle();
        copy
    }

    /// The same from a block in which the host's side stands for these pieces.
    pub(super) fn of_host_pieces(direction: Direction, block: Block, on_host: Pieces) -> Self {
        let mut copy =
            Self { direction, block, pieces: [None, None], file: None, range: 0..block.bytes() };
        copy.pieces[copy.host_side() as usize] = Some(Arc::new(on_host));
        copy.settle();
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
        Self { direction, block, pieces, file: None, range: 0..bytes }
    }

    /// The same upload, with its source in a file.
    pub(crate) fn reading(self, file: &Arc<InputFile>) -> Self {
        debug_assert_eq!(self.direction, Direction::Upload);
        Self { file: Some(file.clone()), ..self }
    }

    #[inline]
    pub(super) fn file(&self) -> Option<&InputFile> {
        self.file.as_deref()
    }

    /// Chooses its order, and where a small one converts.
    #[inline]
    fn settle(&mut self) {
        let device =
            if self.direction == Direction::Download { Side::Source } else { Side::Destination };
        if self.converts_on_device() && self.device_bytes() < LEAST_CONVERTED_ON_DEVICE {
            self.convert_on_host();
        }
        if !self.block.is_in_order_of(device) && !self.has_pieces() {
            self.reorder(device);
        }
    }

    #[cold]
    fn reorder(&mut self, side: Side) {
        self.block = self.block.in_order_of(side);
    }

    /// As they cross the link.
    pub(crate) fn bytes(&self) -> usize {
        self.range.len()
    }

    /// As the device's side holds them, or within the device the destination.
    pub(super) fn device_bytes(&self) -> usize {
        let device = self.direction.host_side().map_or(Side::Destination, Side::other);
        self.block.stored_bytes(device, self.bytes())
    }

    #[inline]
    pub(super) fn converts(&self) -> bool {
        self.block.conversion.is_some()
    }

    /// Whether it crosses the link, and a kernel has to convert.
    #[inline]
    pub(super) fn converts_on_device(&self) -> bool {
        self.converts()
            && self.direction.host_side().is_some_and(|host| !self.block.converts_on(host))
    }

    /// Leaves any conversion to the host, even if the wider type then crosses the link.
    #[cold]
    pub(crate) fn convert_on_host(&mut self) {
        let host = self.host_side();
        let on_device = |bytes| self.block.stored_bytes(host.other(), bytes);
        self.range = on_device(self.range.start)..on_device(self.range.end);
        self.block = self.block.converting_on(host);
    }

    /// A range of its bytes.
    pub(super) fn part(&self, range: Range<usize>) -> Self {
        Self { range: self.absolute(range), ..self.clone() }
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

    /// Whether both sides are contiguous.
    pub(crate) fn is_flat(&self) -> bool {
        self.block.axes.is_empty() && !self.has_pieces()
    }

    /// The address of the first byte in the host's memory, if the others follow it.
    pub(super) fn flat_host_address(&self) -> Option<usize> {
        let host = self.block.alone(self.host_side());
        let skipped = host.stored_bytes(self.host_side(), self.range.start);
        (host.axes.is_empty() && self.pieces(self.host_side()).is_none() && self.file.is_none())
            .then(|| host.address(self.host_side()).wrapping_add(skipped))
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
        (is_whole && self.block.is_pitched() && !self.converts()).then_some(&self.block)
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
        let file = self.file.clone().filter(|_| replaced == Side::Destination);
        Self { direction: self.direction, block, pieces, file, range }
    }

    /// Visits the blocks that make up a range of the bytes. None is empty. A side with pieces that
    /// have gaps needs a flat other side.
    pub(crate) fn for_each_block<E>(
        &self,
        range: Range<usize>,
        visit: &mut impl FnMut(&Block) -> Result<(), E>,
    ) -> Result<(), E> {
        self.for_each_piece(Side::Source, &self.block, self.absolute(range), |block, range| {
            self.for_each_piece(Side::Destination, block, range, |block, range| {
                block.for_each_part(range, visit)
            })
        })
    }

    /// Visits a range of `block` as blocks that have this side's addresses, each with its part.
    #[inline]
    fn for_each_piece<E>(
        &self,
        side: Side,
        block: &Block,
        range: Range<usize>,
        mut visit: impl FnMut(&Block, Range<usize>) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some(pieces) = self.pieces(side) else { return visit(block, range) };
        let (mut placed, counted) = (*block, |bytes| block.counted_bytes(side, bytes));
        let stored = block.stored_bytes(side, range.start)..block.stored_bytes(side, range.end);
        pieces.within(stored, side).try_for_each(|(part, piece)| {
            let (start, part) = (piece.offsets.start, counted(part.start)..counted(part.end));
            let Some(&packing) = piece.packing else {
                placed.addresses[side as usize] = piece.address.wrapping_sub(start);
                return visit(&placed, part);
            };
            let (other, start) = (side.other(), counted(start));
            let is_flat = block.axes.is_empty() && self.pieces(other).is_none();
            assert!(is_flat && !block.converts_on(other), "its other side is a bounce buffer");
            let mut own = if side == Side::Source { packing } else { packing.reversed() };
            own.addresses[side as usize] = piece.address;
            (own.run, own.conversion) = (counted(own.run), own.conversion.or(block.conversion));
            let own = own.packed(other, block.address(other).wrapping_add(start));
            visit(&own, part.start - start..part.end - start)
        })
    }

    /// A range of a host stage's bytes as runs, each with both addresses, if it is in pieces that
    /// have no gaps.
    pub(super) fn scattered_runs(
        &self,
        range: Range<usize>,
    ) -> Option<impl Iterator<Item = ([usize; 2], usize)> + Clone> {
        let (host, range, block) = (self.host_side(), self.absolute(range), &self.block);
        let pieces = self.pieces(host).filter(|pieces| pieces.are_runs())?;
        let stored = block.stored_bytes(host, range.start)..block.stored_bytes(host, range.end);
        Some(pieces.within(stored, host).map(move |(part, piece)| {
            let mut addresses = block
                .addresses
                .map(|first| first.wrapping_add(block.counted_bytes(host, part.start)));
            addresses[host as usize] = piece.address + (part.start - piece.offsets.start);
            (addresses, block.counted_bytes(host, part.len()))
        }))
    }

    /// A plain copy of one byte to a place that the whole copy will write. `None` if it writes nothing.
    pub(crate) fn one_byte(&self) -> Option<Block> {
        let [source, destination] = [Side::Source, Side::Destination].map(|side| {
            let alone = self.stage(side.other(), 0..self.bytes(), 0);
            alone.for_each_block(0..self.bytes(), &mut |block| Err(block.address(side))).err()
        });
        static ANY_BYTE: u8 = 0;
        let in_place_of_file = self.file().map(|_| (&raw const ANY_BYTE).expose_provenance());
        Some(Block::flat(in_place_of_file.or(source)?, destination?, 1))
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
