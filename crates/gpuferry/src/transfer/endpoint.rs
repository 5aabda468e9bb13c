//! What a copy can read and write.
#![forbid(unsafe_code)]

use bytemuck::Pod;

use crate::backend::Access;
use crate::memory::{DeviceBuffer, DeviceView, DeviceViewMut, Elements, PinnedBuffer, Registered};
use crate::order::{Region, Tracker, Use};

/// One side of a copy, valid for `'a`. Users can't name it, which seals the traits that return it.
#[allow(missing_debug_implementations, reason = "it is not exported")]
pub struct Endpoint<'a> {
    pub(super) address: usize,
    pub(super) len: usize,
    pub(super) bytes: usize,
    pub(super) on_device: bool,
    /// `None` for host memory that is not lent.
    tracker: Option<&'a Tracker>,
}

impl<'a> Endpoint<'a> {
    fn reading<T>(slice: &'a [T]) -> Self {
        Self {
            address: slice.as_ptr().expose_provenance(),
            len: slice.len(),
            bytes: size_of_val(slice),
            on_device: false,
            tracker: None,
        }
    }

    pub(crate) fn writing<T>(slice: &'a mut [T]) -> Self {
        let (len, bytes) = (slice.len(), size_of_val(slice));
        Self {
            address: slice.as_mut_ptr().expose_provenance(),
            len,
            bytes,
            on_device: false,
            tracker: None,
        }
    }

    fn on_device<T>(Elements { region, len, .. }: Elements<'a, T>) -> Self {
        Self { on_device: true, ..Self::lent(region, len) }
    }

    pub(super) fn lent(Region { tracker, address, bytes }: Region<'a>, len: usize) -> Self {
        Self { address, len, bytes, on_device: false, tracker: Some(tracker) }
    }

    pub(super) fn used(&self, access: Access) -> Option<Use<'a>> {
        self.tracker.map(|tracker| {
            Region { tracker, address: self.address, bytes: self.bytes }.used(access)
        })
    }
}

/// Memory that a copy can read: a reference to a slice, an array, a `Vec`, a boxed slice, a
/// `PinnedBuffer`, a `Registered` or a `DeviceBuffer`; a view; or a `Lent`.
///
/// Host memory stays borrowed for `'host`. Device memory is borrowed only for the call.
pub trait Source<'host, T: Pod> {
    #[doc(hidden)]
    fn endpoint(&self) -> Endpoint<'_>;
}

/// Memory that a copy can write: a mutable reference to what a [`Source`] refers to, an exclusive
/// view, or a `Lent`.
///
/// Host memory stays borrowed for `'host`. Device memory is borrowed only for the call.
pub trait Destination<'host, T: Pod> {
    #[doc(hidden)]
    fn endpoint(&mut self) -> Endpoint<'_>;
}

macro_rules! host_endpoints {
    ($($owner:ty $(where [$($more:tt)*])?),*) => {$(
        impl<'host, 'borrow: 'host, T: Pod $(, $($more)*)?> Source<'host, T> for &'borrow $owner {
            fn endpoint(&self) -> Endpoint<'_> {
                Endpoint::reading(&self[..])
            }
        }

        impl<'host, 'borrow: 'host, T: Pod $(, $($more)*)?> Destination<'host, T> for &'borrow mut $owner {
            fn endpoint(&mut self) -> Endpoint<'_> {
                Endpoint::writing(&mut self[..])
            }
        }
    )*};
}
host_endpoints!([T], [T; N] where [const N: usize], Vec<T>, Box<[T]>, PinnedBuffer<T>, Registered<T, B> where [B]);

impl<'host, 'borrow: 'host, T: Pod> Source<'host, T> for &'borrow mut [T] {
    fn endpoint(&self) -> Endpoint<'_> {
        Endpoint::reading(self)
    }
}

macro_rules! device_endpoints {
    ($side:ident($receiver:ty): $($memory:ty),*) => {$(
        impl<T: Pod> $side<'_, T> for $memory {
            fn endpoint(self: $receiver) -> Endpoint<'_> {
                Endpoint::on_device(self.elements())
            }
        }
    )*};
}
device_endpoints!(Source(&Self): &DeviceBuffer<T>, DeviceView<'_, T>, &DeviceView<'_, T>, &DeviceViewMut<'_, T>);
device_endpoints!(Destination(&mut Self): &mut DeviceBuffer<T>, DeviceViewMut<'_, T>, &mut DeviceViewMut<'_, T>);
