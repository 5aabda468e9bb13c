//! The copies of a batch: it lets small ones travel together, and cuts large ones into parts.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::raw_copy::RawCopy;
use crate::backend::{Backend, Direction, HostKind};
use crate::error::Result;
use crate::input_file::InputFile;
use crate::layout::{Block, Pairing, Pieces, RawArray, Side};
use crate::memory::{DeviceBuffer, DevicePool};

/// A shorter array gains nothing from the workers unless it travels with others.
const LEAST_ALONE: usize = 2 << 20;
/// For arrays that have their places on the device, as gathering those takes a kernel.
const LEAST_ALONE_IN_PLACE: usize = 256 << 10;
const FEWEST_GATHERED: usize = 4;
/// It bounds the memory that one surviving array keeps.
const LARGEST_GROUP: usize = 64 << 20;
/// Each array of a group is aligned as an allocation of its own would be.
static PADDING: [u8; 256] = [0; 256];

/// A new buffer, and where in it an array lies.
pub(crate) type Place = (Arc<DeviceBuffer<u8>>, usize);

/// `None` for a source in memory.
type SourceFile<'a> = Option<&'a Arc<InputFile>>;

/// One copy. Most are flat, and thousands of those should take little memory.
pub(crate) enum Pair {
    Flat {
        addresses: [usize; 2],
        bytes: usize,
    },
    Shaped(Box<Pairing>),
    /// Rows by their indices, and the span of the destination.
    Rows(Box<(RawCopy, Range<usize>)>),
    /// An upload whose source addresses are offsets in the file.
    FromFile(Arc<InputFile>, Box<Pair>),
}

impl Pair {
    /// `None` if there is nothing to copy.
    #[inline]
    pub(crate) fn new(source: &RawArray, destination: &RawArray) -> Result<Option<Self>> {
        destination.check_is_in_memory()?;
        let pair = Self::of_addresses(source, destination)?;
        Ok(match source.file() {
            Some(file) => pair.map(|pair| Self::FromFile(file.clone(), Box::new(pair))),
            None => pair,
        })
    }

    #[inline]
    fn of_addresses(source: &RawArray, destination: &RawArray) -> Result<Option<Self>> {
        if let (Some(from), Some(to)) = (source.as_run(), destination.as_run())
            && (source.shape(), from.len()) == (destination.shape(), to.len())
        {
            return Ok(Some(Self::Flat { addresses: [from.start, to.start], bytes: from.len() }));
        }
        if source.has_taken_rows() || destination.has_taken_rows() {
            return Self::of_taken_rows([source, destination]);
        }
        Ok(Pairing::new(source, destination)?.map(|pairing| Self::Shaped(Box::new(pairing))))
    }

    fn of_taken_rows(sides: [&RawArray; 2]) -> Result<Option<Self>> {
        let (direction, host) = match sides[0].has_taken_rows() {
            true => (Direction::Upload, Side::Source),
            false => (Direction::Download, Side::Destination),
        };
        Ok(Pairing::of_taken_rows(sides, host)?.and_then(|(pairing, rows)| {
            let copy = RawCopy::of_host_pieces(direction, *pairing.as_block()?, rows);
            Some(Self::Rows(Box::new((copy, pairing.spans[1].clone()))))
        }))
    }

    /// Its addresses, its size and its source's file, if neither side has gaps.
    #[inline]
    fn as_flat(&self) -> Option<([usize; 2], usize, SourceFile<'_>)> {
        match self {
            &Self::Flat { addresses, bytes } => Some((addresses, bytes, None)),
            Self::FromFile(file, pair) => {
                pair.as_flat().map(|(at, bytes, _)| (at, bytes, Some(file)))
            }
            _ => None,
        }
    }

    fn destination_span(&self) -> Range<usize> {
        match self {
            &Self::Flat { addresses: [_, start], bytes } => start..start + bytes,
            Self::Shaped(pairing) => pairing.spans[1].clone(),
            Self::Rows(rows) => rows.1.clone(),
            Self::FromFile(_, pair) => pair.destination_span(),
        }
    }

    fn for_each_part(
        &self,
        direction: Direction,
        visit: &mut dyn FnMut(RawCopy) -> Result<()>,
    ) -> Result<()> {
        let most = Copies::LARGEST_PART;
        let parts = |bytes: usize| (0..bytes).step_by(most).map(move |at| at..bytes.min(at + most));
        match self {
            &Self::Flat { addresses: [from, to], bytes } => parts(bytes).try_for_each(|part| {
                let block = Block::flat(from + part.start, to + part.start, part.len());
                visit(RawCopy::of_block(direction, block))
            }),
            Self::Shaped(pairing) => pairing
                .for_each_block(most, &mut |block| visit(RawCopy::of_block(direction, *block))),
            Self::Rows(rows) => parts(rows.0.bytes()).try_for_each(|part| visit(rows.0.part(part))),
            Self::FromFile(file, pair) => {
                pair.for_each_part(direction, &mut |part| visit(part.reading(file)))
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Copies {
    /// In the order in which they were added.
    pairs: Vec<(Direction, Pair)>,
    /// Uploads of many arrays into one new buffer each.
    groups: Vec<RawCopy>,
}

impl Copies {
    /// A blocking batch can be given up between parts of this size. Each has a ramp, which would
    /// show in smaller ones.
    pub(crate) const LARGEST_PART: usize = 1 << 30;

    pub(crate) fn add(&mut self, direction: Direction, pair: Pair) {
        self.pairs.push((direction, pair));
    }

    pub(crate) fn append(&mut self, mut other: Self) {
        if self.pairs.is_empty() {
            std::mem::swap(&mut self.pairs, &mut other.pairs);
        }
        self.pairs.append(&mut other.pairs);
        self.groups.append(&mut other.groups);
    }

    /// Adds copies into new device memory. Many small arrays share their buffers.
    pub(crate) fn add_to_new(
        &mut self,
        sources: &[RawArray],
        pool: &Arc<DevicePool>,
        backend: &dyn Backend,
    ) -> Result<Vec<Place>> {
        let is_small = |source: &RawArray| source.bytes() < LEAST_ALONE;
        let gathers =
            sources.iter().filter(|each| is_small(each)).nth(FEWEST_GATHERED - 1).is_some();
        let mut places = vec![None; sources.len()];
        let mut place = |members: &[(usize, usize)], bytes| {
            let buffer = Arc::new(DeviceBuffer::unwritten(pool, bytes)?);
            members.iter().for_each(|&(at, offset)| places[at] = Some((buffer.clone(), offset)));
            let start = buffer.device_ptr() as usize;
            let members = members.iter().map(|&(at, offset)| (&sources[at], start + offset));
            self.add_group(members, start, backend)
        };
        let (mut group, mut group_bytes) = (Vec::new(), 0);
        for (position, source) in sources.iter().enumerate() {
            if gathers && is_small(source) {
                group.push((position, group_bytes));
                group_bytes += source.bytes().next_multiple_of(PADDING.len());
            } else {
                place(&[(position, 0)], source.bytes())?;
            }
            if group_bytes >= LARGEST_GROUP || (position + 1 == sources.len() && !group.is_empty())
            {
                place(&std::mem::take(&mut group), std::mem::take(&mut group_bytes))?;
            }
        }
        Ok(places.into_iter().flatten().collect())
    }

    /// Each member has its address in the buffer that begins at `start`.
    fn add_group<'a>(
        &mut self,
        members: impl ExactSizeIterator<Item = (&'a RawArray, usize)>,
        start: usize,
        backend: &dyn Backend,
    ) -> Result<()> {
        let first = self.pairs.len();
        self.pairs.reserve(members.len());
        for (source, address) in members {
            let direction =
                if source.is_on_device() { Direction::OnDevice } else { Direction::Upload };
            let pair = match source.as_run().filter(|_| source.file().is_none()) {
                Some(run) => Some(Pair::Flat { addresses: [run.start, address], bytes: run.len() }),
                None => Pair::new(source, &source.packed_on_device(address))?,
            };
            self.pairs.extend(pair.map(|pair| (direction, pair)));
        }
        let added = &self.pairs[first..];
        let is_pinned = |(_, pair): &(Direction, Pair)| match *pair {
            Pair::Flat { addresses, bytes } => {
                backend.host_kind(addresses[0], bytes) == HostKind::Pinned
            }
            _ => false,
        };
        let are_uploads = added.iter().all(|(direction, _)| *direction == Direction::Upload);
        if added.len() < 2 || !are_uploads || added.iter().all(is_pinned) {
            return Ok(());
        }
        // With the padding, the device's side is flat, and needs no kernel.
        let mut pieces = Pieces::with_capacity(2 * added.len());
        for (_, pair) in added {
            match pair {
                &Pair::Flat { addresses, bytes } => pieces.push(addresses[0], bytes),
                Pair::Shaped(pairing) => match pairing.as_block() {
                    // The group crosses the link as it will lie on the device.
                    Some(block) => pieces.push_source(&block.converting_on(Side::Source)),
                    None => return Ok(()),
                },
                Pair::Rows(_) | Pair::FromFile(..) => return Ok(()),
            }
            let padding = pieces.bytes().wrapping_neg() % PADDING.len();
            pieces.push(PADDING.as_ptr().expose_provenance(), padding);
        }
        let bytes = pieces.bytes();
        self.groups.push(RawCopy::of_pieces(
            Direction::Upload,
            [Some(pieces), None],
            [0, start],
            bytes,
        ));
        self.pairs.truncate(first);
        Ok(())
    }

    /// Whether two destinations may share a byte, so that the order of the copies matters. A copy
    /// that a later one overwrites exactly is dropped first, as with tied weights.
    pub(crate) fn settle_overlaps(&mut self) -> bool {
        if self.pairs.len() < 2 {
            return false;
        }
        let span = |position: usize| self.pairs[position].1.destination_span();
        let mut order = Vec::from_iter(0..self.pairs.len());
        order.sort_by_cached_key(|&position| span(position).start);
        let (mut is_overwritten, mut overlaps) = (vec![false; order.len()], false);
        for (&earlier, &later) in order.iter().zip(&order[1..]) {
            is_overwritten[earlier] =
                span(earlier) == span(later) && self.pairs[later].1.as_flat().is_some();
            overlaps |= !is_overwritten[earlier] && span(later).start < span(earlier).end;
        }
        let mut is_overwritten = is_overwritten.into_iter();
        self.pairs.retain(|_| is_overwritten.next() == Some(false));
        overlaps
    }

    /// Visits parts of at most [`Self::LARGEST_PART`] bytes. They come in the order of the copies
    /// if that is to be kept.
    pub(crate) fn for_each_part(
        &self,
        keep_order: bool,
        visit: &mut impl FnMut(RawCopy) -> Result<()>,
    ) -> Result<()> {
        self.groups.iter().cloned().try_for_each(&mut *visit)?;
        let is_small =
            |pair: &Pair| pair.as_flat().is_some_and(|(_, bytes, _)| bytes < LEAST_ALONE_IN_PLACE);
        let mut counts = [0; 3];
        for (direction, pair) in self.pairs.iter().filter(|_| !keep_order) {
            counts[*direction as usize] += usize::from(is_small(pair));
        }
        let mut gathered: [Gathered<'_>; 3] = Default::default();
        for &(direction, ref pair) in &self.pairs {
            let (left, group) =
                (&mut counts[direction as usize], &mut gathered[direction as usize]);
            let gathers = is_small(pair) && (*left >= FEWEST_GATHERED || group.bytes() > 0);
            let Some((addresses, bytes, file)) = pair.as_flat().filter(|_| gathers) else {
                pair.for_each_part(direction, visit)?;
                continue;
            };
            if group.bytes() > 0 && group.file != file {
                visit(group.take(direction))?;
            }
            group.sides.iter_mut().zip(addresses).for_each(|(side, at)| side.push(at, bytes));
            (group.file, *left) = (file, *left - 1);
            if *left == 0 || group.bytes() >= LARGEST_GROUP {
                visit(group.take(direction))?;
            }
        }
        Ok(())
    }
}

/// Small copies of one direction, whose sources are all in memory or all in one file.
#[derive(Default)]
struct Gathered<'a> {
    sides: [Pieces; 2],
    file: SourceFile<'a>,
}

impl Gathered<'_> {
    fn bytes(&self) -> usize {
        self.sides[0].bytes()
    }

    /// Leaves it empty.
    fn take(&mut self, direction: Direction) -> RawCopy {
        let (bytes, Self { sides, file }) = (self.bytes(), std::mem::take(self));
        let copy = RawCopy::of_pieces(direction, sides.map(Some), [0; 2], bytes);
        file.into_iter().fold(copy, RawCopy::reading)
    }
}
