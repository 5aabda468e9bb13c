//! A copy between two raw arrays, as blocks.

use std::ops::Range;

use super::block::{Axis, Block, Side};
use super::bytes::{ByteLayout, PerAxis, check_rank};
use super::raw_array::RawArray;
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
    /// `None` if there is nothing to copy.
    pub(crate) fn new(source: &RawArray, destination: &RawArray) -> Result<Option<Self>> {
        let (sides, element_bytes) = ([source, destination], source.element_bytes);
        if source.shape != destination.shape {
            let [source_shape, destination_shape] = sides.map(|side| side.shape.to_vec());
            return Err(Error::ShapeMismatch { source_shape, destination_shape });
        }
        let number_bytes = source.swapped.or(destination.swapped).unwrap_or(element_bytes);
        if element_bytes != destination.element_bytes
            || destination.swapped.is_some_and(|bytes| bytes != number_bytes)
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
        let [from, to] = sides.map(|side| side.address + side.swapped.map_or(0, |size| size - 1));
        let mut pairing = Self { block: Block::flat(from, to, 1), outer_axes: Vec::new(), spans };
        pairing.add(number_bytes, sides.map(|side| if side.swapped.is_some() { -1 } else { 1 }));
        pairing.add(element_bytes / number_bytes, [number_bytes as isize; 2]);
        for (axis, &extent) in source.shape.iter().enumerate().rev() {
            pairing.add(extent, sides.map(|side| side.strides[axis]));
        }
        if !pairing.block.axes.is_empty() {
            pairing.layout_of(Side::Destination, false)?.check_disjoint()?;
        }
        Ok(Some(pairing))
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
        ByteLayout::new(if in_bytes { 1 } else { self.block.run }, &shape, &strides)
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
