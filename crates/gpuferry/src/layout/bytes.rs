//! A layout without its element type, and the checks that make it fit for a copy.

use std::ops::Range;

use tinyvec::ArrayVec;

use super::too_large;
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
    pub(super) fn new(element_bytes: usize, shape: &[usize], strides: &[isize]) -> Result<Self> {
        if shape.len() != strides.len() {
            return Err(invalid(format!(
                "shape {shape:?} doesn't go with the strides {strides:?}; give each axis one stride"
            )));
        }
        let (shape, strides) =
            (per_axis(shape.iter().copied())?, per_axis(strides.iter().copied())?);
        let (mut counted, mut spanned, mut offset) = (element_bytes.max(1), element_bytes, 0usize);
        for (&extent, &stride) in shape.iter().zip(&strides) {
            let reach = extent.saturating_sub(1).saturating_mul(stride.unsigned_abs());
            counted = counted.saturating_mul(extent.max(1));
            spanned = spanned.saturating_add(reach);
            offset = offset.saturating_add(if stride < 0 { reach } else { 0 });
        }
        if counted.max(spanned) > isize::MAX as usize {
            let sizes = format!("elements of {element_bytes} bytes and byte strides {strides:?}");
            return Err(too_large(&shape, sizes));
        }
        Ok(Self { element_bytes, offset, shape, strides })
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

    /// From its lowest byte to its highest.
    pub(crate) fn span(&self) -> Range<usize> {
        if self.len() * self.element_bytes == 0 {
            return 0..0;
        }
        let mut span = self.offset..self.offset + self.element_bytes;
        for (&extent, &stride) in self.shape.iter().zip(&self.strides) {
            let reach = (extent - 1) * stride.unsigned_abs();
            if stride < 0 { span.start -= reach } else { span.end += reach }
        }
        span
    }

    pub(crate) fn check_fits(&self, memory_bytes: usize) -> Result<()> {
        let (Self { shape, strides, offset, .. }, end) = (self, self.span().end);
        if end <= memory_bytes {
            return Ok(());
        }
        Err(invalid(format!(
            "shape {shape:?} with byte strides {strides:?} and byte offset {offset} needs {end} bytes, but the memory has {memory_bytes}; check the shape and the pitch"
        )))
    }

    /// Each axis has to step over all that the axes with shorter strides cover. Every part of an
    /// ordinary array passes.
    pub(crate) fn check_disjoint(&self) -> Result<()> {
        let Self { shape, strides, element_bytes, .. } = self;
        let mut axes: PerAxis<_> = (0..shape.len()).filter(|&axis| shape[axis] > 1).collect();
        axes.sort_unstable_by_key(|&axis| strides[axis].unsigned_abs());
        let mut covered = *element_bytes;
        for axis in axes {
            let distance = strides[axis].unsigned_abs();
            if distance < covered && self.len() > 0 {
                return Err(invalid(format!(
                    "the elements of a destination with shape {shape:?} and byte strides {strides:?} overlap or interleave, as axis {axis} steps by {distance} bytes; make that at least {covered}"
                )));
            }
            covered += (shape[axis] - 1) * distance;
        }
        Ok(())
    }

    /// Axes of one element don't count, so an image matches one layer of a volume.
    pub(crate) fn check_same_shape(&self, destination: &Self) -> Result<()> {
        let [ours, theirs] =
            [self, destination].map(|layout| layout.shape.iter().filter(|&&extent| extent != 1));
        if ours.eq(theirs) {
            return Ok(());
        }
        Err(Error::ShapeMismatch {
            source_shape: self.shape.to_vec(),
            destination_shape: destination.shape.to_vec(),
        })
    }
}

pub(super) fn per_axis<T: Default>(values: impl ExactSizeIterator<Item = T>) -> Result<PerAxis<T>> {
    match values.len() {
        ..=MOST_AXES => Ok(values.collect()),
        count => Err(invalid(format!(
            "it has {count} dimensions, and the limit is {MOST_AXES}; merge some, or copy in parts"
        ))),
    }
}

pub(super) fn invalid(problem: String) -> Error {
    Error::InvalidLayout { problem }
}
