//! Both sides of a copy in one description, and the ways to cut and reorder it.

use std::ops::Range;

use super::bytes::{ByteLayout, PerAxis};
use super::conversion::Conversion;
use super::side::Side;
use crate::error::Error;

/// The longest pitch that the driver's copies take. It states no limit on rows or layers, so they
/// are held to this too.
const DRIVER_LIMIT: usize = i32::MAX as usize;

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
    /// With one, the side that converts has runs of another length, and cuts fall between elements.
    pub(crate) conversion: Option<Conversion>,
}

impl Block {
    #[inline]
    pub(crate) fn flat(source: usize, destination: usize, bytes: usize) -> Self {
        Self {
            addresses: [source, destination],
            run: bytes,
            axes: PerAxis::new(),
            conversion: None,
        }
    }

    /// Whether it is one run of bytes that stay as they are.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        self.axes.is_empty() && self.conversion.is_none()
    }

    /// The size on one side of so many of its bytes.
    #[inline]
    pub(crate) fn stored_bytes(&self, side: Side, bytes: usize) -> usize {
        self.conversion.map_or(bytes, |conversion| conversion.stored_bytes(side, bytes))
    }

    /// The inverse of `stored_bytes`.
    #[inline]
    pub(crate) fn counted_bytes(&self, side: Side, bytes: usize) -> usize {
        self.conversion.map_or(bytes, |conversion| conversion.counted_bytes(side, bytes))
    }

    #[inline]
    pub(crate) fn run_on(&self, side: Side) -> usize {
        self.stored_bytes(side, self.run)
    }

    #[inline]
    pub(crate) fn converts_on(&self, side: Side) -> bool {
        self.conversion.is_some_and(|conversion| conversion.side == side)
    }

    /// The same copy, with any conversion done by this side.
    pub(crate) fn converting_on(self, side: Side) -> Self {
        let conversion = self.conversion.map(|conversion| Conversion { side, ..conversion });
        Self { run: self.run_on(side.other()), conversion, ..self }
    }

    /// The plain copy between one side, whose bytes stay as they are, and packed memory at `address`.
    pub(crate) fn unconverted(self, side: Side, address: usize) -> Self {
        self.converting_on(side.other()).packed(side.other(), address).merged()
    }

    /// Pairs the elements of two sides in row-major order, and merges. A side without a layout is
    /// packed. Axes of one element don't count, so an image matches one layer of a volume.
    #[inline]
    pub(crate) fn join(&mut self, layouts: [Option<&ByteLayout>; 2]) -> Result<(), Error> {
        let Some(any) = layouts[0].or(layouts[1]) else { return Ok(()) };
        let mut others = layouts[0].and(layouts[1]).map(ByteLayout::long_axes);
        let without_layout = if layouts[0].is_some() { Side::Destination } else { Side::Source };
        self.run = self.counted_bytes(without_layout.other(), any.element_bytes);
        let mut packed = self.run_on(without_layout);
        for (extent, stride) in any.long_axes() {
            let other = match &mut others {
                Some(others) => {
                    others
                        .next()
                        .filter(|other| other.0 == extent)
                        .ok_or_else(|| mismatch(layouts))?
                        .1
                }
                None => packed as isize,
            };
            self.add(Axis {
                extent,
                strides: if layouts[0].is_some() { [stride, other] } else { [other, stride] },
            });
            packed = packed.saturating_mul(extent);
        }
        if others.is_some_and(|mut others| others.next().is_some()) {
            return Err(mismatch(layouts));
        }
        if packed == 0 {
            self.run = 0;
            self.axes.clear();
        }
        Ok(())
    }

    /// Adds a slower axis, or lengthens the last axis or the run if it continues that on both sides.
    #[inline]
    fn add(&mut self, axis: Axis) {
        assert!(self.try_add(axis), "no layout has more axes than a block");
    }

    /// Returns false if there is no room for another axis.
    #[inline]
    pub(super) fn try_add(&mut self, axis: Axis) -> bool {
        let continues = |inner: &Axis| {
            (0..2).all(|side| {
                inner.strides[side].checked_mul(inner.extent as isize) == Some(axis.strides[side])
            })
        };
        let runs = [Side::Source, Side::Destination].map(|side| self.run_on(side) as isize);
        match self.axes.last_mut() {
            None if axis.strides == runs => self.run *= axis.extent,
            Some(inner) if continues(inner) => inner.extent *= axis.extent,
            _ => return self.axes.try_push(axis).is_none(),
        }
        true
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.axes.iter().fold(self.run, |bytes, axis| bytes * axis.extent)
    }

    pub(crate) fn address(&self, side: Side) -> usize {
        self.addresses[side as usize]
    }

    /// From a side's lowest address to its highest.
    #[inline]
    pub(crate) fn span(&self, side: Side) -> Range<usize> {
        let mut span = self.address(side)..self.address(side) + self.run_on(side);
        for Axis { extent, strides } in &self.axes {
            let reach = (extent - 1) * strides[side as usize].unsigned_abs();
            if strides[side as usize] < 0 { span.start -= reach } else { span.end += reach }
        }
        span
    }

    /// The copy in the opposite direction.
    pub(crate) fn reversed(mut self) -> Self {
        self.addresses.reverse();
        self.axes.iter_mut().for_each(|axis| axis.strides.reverse());
        self.conversion = self.conversion.map(Conversion::reversed);
        self
    }

    /// Replaces a side by one without gaps, in the block's order, that converts nothing.
    pub(crate) fn packed(mut self, side: Side, address: usize) -> Self {
        self.conversion.take_if(|conversion| conversion.side == side);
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
        std::mem::take(&mut self.axes).into_iter().for_each(|axis| self.add(axis));
        self
    }

    /// Whether `in_order_of` would keep the order.
    #[inline]
    pub(crate) fn is_in_order_of(&self, side: Side) -> bool {
        let mut least = 1;
        self.axes
            .iter()
            .all(|axis| std::mem::replace(&mut least, axis.strides[side as usize]) <= least)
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
    #[inline]
    pub(crate) fn pitched_axes(&self) -> usize {
        let fits = |axis: &&Axis, least: usize, units: [isize; 2]| {
            let steps_well = |(stride, unit): (isize, isize)| {
                stride % unit == 0 && (least..=DRIVER_LIMIT).contains(&((stride / unit) as usize))
            };
            axis.extent <= DRIVER_LIMIT && axis.strides.into_iter().zip(units).all(steps_well)
        };
        let Some(rows) = self.axes.first().filter(|rows| fits(rows, self.run, [1; 2])) else {
            return 0;
        };
        1 + self.axes.get(1).iter().filter(|layers| fits(layers, rows.extent, rows.strides)).count()
    }

    /// Whether one of the driver's copies takes it.
    #[inline]
    pub(crate) fn is_pitched(&self) -> bool {
        self.pitched_axes() == self.axes.len()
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
            let addresses = [Side::Source, Side::Destination]
                .map(|side| self.address(side).wrapping_add(self.stored_bytes(side, range.start)));
            return visit(&Self { addresses, run: range.len(), ..*self });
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
    pub(super) fn advance(&self, addresses: [usize; 2], steps: usize) -> [usize; 2] {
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

#[cold]
fn mismatch(layouts: [Option<&ByteLayout>; 2]) -> Error {
    let [source_shape, destination_shape] =
        layouts.map(|layout| layout.map_or(Vec::new(), |layout| layout.shape.to_vec()));
    Error::ShapeMismatch { source_shape, destination_shape }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layout;

    fn upload_of(layout: Layout<f32>) -> Block {
        let mut block = Block::flat(layout.byte_offset(), 0, 0);
        block.join([Some(&layout.bytes), None]).map(|()| block).unwrap()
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
        let mut alike = Block::flat(24, 1024, 0);
        alike.join([Some(&turned.bytes); 2]).unwrap();
        assert_eq!(alike.in_order_of(Side::Destination), Block::flat(0, 1000, 840));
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
        assert_eq!(calls([16 << 31, 16, 4]), 3);
        assert!(!upload_of(Layout::pitched([1 << 31, 1], 8).unwrap()).is_pitched());
    }
}
