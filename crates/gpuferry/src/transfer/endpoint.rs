//! What a copy can read and write.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use crate::backend::Access;
use crate::error::{Error, Result};
use crate::layout::{ByteLayout, Pieces};
use crate::memory::{DeviceBuffer, DeviceView, DeviceViewMut, Elements, PinnedBuffer, Registered};
use crate::order::{Region, Tracker, Use};

/// One side of a copy, valid for `'a`. Users can't name it, which seals the traits that return it.
#[allow(missing_debug_implementations, reason = "it is not exported")]
pub struct Endpoint<'a> {
    /// Of the first element; 0 for pieces.
    pub(super) address: usize,
    pub(crate) len: usize,
    element_bytes: usize,
    pub(super) form: Form,
    pub(crate) on_device: bool,
    /// `None` for host memory that is not lent.
    tracker: Option<&'a Tracker>,
}

pub(super) enum Form {
    Flat,
    Strided(ByteLayout),
    Pieces(Arc<Pieces>),
}

impl Form {
    pub(super) fn pieces(&self) -> Option<&Arc<Pieces>> {
        if let Self::Pieces(pieces) = self { Some(pieces) } else { None }
    }
}

impl<'a> Endpoint<'a> {
    fn flat<T>(address: usize, len: usize) -> Self {
        let element_bytes = size_of::<T>();
        Self { address, len, element_bytes, form: Form::Flat, on_device: false, tracker: None }
    }

    fn reading<T>(slice: &'a [T]) -> Self {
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

    pub(super) fn scattered<T>(pieces: Arc<Pieces>, len: usize) -> Self {
        Self { form: Form::Pieces(pieces), ..Self::flat::<T>(0, len) }
    }

    /// Host memory with its first element at `address`.
    pub(super) fn strided(address: usize, layout: ByteLayout) -> Self {
        let (len, element_bytes, form) =
            (layout.len(), layout.element_bytes, Form::Strided(layout));
        Self { address, len, element_bytes, form, on_device: false, tracker: None }
    }

    /// The elements that a layout picks from this memory.
    pub(crate) fn laid_out(self, layout: &ByteLayout) -> Result<Self> {
        if !matches!(self.form, Form::Flat) {
            let problem = "this memory has a shape of its own; crop that, or lay the layout over flat memory such as PitchedBuffer::padded";
            return Err(Error::InvalidLayout { problem: problem.into() });
        }
        layout.check_fits(self.bytes())?;
        let first = Self::strided(self.address.wrapping_add(layout.offset), *layout);
        Ok(Self { on_device: self.on_device, tracker: self.tracker, ..first })
    }

    /// Its elements in row-major order, from address 0 on: a stand-in for memory yet to be chosen.
    pub(crate) fn packed(&self) -> Self {
        Self { address: 0, form: Form::Flat, tracker: None, ..*self }
    }

    /// The extent of the first axis, if it has one.
    pub(crate) fn rows(&self) -> Option<usize> {
        if let Form::Strided(layout) = &self.form { layout.shape.first().copied() } else { None }
    }

    pub(crate) fn is_tracked(&self) -> bool {
        self.tracker.is_some()
    }

    pub(super) fn bytes(&self) -> usize {
        self.len.saturating_mul(self.element_bytes)
    }

    /// The gaps between strided elements count as used too.
    pub(super) fn used(&self, access: Access) -> Option<Use<'a>> {
        let (tracker, (first, Range { start, end })) = (
            self.tracker?,
            match &self.form {
                Form::Strided(layout) => (layout.offset, layout.span()),
                _ => (0, 0..self.bytes()),
            },
        );
        let address = self.address.wrapping_sub(first) + start;
        Some(Region { tracker, address, bytes: end - start }.used(access))
    }
}

/// Memory that a copy can read: a reference to a slice, an array, a `Vec`, a boxed slice, a
/// `PinnedBuffer`, a `Registered`, a `DeviceBuffer` or a `PitchedBuffer`; a view; a `Lent`; a
/// [`Strided`](crate::Strided); or a [`Gather`](crate::Gather). With the feature `ndarray`, its views
/// and references to its arrays too.
///
/// Host memory stays borrowed for `'host`. Device memory is borrowed only for the call.
pub trait Source<'host, T: Pod> {
    #[doc(hidden)]
    fn endpoint(&self) -> Result<Endpoint<'_>>;
}

/// Memory that a copy can write: a mutable reference to what a [`Source`] refers to, an exclusive
/// view, a `Lent`, a [`Strided`](crate::Strided), or a [`Scatter`](crate::Scatter).
///
/// Host memory stays borrowed for `'host`. Device memory is borrowed only for the call.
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
