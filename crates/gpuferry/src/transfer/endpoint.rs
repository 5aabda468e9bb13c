//! What a copy can read and write.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use crate::backend::Access;
use crate::element::{Convertible, ElementType};
use crate::error::{Result, byte_size};
use crate::layout::{Block, ByteLayout, Pieces, RowIndices, invalid};
use crate::memory::{DeviceBuffer, DeviceView, DeviceViewMut, Elements, PinnedBuffer, Registered};
use crate::order::{Region, Tracker, Use};

/// One side of a copy, valid for `'a`. Users can't name it, which seals the traits that return it.
#[allow(missing_debug_implementations, reason = "it is not exported")]
pub struct Endpoint<'a> {
    /// Of the first element; 0 for pieces.
    pub(super) address: usize,
    pub(crate) len: usize,
    /// From its lowest address to its highest; for slices, their offsets.
    pub(super) span: Range<usize>,
    form: Form<'a>,
    pub(crate) on_device: bool,
    /// `None` for host memory that is not lent.
    tracker: Option<&'a Tracker>,
    /// The type that it holds, and the one that a copy takes it for.
    pub(super) converted: Option<[ElementType; 2]>,
}

enum Form<'a> {
    Flat,
    Strided(&'a ByteLayout),
    Array(Box<ByteLayout>),
    Pieces(Arc<Pieces>),
    /// Pieces with a shape, whose layout counts in their offsets.
    Rows(Arc<Pieces>, Box<ByteLayout>),
}

impl<'a> Endpoint<'a> {
    fn flat<T>(address: usize, len: usize) -> Self {
        let span = address..address + len * size_of::<T>();
        Self {
            address,
            len,
            span,
            form: Form::Flat,
            on_device: false,
            tracker: None,
            converted: None,
        }
    }

    pub(super) fn reading<T>(slice: &'a [T]) -> Self {
        Self::flat::<T>(slice.as_ptr().expose_provenance(), slice.len())
    }

    pub(crate) fn writing<T>(slice: &'a mut [T]) -> Self {
        Self::flat::<T>(slice.as_mut_ptr().expose_provenance(), slice.len())
    }

    pub(super) fn on_device<T>(Elements { region, len, .. }: Elements<'a, T>) -> Self {
        Self { on_device: true, ..Self::lent::<T>(region.tracker, region.address, len) }
    }

    pub(super) fn lent<T>(tracker: &'a Tracker, address: usize, len: usize) -> Self {
        Self { tracker: Some(tracker), ..Self::flat::<T>(address, len) }
    }

    pub(super) fn scattered(pieces: Arc<Pieces>, len: usize) -> Self {
        let (span, form) = (0..pieces.bytes(), Form::Pieces(pieces));
        Self { len, span, form, ..Self::flat::<()>(0, 0) }
    }

    /// Host memory with its first element at `address`. The layout starts at its lowest byte.
    pub(crate) fn array(address: usize, layout: ByteLayout) -> Self {
        let (len, start) = (layout.len(), address.wrapping_sub(layout.offset));
        let (span, form) = (start..start + layout.span().end, Form::Array(Box::new(layout)));
        Self { len, span, form, ..Self::flat::<()>(address, 0) }
    }

    /// The elements that a layout picks from this memory.
    #[inline]
    pub(crate) fn laid_out(self, layout: &'a ByteLayout) -> Result<Self> {
        if self.converted.is_some() {
            return Err(invalid(format_args!(
                "this memory is converted; lay the layout over the memory itself, and convert that"
            )));
        } else if !matches!(self.form, Form::Flat) {
            return Err(invalid(format_args!(
                "this memory has a shape of its own or is in pieces; lay the layout over flat memory, such as a slice or PitchedBuffer::padded"
            )));
        }
        let Range { start, end } = layout.span_within(self.span.len())?;
        Ok(Self {
            address: self.address.wrapping_add(layout.offset),
            len: layout.len(),
            span: self.address + start..self.address + end,
            form: Form::Strided(layout),
            ..self
        })
    }

    /// It holds elements of type `S`, and a copy takes them for `T`.
    pub(super) fn converted<S: Convertible, T: Convertible>(self) -> Result<Self> {
        if self.converted.is_some() {
            return Err(invalid(format_args!("this memory is converted already; convert it once")));
        }
        byte_size::<T>(self.len)?;
        Ok(Self { converted: (S::TYPE != T::TYPE).then_some([S::TYPE, T::TYPE]), ..self })
    }

    /// Some rows of memory that is laid out. The whole table counts as used.
    pub(super) fn take_rows(self, indices: &Arc<RowIndices>) -> Result<Self> {
        let Some(&table) = self.layout().filter(|_| !self.on_device) else {
            return Err(invalid(format_args!(
                "rows are taken by index only from host memory; gather on the device with a kernel"
            )));
        };
        let (mut row, mut first_row) = (table, Block::flat(self.address, 0, 0));
        row.shape[0] = 1;
        first_row.join([Some(&row), None])?;
        let packed = Box::new(table.packed_rows(indices.rows().len())?);
        let pieces = Pieces::of_rows(&first_row, table.strides[0], indices.clone());
        Ok(Self {
            address: 0,
            len: packed.len(),
            form: Form::Rows(Arc::new(pieces), packed),
            ..self
        })
    }

    /// Stands for memory yet to be chosen, which holds its elements in row-major order.
    pub(crate) fn packed(&self) -> Self {
        Self { len: self.len, ..Self::flat::<()>(0, 0) }
    }

    #[inline]
    pub(super) fn layout(&self) -> Option<&ByteLayout> {
        match &self.form {
            Form::Strided(layout) => Some(layout),
            Form::Array(layout) | Form::Rows(_, layout) => Some(layout),
            Form::Flat | Form::Pieces(_) => None,
        }
    }

    pub(super) fn pieces(&self) -> Option<&Arc<Pieces>> {
        if let Form::Pieces(pieces) | Form::Rows(pieces, _) = &self.form {
            Some(pieces)
        } else {
            None
        }
    }

    /// The extent of the first axis, if it has one.
    pub(crate) fn rows(&self) -> Option<usize> {
        self.layout()?.shape.first().copied()
    }

    pub(crate) fn is_tracked(&self) -> bool {
        self.tracker.is_some()
    }

    /// The gaps between strided elements count as used too.
    #[inline]
    pub(super) fn used(&self, access: Access) -> Option<Use<'a>> {
        let region =
            Region { tracker: self.tracker?, address: self.span.start, bytes: self.span.len() };
        Some(region.used(access))
    }
}

/// Memory that a copy can read: a reference to a slice, an array, a `Vec`, a boxed slice, a
/// `PinnedBuffer`, a `Registered`, a `DeviceBuffer` or a `PitchedBuffer`; a view; a `Lent`; a
/// [`Strided`](crate::Strided) or a [`Gather`](crate::Gather), or a reference to one; a
/// [`Converted`](crate::Converted) or an [`IndexedRows`](crate::IndexedRows). With the feature
/// `ndarray`, its views and references to its arrays too.
///
/// Host memory stays borrowed for `'host`. Device memory is borrowed only for the call. The trait is sealed.
pub trait Source<'host, T: Pod> {
    #[doc(hidden)]
    fn endpoint(&self) -> Result<Endpoint<'_>>;
}

/// Memory that a copy can write: a mutable reference to what a [`Source`] refers to, an exclusive
/// view, a `Lent`, or a [`Strided`](crate::Strided) or a [`Scatter`](crate::Scatter), by value or by
/// mutable reference; or a [`Converted`](crate::Converted) or an [`IndexedRows`](crate::IndexedRows).
///
/// Host memory stays borrowed for `'host`. Device memory is borrowed only for the call. The trait is sealed.
pub trait Destination<'host, T: Pod> {
    #[doc(hidden)]
    fn endpoint(&mut self) -> Result<Endpoint<'_>>;
}

macro_rules! host_endpoints {
    ($($owner:ty $(where [$($more:tt)*])?),*) => {$(
        impl<'host, 'borrow: 'host, T: Pod $(, $($more)*)?> Source<'host, T> for &'borrow $owner {
            fn endpoint(&self) -> Result<Endpoint<'_>> {
                Ok(Endpoint::reading(&self[..]))
            }
        }

        impl<'host, 'borrow: 'host, T: Pod $(, $($more)*)?> Destination<'host, T> for &'borrow mut $owner {
            fn endpoint(&mut self) -> Result<Endpoint<'_>> {
                Ok(Endpoint::writing(&mut self[..]))
            }
        }
    )*};
}
host_endpoints!([T], [T; N] where [const N: usize], Vec<T>, Box<[T]>, PinnedBuffer<T>, Registered<T, B> where [B]);

impl<'host, 'borrow: 'host, T: Pod> Source<'host, T> for &'borrow mut [T] {
    fn endpoint(&self) -> Result<Endpoint<'_>> {
        Ok(Endpoint::reading(self))
    }
}

macro_rules! device_endpoints {
    ($side:ident($receiver:ty): $($memory:ty),*) => {$(
        impl<T: Pod> $side<'_, T> for $memory {
            fn endpoint(self: $receiver) -> Result<Endpoint<'_>> {
                Ok(Endpoint::on_device(self.elements()))
            }
        }
    )*};
}
device_endpoints!(Source(&Self): &DeviceBuffer<T>, DeviceView<'_, T>, &DeviceView<'_, T>, &DeviceViewMut<'_, T>);
device_endpoints!(Destination(&mut Self): &mut DeviceBuffer<T>, DeviceViewMut<'_, T>, &mut DeviceViewMut<'_, T>);
