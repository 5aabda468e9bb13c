//! Memory that a future can own.
#![forbid(unsafe_code)]

use std::sync::Arc;

use bytemuck::Pod;

use super::endpoint::Endpoint;
use super::scattered::Slices;
use super::strided::Strided;
use crate::error::Result;
use crate::memory::{DeviceBuffer, PinnedBuffer, PitchedBuffer, Registered};

/// Memory that a [`CopyFuture`](crate::CopyFuture) can own and read: a `Vec`, a boxed slice, an
/// array, a `PinnedBuffer`, a `Registered`, a `DeviceBuffer`, a `PitchedBuffer`, a [`HostMemory`] or
/// a [`HostSlices`]; an `Arc` of one or of a slice, which others may read meanwhile; or a
/// [`Strided`], a [`Converted`](crate::Converted) or an [`IndexedRows`](crate::IndexedRows) of one.
/// With the feature `ndarray`, its owned arrays too. The trait is sealed.
pub trait OwnedSource<T: Pod>: Send + 'static {
    #[doc(hidden)]
    fn owned_source(&self) -> Result<Endpoint<'_>>;
}

/// Memory that a [`CopyFuture`](crate::CopyFuture) can own and write: any [`OwnedSource`] that is
/// not shared. The trait is sealed.
pub trait OwnedDestination<T: Pod>: Send + 'static {
    #[doc(hidden)]
    fn owned_destination(&mut self) -> Result<Endpoint<'_>>;
}

/// Makes a buffer of any other type a side of a future's copy, such as a memory map. It needs
/// `AsRef<[T]>` to be read, and `AsMut<[T]>` to be written.
#[derive(Clone, Debug)]
pub struct HostMemory<B>(pub B);

/// Buffers that a future's copy reads or fills one after another, as [`Gather`](crate::Gather) and
/// [`Scatter`](crate::Scatter) do with borrowed ones.
#[derive(Clone, Debug)]
pub struct HostSlices<B>(pub Vec<B>);

macro_rules! owned {
    ($([$($generics:tt)*] $owner:ty: $this:ident => $read:expr, $write:expr;)*) => {$(
        impl<T: Pod + Send, $($generics)*> OwnedSource<T> for $owner {
            fn owned_source(&self) -> Result<Endpoint<'_>> {
                let $this = self;
                $read
            }
        }

        impl<T: Pod + Send, $($generics)*> OwnedDestination<T> for $owner {
            fn owned_destination(&mut self) -> Result<Endpoint<'_>> {
                let $this = self;
                $write
            }
        }
    )*};
    (host: $([$($generics:tt)*] $owner:ty),*) => {
        owned!($([$($generics)*] $owner: this =>
            Ok(Endpoint::reading(&this[..])), Ok(Endpoint::writing(&mut this[..]));)*);
    };
}
owned!(host: [] [T], [const N: usize] [T; N], [] Vec<T>, [] Box<[T]>, [] PinnedBuffer<T>,
    [B: Send + 'static] Registered<T, B>);
owned! {
    [] DeviceBuffer<T>: this =>
        Ok(Endpoint::on_device(this.elements())), Ok(Endpoint::on_device(this.elements()));
    [] PitchedBuffer<T>: this =>
        Endpoint::on_device(this.padded().0).laid_out(&this.layout.bytes),
        Endpoint::on_device(this.padded().0).laid_out(&this.layout.bytes);
}

impl<T: Pod, M: OwnedSource<T> + Sync + ?Sized> OwnedSource<T> for Arc<M> {
    fn owned_source(&self) -> Result<Endpoint<'_>> {
        M::owned_source(self)
    }
}

impl<T: Pod, M: OwnedSource<T>> OwnedSource<T> for Strided<M, T> {
    fn owned_source(&self) -> Result<Endpoint<'_>> {
        self.memory.owned_source()?.laid_out(&self.layout.bytes)
    }
}

impl<T: Pod, M: OwnedDestination<T>> OwnedDestination<T> for Strided<M, T> {
    fn owned_destination(&mut self) -> Result<Endpoint<'_>> {
        self.layout.bytes.check_disjoint()?;
        self.memory.owned_destination()?.laid_out(&self.layout.bytes)
    }
}

impl<T: Pod, B: AsRef<[T]> + Send + 'static> OwnedSource<T> for HostMemory<B> {
    fn owned_source(&self) -> Result<Endpoint<'_>> {
        Ok(Endpoint::reading(self.0.as_ref()))
    }
}

impl<T: Pod, B: AsMut<[T]> + Send + 'static> OwnedDestination<T> for HostMemory<B> {
    fn owned_destination(&mut self) -> Result<Endpoint<'_>> {
        Ok(Endpoint::writing(self.0.as_mut()))
    }
}

impl<T: Pod, B: AsRef<[T]> + Send + 'static> OwnedSource<T> for HostSlices<B> {
    fn owned_source(&self) -> Result<Endpoint<'_>> {
        Ok(Slices::new(self.0.iter().map(|each| std::ptr::from_ref(each.as_ref()))).endpoint())
    }
}

impl<T: Pod, B: AsMut<[T]> + Send + 'static> OwnedDestination<T> for HostSlices<B> {
    fn owned_destination(&mut self) -> Result<Endpoint<'_>> {
        let slices = self.0.iter_mut().map(|each| std::ptr::from_mut(each.as_mut()).cast_const());
        Ok(Slices::new(slices).endpoint())
    }
}
