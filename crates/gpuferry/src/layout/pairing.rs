//! A copy between two raw arrays, as blocks.

use std::ops::Range;

use super::block::{Axis, Block};
use super::bytes::{ByteLayout, PerAxis, check_rank, invalid};
use super::conversion::Conversion;
use super::pieces::Pieces;
use super::raw_array::{RawArray, TakenRows};
use super::side::Side;
use crate::error::{Error, Result};

/// It is not empty.
pub(crate) struct Pairing {
    /// The fastest axes. A change of byte order is one that runs backwards.
    block: Block,
    /// The slower axes that a block has no room for.
    outer_axes: Vec<Axis>,
    /// From the lowest address to the highest, by [`Side`].
    pub(crate) spans: [Range<usize>; 2],
}

impl Pairing {
    /// `None` if there is nothing to copy. Neither side is from `take_rows`.
    pub(crate) fn new(source: &RawArray, destination: &RawArray) -> Result<Option<Self>> {
        let (sides, element_bytes) = ([source, destination], source.element_bytes());
        if source.shape != destination.shape {
            let [source_shape, destination_shape] = sides.map(|side| side.shape.to_vec());
            return Err(Error::ShapeMismatch { source_shape, destination_shape });
        }
        let conversion = conversion_between(sides)?;
        let number_bytes = match conversion {
            Some(_) => element_bytes,
            None => source.swapped.or(destination.swapped).unwrap_or(element_bytes),
        };
        let has_other_numbers = |side: &RawArray| {
            side.converted.is_none() && side.swapped.is_some_and(|bytes| bytes != number_bytes)
        };
        if element_bytes != destination.element_bytes() || sides.into_iter().any(has_other_numbers)
        {
            let problem = format!(
                "{source:?} and {destination:?} have different elements; convert one of them"
            );
            return Err(Error::invalid("copy", problem));
        }
        if source.bytes() == 0 {
            return Ok(None);
        }
        let spans = [source.span()?, destination.span()?];
        let block = Block::flat(source.address, destination.address, 1);
        let mut pairing = Self { block, outer_axes: Vec::new(), spans };
        if let Some(conversion) = conversion {
            (pairing.block.run, pairing.block.conversion) =
                (conversion.counted_element_bytes(), Some(conversion));
        } else {
            pairing.block.addresses =
                sides.map(|side| side.address + side.swapped.map_or(0, |size| size - 1));
            pairing.add(number_bytes, sides.map(|side| side.swapped.map_or(1, |_| -1)));
            pairing.add(element_bytes / number_bytes, [number_bytes as isize; 2]);
        }
        for (axis, &extent) in source.shape.iter().enumerate().rev() {
            pairing.add(extent, sides.map(|side| side.strides[axis]));
        }
        if !pairing.block.axes.is_empty() {
            pairing.layout_of(Side::Destination, false)?.check_disjoint()?;
        }
        Ok(Some(pairing))
    }

    /// The same for a copy whose `host` side is from `take_rows`, as that side's pieces and a block
    /// in which that side is packed.
    pub(crate) fn of_taken_rows(
        sides: [&RawArray; 2],
        host: Side,
    ) -> Result<Option<(Self, Pieces)>> {
        let rows = sides[host as usize];
        let TakenRows { table, indices } = rows.taken.as_deref().expect("the caller saw them");
        // A conversion turns the bytes round itself.
        let (in_block, in_row) =
            if rows.converted.is_some() || sides[host.other() as usize].converted.is_some() {
                (rows.swapped, None)
            } else {
                (None, rows.swapped)
            };
        let mut packed = RawArray::on_host(0, &rows.shape, rows.element_bytes);
        (packed.converted, packed.swapped) = (rows.converted, in_block);
        let mut sides = sides;
        sides[host as usize] = &packed;
        let Some(mut whole) = Self::new(sides[0], sides[1])? else { return Ok(None) };
        whole.spans[host as usize] = table.span()?;
        if host == Side::Destination {
            Self::new(&table.packed_on_device(0), table)?;
        }
        let mut row = table.rows(0, 1).expect("a table has an axis");
        row.swapped = in_row;
        let row = Self::new(&row, &row.packed_on_device(0))?;
        match (row.as_ref().and_then(Self::as_block), whole.as_block()) {
            (Some(row), Some(_)) => {
                let pieces = Pieces::of_rows(row, table.strides[0], indices.clone());
                Ok(Some((whole, pieces)))
            }
            _ => Err(invalid(format_args!(
                "rows of shape {:?} have gaps along too many axes; take them from a table with fewer",
                rows.shape()
            ))),
        }
    }

    fn add(&mut self, extent: usize, strides: [isize; 2]) {
        let axis = Axis { extent, strides };
        if extent > 1 && !(self.outer_axes.is_empty() && self.block.try_add(axis)) {
            self.outer_axes.push(axis);
        }
    }

    /// All of it, if one block has room for its axes.
    pub(crate) fn as_block(&self) -> Option<&Block> {
        self.outer_axes.is_empty().then_some(&self.block)
    }

    /// The block's runs on one side, as elements or else as a last axis of bytes.
    pub(super) fn layout_of(&self, side: Side, in_bytes: bool) -> Result<ByteLayout> {
        let axes = self.outer_axes.iter().rev().filter(|_| in_bytes);
        let axes = axes.chain(self.block.axes.iter().rev());
        let run = (in_bytes && self.block.run > 1).then_some((self.block.run, 1));
        let axes = axes.map(|axis| (axis.extent, axis.strides[side as usize])).chain(run);
        check_rank(axes.clone().count())?;
        let (shape, strides): (PerAxis<_>, PerAxis<_>) = axes.unzip();
        ByteLayout::new(if in_bytes { 1 } else { self.block.run_on(side) }, &shape, &strides)
    }

    /// Visits blocks of at most `most_bytes` that make it up.
    pub(crate) fn for_each_block(
        &self,
        most_bytes: usize,
        visit: &mut impl FnMut(&Block) -> Result<()>,
    ) -> Result<()> {
        let (bytes, granule) = (self.block.bytes(), self.block.granule(most_bytes));
        let step = if bytes <= most_bytes { bytes } else { most_bytes / granule * granule };
        (0..self.outer_axes.iter().map(|axis| axis.extent).product()).try_for_each(|mut index| {
            let mut block = self.block;
            for axis in &self.outer_axes {
                block.addresses = axis.advance(block.addresses, index % axis.extent);
                index /= axis.extent;
            }
            let part = |start: usize| block.for_each_part(start..bytes.min(start + step), visit);
            (0..bytes).step_by(step).try_for_each(part)
        })
    }
}

fn conversion_between(sides: [&RawArray; 2]) -> Result<Option<Conversion>> {
    let host = if sides[0].is_on_device() { Side::Destination } else { Side::Source };
    Conversion::between(
        sides.map(|side| side.converted),
        sides.map(|side| side.swapped.is_some()),
        host,
    )
}
