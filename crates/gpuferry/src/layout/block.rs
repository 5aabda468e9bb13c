//! Both sides of a copy in one description, and the ways to cut and reorder it.

use std::ops::Range;

use super::bytes::{ByteLayout, PerAxis};

/// The most that the driver's pitched copies take.
const LONGEST_PITCH: usize = i32::MAX as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Source,
    Destination,
}

impl Side {
    pub(crate) fn other(self) -> Self {
        if self == Self::Source { Self::Destination } else { Self::Source }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Axis {
    pub(crate) extent: usize,
    /// In bytes, by [`Side`].
    pub(crate) strides: [isize; 2],
}

/// Runs of bytes that are contiguous on both sides, repeated along axes.
///
/// Its bytes are numbered in its own order: along a run, then along each axis in turn. Cutting
/// follows that order, and merging keeps it. Host and device addresses share one space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    /// Of the first byte, by [`Side`].
    pub(crate) addresses: [usize; 2],
    pub(crate) run: usize,
    /// The fastest first. Each has at least two elements.
    pub(crate) axes: PerAxis<Axis>,
}

impl Block {
    pub(crate) fn flat(source: usize, destination: usize, bytes: usize) -> Self {
        Self { addresses: [source, destination], run: bytes, axes: PerAxis::new() }
    }

    /// The elements of `layout` on one side, in row-major order, and packed on the other. Both
    /// addresses are of the first element.
    pub(crate) fn of(layout: &ByteLayout, side: Side, addresses: [usize; 2]) -> Self {
        if layout.len() * layout.element_bytes == 0 {
            return Self::flat(addresses[0], addresses[1], 0);
        }
        let axes = long_axes(layout).map(|(extent, stride)| Axis { extent, strides: [stride; 2] });
        let block = Self { addresses, run: layout.element_bytes, axes: axes.collect() };
        block.packed(side.other(), addresses[side.other() as usize])
    }

    /// The same with another layout, of the same shape, on `side`. It has not been merged yet.
    pub(crate) fn with(mut self, layout: &ByteLayout, side: Side) -> Self {
        for (axis, (_, stride)) in self.axes.iter_mut().zip(long_axes(layout)) {
            axis.strides[side as usize] = stride;
        }
        self
    }

    pub(crate) fn bytes(&self) -> usize {
        self.axes.iter().fold(self.run, |bytes, axis| bytes * axis.extent)
    }

    pub(crate) fn address(&self, side: Side) -> usize {
        self.addresses[side as usize]
    }

    /// From a side's lowest address to its highest.
    pub(crate) fn span(&self, side: Side) -> Range<usize> {
        let start = self.forwards(side).address(side);
        let reach = |axis: &Axis| (axis.extent - 1) * axis.strides[side as usize].unsigned_abs();
        start..start + self.axes.iter().map(reach).sum::<usize>() + self.run
    }

    /// The copy in the opposite direction.
    pub(crate) fn reversed(mut self) -> Self {
        self.addresses.reverse();
        self.axes.iter_mut().for_each(|axis| axis.strides.reverse());
        self
    }

    /// Replaces a side by one without gaps, in the block's order.
    pub(crate) fn packed(mut self, side: Side, address: usize) -> Self {
        self.addresses[side as usize] = address;
        let mut bytes = self.run;
        for axis in &mut self.axes {
            axis.strides[side as usize] = bytes as isize;
            bytes *= axis.extent;
        }
        self
    }

    /// One side as it is, and the other packed: how that side looks by itself.
    pub(crate) fn alone(self, side: Side) -> Self {
        self.packed(side.other(), 0).merged()
    }

    /// Joins each axis to the one before, or to the run, where it continues that on both sides.
    pub(crate) fn merged(mut self) -> Self {
        for axis in std::mem::take(&mut self.axes) {
            let continues = |inner: &Axis| {
                inner.strides.map(|stride| stride.checked_mul(inner.extent as isize))
                    == axis.strides.map(Some)
            };
            match self.axes.last_mut() {
                None if axis.strides == [self.run as isize; 2] => self.run *= axis.extent,
                Some(inner) if continues(inner) => inner.extent *= axis.extent,
                _ => self.axes.push(axis),
            }
        }
        self
    }

    /// The same copy in the order of one side's addresses, merged.
    pub(crate) fn in_order_of(self, side: Side) -> Self {
        let mut block = self.forwards(side);
        block.axes.sort_by_key(|axis| axis.distance(side));
        block.merged()
    }

    fn forwards(mut self, side: Side) -> Self {
        for axis in self.axes.iter_mut().filter(|axis| axis.strides[side as usize] < 0) {
            self.addresses = axis.advance(self.addresses, axis.extent - 1);
            axis.strides = axis.strides.map(|stride| -stride);
        }
        self
    }

    /// The axis along which a side's runs lie closest, if that is not the first: the copy transposes.
    pub(crate) fn crossing(&self, side: Side) -> Option<usize> {
        let closest = (0..self.axes.len()).min_by_key(|&axis| self.axes[axis].distance(side));
        closest.filter(|&axis| axis > 0)
    }

    /// A copy that transposes, in an order whose parts are compact on both sides. The two axes
    /// that cross come first, and of those the shorter.
    pub(crate) fn in_tiles(mut self, side: Side) -> Self {
        if let Some(crossing) = self.crossing(side) {
            self.axes[1..=crossing].rotate_right(1);
            self.axes[..2].sort_by_key(|axis| axis.extent);
        }
        self
    }

    /// Cuts a block of two axes into tiles with at most these extents.
    pub(crate) fn tiles(&self, edges: [usize; 2]) -> impl Iterator<Item = Self> {
        let starts = move |axis: usize| (0..self.axes[axis].extent).step_by(edges[axis]);
        let corners = starts(1).flat_map(move |second| starts(0).map(move |first| [first, second]));
        corners.map(move |corner| {
            let mut tile = *self;
            for (index, axis) in tile.axes.iter_mut().enumerate() {
                tile.addresses = axis.advance(tile.addresses, corner[index]);
                axis.extent = edges[index].min(axis.extent - corner[index]);
            }
            tile.axes.retain(|axis| axis.extent > 1);
            tile
        })
    }

    /// How many of the first axes one of the driver's 2D or 3D copies can take.
    pub(crate) fn pitched_axes(&self) -> usize {
        let is_pitch = |stride: isize| (self.run..=LONGEST_PITCH).contains(&(stride as usize));
        let Some(rows) = self.axes.first().filter(|rows| rows.strides.into_iter().all(is_pitch))
        else {
            return 0;
        };
        let holds_whole_rows = |(&stride, pitch): (&isize, isize)| {
            stride % pitch == 0 && stride / pitch >= rows.extent as isize
        };
        let are_layers = |axis: &&Axis| axis.strides.iter().zip(rows.strides).all(holds_whole_rows);
        1 + self.axes.get(1).iter().filter(|axis| are_layers(axis)).count()
    }

    /// How many of the driver's copies it takes.
    pub(crate) fn calls(&self) -> usize {
        self.axes[self.pitched_axes()..].iter().map(|axis| axis.extent).product()
    }

    /// The most bytes, up to `limit`, that make whole runs, rows or layers; 1 if a run is longer.
    pub(crate) fn granule(&self, limit: usize) -> usize {
        let sizes = self
            .axes
            .iter()
            .scan(self.run, |bytes, axis| Some(std::mem::replace(bytes, *bytes * axis.extent)));
        sizes.take_while(|&bytes| bytes <= limit).last().unwrap_or(1)
    }

    /// Visits, in order, the blocks that have only the first `kept` axes.
    pub(crate) fn for_each_inner<E>(
        &self,
        kept: usize,
        visit: &mut impl FnMut(&Self) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.axes.len() <= kept {
            return visit(self);
        }
        let (mut inner, outer) = (*self, self.axes[self.axes.len() - 1]);
        inner.axes.pop();
        (0..outer.extent).try_for_each(|index| {
            inner.addresses = outer.advance(self.addresses, index);
            inner.for_each_inner(kept, visit)
        })
    }

    /// Visits, in order, the few blocks that make up a range of its bytes.
    pub(crate) fn for_each_part<E>(
        &self,
        range: Range<usize>,
        visit: &mut impl FnMut(&Self) -> Result<(), E>,
    ) -> Result<(), E> {
        if range.is_empty() {
            return Ok(());
        }
        let Some(&outer) = self.axes.last() else {
            let [source, destination] = self.addresses.map(|first| first.wrapping_add(range.start));
            return visit(&Self::flat(source, destination, range.len()));
        };
        let (mut inner, mut next) = (*self, range.start);
        inner.axes.pop();
        let inner_bytes = inner.bytes();
        while next < range.end {
            let (index, skipped, left) = (next / inner_bytes, next % inner_bytes, range.end - next);
            inner.addresses = outer.advance(self.addresses, index);
            let whole = if skipped == 0 { left / inner_bytes } else { 0 };
            if whole > 1 {
                let mut slab = inner;
                slab.axes.push(Axis { extent: whole, ..outer });
                visit(&slab)?;
                next += whole * inner_bytes;
            } else {
                let bytes = left.min(inner_bytes - skipped);
                inner.for_each_part(skipped..skipped + bytes, visit)?;
                next += bytes;
            }
        }
        Ok(())
    }
}

impl Axis {
    /// Wraps, since a packed side's first address may be one that only its later bytes make real.
    fn advance(&self, addresses: [usize; 2], steps: usize) -> [usize; 2] {
        [0, 1].map(|side| addresses[side].wrapping_add_signed(self.strides[side] * steps as isize))
    }

    /// An axis that repeats its elements counts as the farthest.
    pub(crate) fn distance(&self, side: Side) -> usize {
        match self.strides[side as usize] {
            0 => usize::MAX,
            stride => stride.unsigned_abs(),
        }
    }
}

/// The extent and stride of each axis that has several elements, the last first.
fn long_axes(layout: &ByteLayout) -> impl Iterator<Item = (usize, isize)> {
    layout.shape.into_iter().zip(layout.strides).rev().filter(|&(extent, _)| extent > 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layout;

    fn upload_of(layout: Layout<f32>) -> Block {
        Block::of(&layout.bytes, Side::Source, [layout.byte_offset(), 0]).merged()
    }

    #[test]
    fn dimensions_merge_where_they_can() {
        let volume = Layout::contiguous([5, 1, 6, 7]).unwrap();
        assert_eq!(upload_of(volume), Block::flat(0, 0, 840));
        let columns = upload_of(volume.crop([0..5, 0..1, 0..6, 2..5]).unwrap());
        assert_eq!(
            (columns.run, &*columns.axes),
            (12, &[Axis { extent: 30, strides: [28, 12] }][..])
        );

        let turned = volume.transpose().step(0, -1).unwrap();
        let alike = Block::of(&turned.bytes, Side::Source, [24, 1024]);
        let alike = alike.with(&turned.bytes, Side::Destination).in_order_of(Side::Destination);
        assert_eq!(alike, Block::flat(0, 1000, 840));
    }

    #[test]
    fn the_driver_takes_only_forward_pitches_and_whole_rows() {
        let calls = |strides: [isize; 3]| {
            upload_of(Layout::with_byte_strides([3, 5, 2], strides).unwrap()).calls()
        };
        assert_eq!(calls([96, 16, 4]), 1);
        assert_eq!(calls([100, 16, 4]), 3);
        assert_eq!(calls([0, 16, 4]), 3);
        assert_eq!(calls([96, -16, 4]), 15);
        assert_eq!(calls([6 << 31, 1 << 31, 4]), 15);
    }
}
