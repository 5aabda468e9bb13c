//! Another library's array, as its address and its numbers.

use std::ops::Range;
use std::sync::Arc;

use tinyvec::TinyVec;

use super::bytes::{invalid, too_large};
use super::row_indices::RowIndices;
use crate::element::ElementType;
use crate::error::Result;
use crate::input_file::InputFile;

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
    /// The type that it holds, of `element_bytes`, and the one that a copy takes it for.
    pub(super) converted: Option<[ElementType; 2]>,
    pub(super) taken: Option<Arc<TakenRows>>,
    /// With this, its addresses are offsets in the file.
    file: Option<Arc<InputFile>>,
}

/// Where the rows of an array from `take_rows` lie.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct TakenRows {
    pub(super) table: RawArray,
    pub(super) indices: Arc<RowIndices>,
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
        let (shape, swapped, converted, taken) = (shape.into(), None, None, None);
        Self {
            address,
            shape,
            strides,
            element_bytes,
            swapped,
            is_on_device: false,
            converted,
            taken,
            file: None,
        }
    }

    /// The same at an offset in a file.
    pub(crate) fn in_file(
        file: Arc<InputFile>,
        offset: usize,
        shape: &[usize],
        element_bytes: usize,
    ) -> Self {
        Self { file: Some(file), ..Self::on_host(offset, shape, element_bytes) }
    }

    /// The same for device memory.
    #[inline]
    pub fn on_device(address: usize, shape: &[usize], element_bytes: usize) -> Self {
        Self { is_on_device: true, ..Self::on_host(address, shape, element_bytes) }
    }

    /// Gives each axis its distance in bytes between neighbours, which may be negative or zero.
    #[inline]
    pub fn with_byte_strides(mut self, strides: &[isize]) -> Result<Self> {
        self.check_is_unadapted("with_byte_strides")?;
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
        self.check_is_unadapted("byte_swapped")?;
        if number_bytes == 0 || !self.element_bytes.is_multiple_of(number_bytes) {
            return Err(invalid(format_args!(
                "an element of {} bytes doesn't consist of numbers of {number_bytes}; give a size that divides it",
                self.element_bytes
            )));
        }
        Ok(Self { swapped: Some(number_bytes), ..self })
    }

    /// Says that it holds elements of type `stored`, and has a copy take it for an array of `copied`.
    /// The copy converts as [`Converted`](crate::Converted) describes.
    pub fn converted(self, stored: ElementType, copied: ElementType) -> Result<Self> {
        let bytes = stored.bytes();
        if self.element_bytes != bytes || self.swapped.is_some_and(|swapped| swapped != bytes) {
            return Err(invalid(format_args!(
                "{stored:?} is one number of {bytes} bytes, which the elements of {self:?} are not; name the type that it holds"
            )));
        }
        if self.converted.is_some() {
            return Err(invalid(format_args!("this array is converted already; convert it once")));
        }
        Ok(Self { converted: (stored != copied).then_some([stored, copied]), ..self })
    }

    /// The rows of a host array with these indices along its first axis, which may be negative and
    /// may repeat, as in [`Strided::take_rows`](crate::Strided::take_rows). The indices are a
    /// row-major array of `index_shape`, whose axes take the place of the first.
    pub fn take_rows<I: Copy + TryInto<i128>>(
        self,
        indices: &[I],
        index_shape: &[usize],
    ) -> Result<Self> {
        let count = index_shape.iter().fold(1usize, |count, &extent| count.saturating_mul(extent));
        if self.is_on_device || self.file.is_some() || self.taken.is_some() || self.shape.is_empty()
        {
            return Err(invalid(format_args!(
                "rows are taken once, from host memory with at least one axis, and this is {self:?}; give such a table"
            )));
        } else if count != indices.len() {
            return Err(invalid(format_args!(
                "{} indices don't make shape {index_shape:?}; give one for each of its elements",
                indices.len()
            )));
        }
        let indices = Arc::new(RowIndices::new(indices, self.shape[0])?);
        let shape = index_shape.iter().chain(&self.shape[1..]).copied().collect();
        let strides = index_shape.iter().map(|_| 0).chain(self.strides[1..].iter().copied());
        let table = Self { converted: None, ..self.clone() };
        let taken = Some(Arc::new(TakenRows { table, indices }));
        Ok(Self { shape, strides: strides.collect(), taken, ..self })
    }

    #[inline]
    fn check_is_unadapted(&self, call: &str) -> Result<()> {
        if self.converted.is_none() && self.taken.is_none() {
            return Ok(());
        }
        Err(invalid(format_args!("{call} came after converted or take_rows; call it first")))
    }

    /// Up to `count` indices of the first axis, from `first` on. `None` if it has no axis, or is
    /// from [`take_rows`](Self::take_rows).
    #[doc(hidden)]
    pub fn rows(&self, first: usize, count: usize) -> Option<Self> {
        self.taken.is_none().then_some(())?;
        let (mut rows, skipped) =
            (self.clone(), self.strides.first()?.wrapping_mul(first as isize));
        rows.shape[0] = count.min(self.shape[0].saturating_sub(first));
        rows.address = self.address.wrapping_add_signed(skipped);
        Some(rows)
    }

    /// Parts of at most `most_bytes` that make it up, in row-major order. An element has to fit, and
    /// it is not from `take_rows`.
    pub(crate) fn into_parts(self, most_bytes: usize) -> impl Iterator<Item = Self> {
        let mut rest = Vec::from_iter((self.bytes() > 0).then_some(self));
        std::iter::from_fn(move || {
            let mut part = rest.pop()?;
            while part.bytes() > most_bytes {
                let axis = part.shape.iter().position(|&extent| extent > 1)?;
                let kept = (most_bytes / (part.bytes() / part.shape[axis])).max(1);
                let (mut later, skipped) =
                    (part.clone(), part.strides[axis].wrapping_mul(kept as isize));
                (part.shape[axis], later.shape[axis]) = (kept, part.shape[axis] - kept);
                later.address = part.address.wrapping_add_signed(skipped);
                rest.push(later);
            }
            Some(part)
        })
    }

    /// The same elements in device memory at `address`, in row-major order and native byte order.
    #[inline]
    pub fn packed_on_device(&self, address: usize) -> Self {
        Self::on_device(address, &self.shape, self.element_bytes())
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

    /// The size of one element, as a copy takes it.
    #[inline]
    pub fn element_bytes(&self) -> usize {
        self.converted.map_or(self.element_bytes, |[_, copied]| copied.bytes())
    }

    /// The size of all elements together.
    pub fn bytes(&self) -> usize {
        self.shape.iter().fold(self.element_bytes(), |bytes, &extent| bytes.saturating_mul(extent))
    }

    /// Whether it is in device memory.
    pub fn is_on_device(&self) -> bool {
        self.is_on_device
    }

    #[inline]
    pub(crate) fn file(&self) -> Option<&Arc<InputFile>> {
        self.file.as_ref()
    }

    /// Its file, and the same array with the offsets there in place of addresses.
    pub(crate) fn file_and_offsets(&self) -> Option<(&Arc<InputFile>, Self)> {
        Some((self.file.as_ref()?, Self { file: None, ..self.clone() }))
    }

    /// Refuses an array in a file, whose addresses are not the memory's.
    #[inline]
    pub(crate) fn check_is_in_memory(&self) -> Result<()> {
        self.file.as_ref().map_or(Ok(()), |_| {
            Err(invalid(format_args!(
                "a stored tensor can only be the source of a batch's copy to the device; load it first"
            )))
        })
    }

    pub(crate) fn has_taken_rows(&self) -> bool {
        self.taken.is_some()
    }

    /// Its addresses, if it is in row-major order and native byte order, has no gaps, and is not empty.
    #[inline]
    pub(crate) fn as_run(&self) -> Option<Range<usize>> {
        let mut bytes = self.element_bytes;
        for (&extent, &stride) in self.shape.iter().zip(&self.strides).rev() {
            (extent == 1 || stride == bytes as isize).then_some(())?;
            bytes = bytes.checked_mul(extent)?;
        }
        let is_plain = self.swapped.is_none()
            && self.converted.is_none()
            && self.taken.is_none()
            && (1..=isize::MAX as usize).contains(&bytes);
        is_plain.then_some(self.address..self.address.checked_add(bytes)?)
    }

    /// From its lowest address to its highest, if those and its size are possible. It is not empty.
    pub(crate) fn span(&self) -> Result<Range<usize>> {
        if let Some(taken) = &self.taken {
            return taken.table.span();
        }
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
