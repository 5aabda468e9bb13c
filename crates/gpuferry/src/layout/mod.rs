//! Shapes and strides. A [`Layout`] is checked when it is made, so nothing below it overflows.
#![forbid(unsafe_code)]

mod block;
mod bytes;
mod conversion;
#[cfg(test)]
mod fuzz;
mod pairing;
mod pieces;
pub(crate) mod ranges;
mod raw_array;
mod row_indices;
mod side;

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};

pub(crate) use self::block::{Axis, Block};
pub(crate) use self::bytes::{ByteLayout, MOST_AXES, invalid};
use self::bytes::{PerAxis, check_rank, too_large};
pub(crate) use self::conversion::Conversion;
pub(crate) use self::pairing::Pairing;
pub(crate) use self::pieces::Pieces;
pub use self::raw_array::RawArray;
pub(crate) use self::row_indices::RowIndices;
pub(crate) use self::side::Side;
use crate::error::Result;

/// Where the elements of an array of up to 8 dimensions lie in memory.
///
/// [`over`](Self::over) lays it over host or device memory, which any copy then takes. The last axis
/// is the one along a row. Numbers count elements, unless their names say bytes.
///
/// ```
/// use gpuferry::Layout;
///
/// # let stream = gpuferry::Device::auto()?.stream()?;
/// let matrix = [1, 2, 3, 4, 5, 6];
/// let right_columns = Layout::contiguous([2, 3])?.crop([0..2, 1..3])?;
/// let on_gpu = stream.upload(right_columns.transpose().over(&matrix))?;
/// assert_eq!(stream.download(&on_gpu)?, [2, 5, 3, 6]);
/// # Ok::<(), gpuferry::Error>(())
/// ```
#[must_use]
pub struct Layout<T> {
    pub(crate) bytes: ByteLayout,
    element: PhantomData<fn() -> T>,
}

impl Layout<u8> {
    /// The bytes of an array's elements, in row-major order and native byte order, and the lowest
    /// address among them, from which the layout counts. It fails if more than 8 axes are left once
    /// all that can be merged are, or if the array is converted or its rows are taken by index.
    #[doc(hidden)]
    pub fn of_raw(array: &RawArray) -> Result<(Self, usize)> {
        array.check_is_in_memory()?;
        if array.converted.is_some() || array.taken.is_some() {
            return Err(invalid(format_args!(
                "an array that is converted, or whose rows are taken by index, has no layout; copy it with a Batch"
            )));
        }
        let Some(pairing) = Pairing::new(array, &array.packed_on_device(0))? else {
            return Ok((Self::contiguous([0])?, array.address()));
        };
        let bytes = pairing.layout_of(Side::Source, true)?;
        Ok((Self { bytes, element: PhantomData }, pairing.spans[0].start))
    }
}

impl<T> Layout<T> {
    /// Row-major order with no gaps, as in C. For Fortran's order, reverse the shape and
    /// [`transpose`](Self::transpose).
    pub fn contiguous(shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        Self::pitched(shape, row_bytes::<T>(shape)?)
    }

    /// Row-major order in which each row starts `pitch_bytes` after the one before.
    pub fn pitched(shape: impl AsRef<[usize]>, pitch_bytes: usize) -> Result<Self> {
        let shape = shape.as_ref();
        let row_bytes = row_bytes::<T>(shape)?;
        if pitch_bytes < row_bytes {
            return Err(invalid(format_args!(
                "a pitch of {pitch_bytes} bytes is less than a row of shape {shape:?}, which has {row_bytes}; give the pitch in bytes, not elements"
            )));
        }
        check_rank(shape.len())?;
        let strides = &mut [size_of::<T>() as isize; MOST_AXES][..shape.len()];
        let mut next = Some(pitch_bytes);
        for (stride, &extent) in strides.iter_mut().zip(shape).rev().skip(1) {
            *stride = next
                .and_then(|bytes| bytes.try_into().ok())
                .ok_or_else(|| too_large(shape, format_args!("a pitch of {pitch_bytes} bytes")))?;
            next = next.and_then(|bytes| bytes.checked_mul(extent));
        }
        Self::with_byte_strides(shape, strides)
    }

    /// Any order, given the distance in elements between neighbours along each axis.
    ///
    /// A negative stride runs backwards; the element at the lowest address is the memory's first in
    /// any case. A stride of zero repeats elements, which only a source may do.
    pub fn with_element_strides(
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
    ) -> Result<Self> {
        let (shape, strides) = (shape.as_ref(), strides.as_ref());
        check_rank(strides.len())?;
        let mut byte_strides: PerAxis<_> = strides.iter().copied().collect();
        for stride in &mut byte_strides {
            *stride = stride
                .checked_mul(size_of::<T>() as isize)
                .ok_or_else(|| too_large(shape, format_args!("strides of {strides:?} elements")))?;
        }
        Self::with_byte_strides(shape, byte_strides)
    }

    /// Like [`with_element_strides`](Self::with_element_strides), in bytes as NumPy has them. They
    /// need not be multiples of the element's size.
    pub fn with_byte_strides(
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
    ) -> Result<Self> {
        let bytes = ByteLayout::new(size_of::<T>(), shape.as_ref(), strides.as_ref())?;
        Ok(Self { bytes, element: PhantomData })
    }

    /// The box with this range of indices on each axis.
    pub fn crop(mut self, ranges: impl AsRef<[Range<usize>]>) -> Result<Self> {
        let (ranges, shape) = (ranges.as_ref(), self.bytes.shape);
        let fits =
            |(range, &extent): (&Range<_>, _)| range.start <= range.end && range.end <= extent;
        if ranges.len() != shape.len() || !ranges.iter().zip(&shape).all(fits) {
            return Err(invalid(format_args!(
                "the ranges {ranges:?} don't fit shape {shape:?}; give each axis one, with start <= end <= its extent"
            )));
        }
        for (axis, range) in ranges.iter().enumerate() {
            self.bytes.narrow(axis, range.start, range.len(), 1);
        }
        Ok(self)
    }

    /// This range of indices on one axis, and all of the others.
    pub fn slice(mut self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = ranges::within(range, self.extent(axis)?)?;
        self.bytes.narrow(axis, range.start, range.len(), 1);
        Ok(self)
    }

    /// Every `step`th element along an axis: from the first on, or for a negative step, from the
    /// last one backwards.
    pub fn step(mut self, axis: usize, step: isize) -> Result<Self> {
        let extent = self.extent(axis)?;
        if step == 0 {
            return Err(invalid(format_args!("the step along axis {axis} is 0; use any other")));
        }
        let first = if step < 0 { extent.saturating_sub(1) } else { 0 };
        self.bytes.narrow(axis, first, extent.div_ceil(step.unsigned_abs()), step);
        Ok(self)
    }

    /// The elements with this index on an axis, such as one channel, without that axis.
    pub fn select(mut self, axis: usize, index: usize) -> Result<Self> {
        let extent = self.extent(axis)?;
        if index >= extent {
            return Err(invalid(format_args!(
                "axis {axis} of shape {:?} has no index {index}; use one below {extent}",
                self.shape()
            )));
        }
        self.bytes.narrow(axis, index, 1, 1);
        self.bytes.shape.remove(axis);
        self.bytes.strides.remove(axis);
        Ok(self)
    }

    /// The same elements, with the old axis `axes[i]` as axis `i`.
    pub fn permute(mut self, axes: impl AsRef<[usize]>) -> Result<Self> {
        let (axes, ByteLayout { shape, strides, .. }) = (axes.as_ref(), self.bytes);
        if axes.len() != shape.len() || !(0..shape.len()).all(|axis| axes.contains(&axis)) {
            return Err(invalid(format_args!(
                "{axes:?} is no order of the axes of shape {shape:?}; name each once, counting from 0"
            )));
        }
        self.bytes.shape = axes.iter().map(|&axis| shape[axis]).collect::<PerAxis<_>>();
        self.bytes.strides = axes.iter().map(|&axis| strides[axis]).collect();
        Ok(self)
    }

    /// The same elements, with the axes in reverse order.
    pub fn transpose(mut self) -> Self {
        self.bytes.shape.reverse();
        self.bytes.strides.reverse();
        self
    }

    /// The same elements in the same row-major order, with another shape. Any axis can be split, but
    /// only axes with no gap between them can be joined.
    pub fn reshape(self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let (mut reshaped, old) = (Self::contiguous(shape)?, self.shape());
        if reshaped.len() != self.len() {
            return Err(invalid(format_args!(
                "shape {old:?} has {} elements but {:?} has {}; make them equal",
                self.len(),
                reshaped.shape(),
                reshaped.len()
            )));
        }
        if !self.is_empty() {
            reshaped.bytes.take_places_of(&self.bytes)?;
        }
        Ok(reshaped)
    }

    /// The number of elements along each axis.
    pub fn shape(&self) -> &[usize] {
        &self.bytes.shape
    }

    /// The distance between neighbours along each axis.
    pub fn byte_strides(&self) -> &[isize] {
        &self.bytes.strides
    }

    /// How far into the memory the element lies whose indices are all 0.
    pub fn byte_offset(&self) -> usize {
        self.bytes.offset
    }

    /// How long its memory has to be: from that memory's start to the end of the highest element.
    pub fn required_bytes(&self) -> usize {
        self.bytes.span().end
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn extent(&self, axis: usize) -> Result<usize> {
        self.shape().get(axis).copied().ok_or_else(|| {
            invalid(format_args!("shape {:?} has no axis {axis}; count them from 0", self.shape()))
        })
    }
}

pub(crate) fn row_bytes<T>(shape: &[usize]) -> Result<usize> {
    let bytes = shape.last().unwrap_or(&1).checked_mul(size_of::<T>());
    bytes
        .filter(|&bytes| bytes <= isize::MAX as usize)
        .ok_or_else(|| too_large(shape, format_args!("elements of {} bytes", size_of::<T>())))
}

impl<T> Clone for Layout<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Layout<T> {}

impl<T> PartialEq for Layout<T> {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl<T> Eq for Layout<T> {}

impl<T> fmt::Debug for Layout<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layout")
            .field("shape", &self.shape())
            .field("byte_strides", &self.byte_strides())
            .field("byte_offset", &self.byte_offset())
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offsets(layout: &Layout<u8>) -> Vec<isize> {
        let axes = layout.shape().iter().zip(layout.byte_strides());
        axes.fold(vec![layout.byte_offset() as isize], |outer, (&extent, &stride)| {
            let along = |first| (0..extent as isize).map(move |index| first + index * stride);
            outer.into_iter().flat_map(along).collect()
        })
    }

    #[test]
    fn a_reshape_succeeds_exactly_where_strides_can_pick_the_same_elements() {
        let shapes = [&[12][..], &[2, 6], &[6, 2], &[3, 4], &[4, 1, 3], &[2, 3, 2], &[1, 2, 2, 3]];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let [old, new] = [(); 2].map(|()| random.choice(shapes).unwrap());
            let strides = Vec::from_iter(old.iter().map(|_| random.isize(-6..=6)));
            let layout = Layout::<u8>::with_byte_strides(old, strides).unwrap();
            let (expected, packed) = (offsets(&layout), Layout::<u8>::contiguous(new).unwrap());
            assert_eq!(layout.required_bytes() as isize, expected.iter().max().unwrap() + 1);

            let neighbour = |&index: &isize| expected[index as usize % 12] - expected[0];
            let only_strides = Vec::from_iter(packed.byte_strides().iter().map(neighbour));
            let possible =
                offsets(&Layout::with_byte_strides(new, only_strides).unwrap()) == expected;
            let reshaped = layout.reshape(new).ok().as_ref().map(offsets);
            assert_eq!(reshaped, possible.then_some(expected), "{layout:?} to {new:?}");
        }
    }
}
