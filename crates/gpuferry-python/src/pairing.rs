//! Describes a copy between two arrays of one shape as layouts of bytes.
#![forbid(unsafe_code)]

use gpuferry::Layout;
use tinyvec::TinyVec;

use crate::error::{Result, bad_argument};

/// As many as a [`Layout`] has.
const MOST_AXES: usize = 8;
/// Ctrl-C is seen between parts of this size. Each has a ramp, which would show in smaller ones.
const LARGEST_PART: usize = 1 << 30;

pub(crate) type PerAxis<T> = TinyVec<[T; 4]>;

/// Where an array's elements lie.
#[derive(Clone, Debug)]
pub(crate) struct Elements {
    pub(crate) address: usize,
    pub(crate) shape: PerAxis<usize>,
    /// In bytes.
    pub(crate) strides: PerAxis<isize>,
    pub(crate) item_bytes: usize,
    /// The size of its numbers, if their bytes are in reverse order.
    pub(crate) swapped: Option<usize>,
}

impl Elements {
    pub(crate) fn packed(address: usize, shape: &[usize], item_bytes: usize) -> Self {
        let mut next = item_bytes;
        let stride = |&extent: &usize| {
            let stride = next;
            next = stride.saturating_mul(extent.max(1));
            stride as isize
        };
        let mut strides: PerAxis<_> = shape.iter().rev().map(stride).collect();
        strides.reverse();
        Self { address, shape: shape.into(), strides, item_bytes, swapped: None }
    }

    /// The same array with no gaps, in native byte order.
    pub(crate) fn packed_at(&self, address: usize) -> Self {
        Self::packed(address, &self.shape, self.item_bytes)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.shape.iter().fold(self.item_bytes, |bytes, &extent| bytes.saturating_mul(extent))
    }
}

/// One side of a part: its lowest address, and its layout from there.
pub(crate) type Placed = (usize, Layout<u8>);

/// The source is side 0. A change of byte order is an axis that runs backwards.
#[derive(Clone)]
pub(crate) struct Pairing {
    addresses: [usize; 2],
    /// The extent and both strides, the slowest first.
    axes: PerAxis<(usize, [isize; 2])>,
}

impl Pairing {
    /// The elements, and the same in row-major order at address 0.
    pub(crate) fn with_packed(elements: &Elements) -> Result<Self> {
        Self::new(elements, &elements.packed_at(0))
    }

    pub(crate) fn new(source: &Elements, destination: &Elements) -> Result<Self> {
        let (sides, item_bytes) = ([source, destination], source.item_bytes);
        if source.shape != destination.shape || item_bytes != destination.item_bytes {
            return Err(bad_argument(format!("{source:?} doesn't match {destination:?}")));
        }
        let mut pairing = Self { addresses: sides.map(|side| side.address), axes: PerAxis::new() };
        for (axis, &extent) in source.shape.iter().enumerate() {
            pairing.add(extent, sides.map(|side| side.strides[axis]));
        }
        let number_bytes = source.swapped.or(destination.swapped).unwrap_or(item_bytes);
        pairing.add(item_bytes / number_bytes.max(1), [number_bytes as isize; 2]);
        pairing.add(number_bytes, sides.map(|side| if side.swapped.is_some() { -1 } else { 1 }));
        for (address, side) in pairing.addresses.iter_mut().zip(sides) {
            *address += side.swapped.map_or(0, |bytes| bytes - 1);
        }
        Ok(pairing)
    }

    /// Adds a faster axis, joined to the last if it continues that on both sides.
    fn add(&mut self, extent: usize, strides: [isize; 2]) {
        let reach = strides.map(|stride| stride.checked_mul(extent as isize));
        match self.axes.last_mut() {
            _ if extent == 1 => {}
            Some(outer) if outer.1.map(Some) == reach => {
                *outer = (outer.0.saturating_mul(extent), strides);
            }
            _ => self.axes.push((extent, strides)),
        }
    }

    fn bytes(&self) -> usize {
        self.axes.iter().fold(1, |bytes, axis| bytes.saturating_mul(axis.0))
    }

    pub(crate) fn fits_layouts(&self) -> bool {
        self.axes.len() <= MOST_AXES
    }

    pub(crate) fn is_one_part(&self) -> bool {
        self.fits_layouts() && self.bytes() <= LARGEST_PART
    }

    pub(crate) fn side(&self, side: usize) -> Result<Placed> {
        let shape: PerAxis<_> = self.axes.iter().map(|axis| axis.0).collect();
        let strides: PerAxis<_> = self.axes.iter().map(|axis| axis.1[side]).collect();
        let layout = Layout::with_byte_strides(shape, strides)?;
        Ok((self.addresses[side].wrapping_sub(layout.byte_offset()), layout))
    }

    /// Visits both sides of each part. None is empty.
    pub(crate) fn for_each_part(
        &self,
        visit: &mut impl FnMut(Placed, Placed) -> Result<()>,
    ) -> Result<()> {
        if self.bytes() == 0 {
            return Ok(());
        }
        if self.is_one_part() {
            return visit(self.side(0)?, self.side(1)?);
        }
        let (extent, strides) = self.axes[0];
        let step = if self.fits_layouts() { LARGEST_PART / (self.bytes() / extent) } else { 0 };
        (0..extent).step_by(step.max(1)).try_for_each(|first| {
            let mut part = self.clone();
            for (address, stride) in part.addresses.iter_mut().zip(strides) {
                *address = address.wrapping_add_signed(stride.wrapping_mul(first as isize));
            }
            match step.min(extent - first) {
                0 | 1 => _ = part.axes.remove(0),
                count => part.axes[0].0 = count,
            }
            part.for_each_part(visit)
        })
    }
}
