//! A layout without its element type, and the checks that make it fit for a copy.

use std::fmt::Arguments;
use std::ops::Range;

use tinyvec::ArrayVec;

use crate::error::{Error, Result};

pub(crate) const MOST_AXES: usize = 8;

pub(super) type PerAxis<T> = ArrayVec<[T; MOST_AXES]>;

/// Its bytes, counted or from the memory's start to the last, fit an `isize`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ByteLayout {
    pub(crate) element_bytes: usize,
    /// Of the element whose indices are all 0.
    pub(crate) offset: usize,
    pub(crate) shape: PerAxis<usize>,
    pub(crate) strides: PerAxis<isize>,
}

impl ByteLayout {
    /// Its lowest byte is the memory's first.
    #[inline]
    pub(super) fn new(element_bytes: usize, shape: &[usize], strides: &[isize]) -> Result<Self> {
        if shape.len() != strides.len() {
            return Err(invalid(format_args!(
                "shape {shape:?} doesn't go with the strides {strides:?}; give each axis one stride"
            )));
        }
        check_rank(shape.len())?;
        let mut layout =
            Self { element_bytes, offset: 0, shape: PerAxis::new(), strides: PerAxis::new() };
        let (mut counted, mut spanned) = (element_bytes.max(1), element_bytes);
        for (&extent, &stride) in shape.iter().zip(strides) {
            let reach = extent.saturating_sub(1).saturating_mul(stride.unsigned_abs());
            counted = counted.saturating_mul(extent.max(1));
            spanned = spanned.saturating_add(reach);
            layout.offset = layout.offset.wrapping_add(if stride < 0 { reach } else { 0 });
            layout.shape.push(extent);
            layout.strides.push(stride);
        }
        if counted.max(spanned) > isize::MAX as usize {
            return Err(too_large(
                shape,
                format_args!("elements of {element_bytes} bytes and byte strides {strides:?}"),
            ));
        }
        Ok(layout)
    }

    /// So many of its rows, which it has, in row-major order without gaps.
    pub(crate) fn packed_rows(&self, count: usize) -> Result<Self> {
        let (mut shape, mut strides, mut bytes) = (self.shape, self.strides, self.element_bytes);
        shape[0] = count;
        for (stride, &extent) in strides.iter_mut().zip(&shape).rev() {
            (*stride, bytes) = (bytes as isize, bytes.saturating_mul(extent));
        }
        Self::new(self.element_bytes, &shape, &strides)
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Keeps `count` indices of an axis, from `first` on in steps of `step`. All of them exist.
    pub(super) fn narrow(&mut self, axis: usize, first: usize, count: usize, step: isize) {
        if count > 0 {
            self.offset = self.offset.wrapping_add_signed(first as isize * self.strides[axis]);
        }
        if count > 1 {
            self.strides[axis] *= step;
        }
        self.shape[axis] = count;
    }

    /// Takes the strides and the offset that pick the elements of `other`, which has as many, and some.
    pub(super) fn take_places_of(&mut self, other: &Self) -> Result<()> {
        let (shape, mut axes) = (self.shape, other.long_axes());
        // Evenly spaced elements of `other` that no axis has taken yet.
        let (mut left, mut stride) = (1usize, self.element_bytes as isize);
        for (own_stride, &extent) in self.strides.iter_mut().zip(&shape).rev() {
            while !left.is_multiple_of(extent) {
                let follows =
                    |axis: &(_, _)| left == 1 || stride.checked_mul(left as isize) == Some(axis.1);
                let Some(next) = axes.next().filter(follows) else {
                    return Err(invalid(format_args!(
                        "shape {:?} with byte strides {:?} can't become {shape:?}, as an axis would span a gap; leave the other side of the copy flat",
                        other.shape, other.strides
                    )));
                };
                (left, stride) = (left * next.0, if left == 1 { next.1 } else { stride });
            }
            *own_stride = stride;
            (left, stride) = (left / extent, stride.saturating_mul(extent as isize));
        }
        self.offset = other.offset;
        Ok(())
    }

    /// The extent and stride of each axis that has several elements, or none; the last first.
    #[inline]
    pub(super) fn long_axes(&self) -> impl Iterator<Item = (usize, isize)> {
        self.shape
            .iter()
            .copied()
            .zip(self.strides.iter().copied())
            .rev()
            .filter(|&(extent, _)| extent != 1)
    }

    /// From its lowest byte to its highest.
    pub(crate) fn span(&self) -> Range<usize> {
        if self.element_bytes == 0 {
            return 0..0;
        }
        let mut span = self.offset..self.offset + self.element_bytes;
        for (&extent, &stride) in self.shape.iter().zip(&self.strides) {
            if extent == 0 {
                return 0..0;
            }
            let reach = (extent - 1) * stride.unsigned_abs();
            if stride < 0 { span.start -= reach } else { span.end += reach }
        }
        span
    }

    /// Its span, if that lies within the memory.
    #[inline]
    pub(crate) fn span_within(&self, memory_bytes: usize) -> Result<Range<usize>> {
        let (Self { shape, strides, offset, .. }, span) = (self, self.span());
        if span.end <= memory_bytes {
            return Ok(span);
        }
        Err(invalid(format_args!(
            "shape {shape:?} with byte strides {strides:?} and byte offset {offset} needs {} bytes, but the memory has {memory_bytes}; check the shape and the pitch",
            span.end
        )))
    }

    /// Each axis has to step over all that the axes with shorter strides cover. Every part of a
    /// plain array passes.
    #[inline]
    pub(crate) fn check_disjoint(&self) -> Result<()> {
        // Row-major order is the rule, and needs no sorting.
        self.first_overlap(self.long_axes()).map_or(Ok(()), |_| self.check_sorted())
    }

    #[cold]
    fn check_sorted(&self) -> Result<()> {
        let mut axes: PerAxis<_> = self.long_axes().collect();
        axes.sort_unstable_by_key(|(_, stride)| stride.unsigned_abs());
        let Some((stride, covered)) =
            self.first_overlap(axes.into_iter()).filter(|_| !self.span().is_empty())
        else {
            return Ok(());
        };
        let Self { shape, strides, .. } = self;
        Err(invalid(format_args!(
            "the elements of a destination with shape {shape:?} and byte strides {strides:?} overlap or interleave, as one axis steps by {stride} bytes; make that at least {covered}"
        )))
    }

    /// The first stride that is shorter than what the axes before it cover, and that length.
    fn first_overlap(&self, axes: impl Iterator<Item = (usize, isize)>) -> Option<(isize, usize)> {
        let mut covered = self.element_bytes;
        for (extent, stride) in axes {
            if stride.unsigned_abs() < covered {
                return Some((stride, covered));
            }
            covered += extent.saturating_sub(1) * stride.unsigned_abs();
        }
        None
    }
}

#[inline]
pub(super) fn check_rank(axes: usize) -> Result<()> {
    if axes <= MOST_AXES {
        return Ok(());
    }
    Err(invalid(format_args!(
        "it has {axes} dimensions, and the limit is {MOST_AXES}; merge some, or copy in parts"
    )))
}

#[cold]
pub(crate) fn invalid(problem: Arguments<'_>) -> Error {
    Error::InvalidLayout { problem: problem.to_string() }
}

#[cold]
pub(super) fn too_large(shape: &[usize], circumstance: Arguments<'_>) -> Error {
    invalid(format_args!(
        "shape {shape:?} with {circumstance} exceeds the address space; check the numbers"
    ))
}
