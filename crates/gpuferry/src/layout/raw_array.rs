//! Another library's array, as its address and its numbers.

use std::ops::Range;

use tinyvec::TinyVec;

use super::bytes::{invalid, too_large};
use crate::error::Result;

/// Where the elements of another library's array lie, for a [`Batch`](crate::Batch).
///
/// It has any number of axes, and elements of any size and byte order. It only describes memory, and
/// neither owns nor borrows it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct RawArray {
    pub(super) address: usize,
    pub(super) shape: TinyVec<[usize; 4]>,
    pub(super) strides: TinyVec<[isize; 4]>,
    pub(super) element_bytes: usize,
    /// The size of its numbers, if their bytes are in reverse order.
    pub(super) swapped: Option<usize>,
    is_on_device: bool,
}

impl RawArray {
    /// Host memory in row-major order with no gaps, from its first element's address.
    #[inline]
    pub fn on_host(address: usize, shape: &[usize], element_bytes: usize) -> Self {
        let (mut strides, mut next) = (TinyVec::with_initial_len(shape.len()), element_bytes);
        for (stride, &extent) in strides.iter_mut().zip(shape).rev() {
            *stride = next as isize;
            next = next.saturating_mul(extent.max(1));
        }
        let shape = shape.into();
        Self { address, shape, strides, element_bytes, swapped: None, is_on_device: false }
    }

    /// The same for device memory.
    #[inline]
    pub fn on_device(address: usize, shape: &[usize], element_bytes: usize) -> Self {
        Self { is_on_device: true, ..Self::on_host(address, shape, element_bytes) }
    }

    /// Gives each axis its distance in bytes between neighbours, which may be negative or zero.
    #[inline]
    pub fn with_byte_strides(mut self, strides: &[isize]) -> Result<Self> {
        if strides.len() != self.shape.len() {
            return Err(invalid(format_args!(
                "shape {:?} doesn't go with the strides {strides:?}; give each axis one stride",
                self.shape()
            )));
        }
        self.strides.copy_from_slice(strides);
        Ok(self)
    }

    /// Says that each element consists of numbers of `number_bytes` whose bytes are in reverse
    /// order. A copy to or from an array in native order turns them round.
    pub fn byte_swapped(self, number_bytes: usize) -> Result<Self> {
        if number_bytes == 0 || !self.element_bytes.is_multiple_of(number_bytes) {
            return Err(invalid(format_args!(
                "an element of {} bytes doesn't consist of numbers of {number_bytes}; give a size that divides it",
                self.element_bytes
            )));
        }
        Ok(Self { swapped: Some(number_bytes), ..self })
    }

    /// Up to `count` indices of the first axis, from `first` on. `None` if it has no axis.
    pub fn rows(&self, first: usize, count: usize) -> Option<Self> {
        let (mut rows, skipped) =
            (self.clone(), self.strides.first()?.wrapping_mul(first as isize));
        rows.shape[0] = count.min(self.shape[0].saturating_sub(first));
        rows.address = self.address.wrapping_add_signed(skipped);
        Some(rows)
    }

    /// The same elements in device memory at `address`, in row-major order and native byte order.
    #[inline]
    pub fn packed_on_device(&self, address: usize) -> Self {
        Self::on_device(address, &self.shape, self.element_bytes)
    }

    /// The address of the element whose indices are all 0.
    pub fn address(&self) -> usize {
        self.address
    }

    /// The number of elements along each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The distance in bytes between neighbours along each axis.
    pub fn byte_strides(&self) -> &[isize] {
        &self.strides
    }

    /// The size of one element.
    pub fn element_bytes(&self) -> usize {
        self.element_bytes
    }

    /// The size of all elements together.
    pub fn bytes(&self) -> usize {
        self.shape.iter().fold(self.element_bytes, |bytes, &extent| bytes.saturating_mul(extent))
    }

    /// Whether it is in device memory.
    pub fn is_on_device(&self) -> bool {
        self.is_on_device
    }

    /// Its addresses, if it is in row-major order and native byte order, has no gaps, and is not empty.
    #[inline]
    pub(crate) fn as_run(&self) -> Option<Range<usize>> {
        let mut bytes = self.element_bytes;
        for (&extent, &stride) in self.shape.iter().zip(&self.strides).rev() {
            (extent == 1 || stride == bytes as isize).then_some(())?;
            bytes = bytes.checked_mul(extent)?;
        }
        let is_plain = self.swapped.is_none() && (1..=isize::MAX as usize).contains(&bytes);
        is_plain.then_some(self.address..self.address.checked_add(bytes)?)
    }

    /// From its lowest address to its highest, if those and its size are possible. It is not empty.
    pub(crate) fn span(&self) -> Result<Range<usize>> {
        let (mut below, mut above) = (0usize, self.element_bytes);
        for (&extent, &stride) in self.shape.iter().zip(&self.strides) {
            let reach = if stride < 0 { &mut below } else { &mut above };
            *reach = reach.saturating_add((extent - 1).saturating_mul(stride.unsigned_abs()));
        }
        let fits = self.bytes().max(below.saturating_add(above)) <= isize::MAX as usize;
        match (self.address.checked_sub(below), self.address.checked_add(above)) {
            (Some(start), Some(end)) if fits => Ok(start..end),
            _ => Err(too_large(
                &self.shape,
                format_args!("byte strides {:?} at {:#x}", self.byte_strides(), self.address),
            )),
        }
    }
}
