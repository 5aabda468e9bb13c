//! Many host slices as one side of a copy.
#![forbid(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::endpoint::{Destination, Endpoint, Source};
use crate::error::Result;
use crate::layout::Pieces;

/// An iterator may promise any number of slices, and they may all be empty.
const MOST_RESERVED: usize = 1 << 20;

/// Host slices that a copy reads one after another, as if they were one array.
///
/// ```
/// use gpuferry::{Gather, Scatter};
///
/// # let stream = gpuferry::Device::auto()?.stream()?;
/// let on_gpu = stream.upload(Gather::new(&[vec![1, 2, 3], vec![], vec![4]]))?;
/// let mut pairs = [[0; 2]; 2];
/// stream.copy(&on_gpu, Scatter::new(&mut pairs))?;
/// assert_eq!(pairs, [[1, 2], [3, 4]]);
/// # Ok::<(), gpuferry::Error>(())
/// ```
#[derive(Clone)]
pub struct Gather<'a, T> {
    slices: Slices,
    borrow: PhantomData<&'a [T]>,
}

/// Host slices that a copy fills one after another. See [`Gather`].
pub struct Scatter<'a, T> {
    slices: Slices,
    borrow: PhantomData<&'a mut [T]>,
}

#[derive(Clone)]
pub(super) struct Slices {
    pieces: Arc<Pieces>,
    len: usize,
}

impl Slices {
    pub(super) fn new<T>(slices: impl Iterator<Item = *const [T]>) -> Self {
        let (mut pieces, mut len) =
            (Pieces::with_capacity(slices.size_hint().0.min(MOST_RESERVED)), 0usize);
        for slice in slices {
            pieces.push(slice.expose_provenance(), slice.len() * size_of::<T>());
            len = len.saturating_add(slice.len());
        }
        Self { pieces: Arc::new(pieces), len }
    }

    /// The caller chooses a lifetime for which the slices are borrowed.
    pub(super) fn endpoint<'a>(&self) -> Endpoint<'a> {
        Endpoint::scattered(self.pieces.clone(), self.len)
    }
}

impl<'a, T: Pod> Gather<'a, T> {
    /// Takes references to slices, arrays, `Vec`s or pinned buffers, of any lengths.
    pub fn new<S: AsRef<[T]> + ?Sized + 'a>(slices: impl IntoIterator<Item = &'a S>) -> Self {
        let slices = slices.into_iter().map(|slice| std::ptr::from_ref(slice.as_ref()));
        Self { slices: Slices::new(slices), borrow: PhantomData }
    }
}

impl<'a, T: Pod> Scatter<'a, T> {
    /// Takes mutable references to slices, arrays, `Vec`s or pinned buffers, of any lengths.
    pub fn new<S: AsMut<[T]> + ?Sized + 'a>(slices: impl IntoIterator<Item = &'a mut S>) -> Self {
        let slices =
            slices.into_iter().map(|slice| std::ptr::from_mut(slice.as_mut()).cast_const());
        Self { slices: Slices::new(slices), borrow: PhantomData }
    }
}

macro_rules! scattered {
    ($($name:ident: $side:ident($receiver:ty) for $reference:ty),*) => {$(
        impl<T> $name<'_, T> {
            /// The number of elements in all slices together.
            pub fn len(&self) -> usize {
                self.slices.len
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }
        }

        impl<'host, 'borrow: 'host, T: Pod> $side<'host, T> for $name<'borrow, T> {
            fn endpoint(self: $receiver) -> Result<Endpoint<'_>> {
                Ok(self.slices.endpoint())
            }
        }

        impl<'host, 'borrow: 'host, T: Pod> $side<'host, T> for $reference {
            fn endpoint(self: $receiver) -> Result<Endpoint<'_>> {
                $side::<'host, T>::endpoint(*self)
            }
        }

        impl<T> fmt::Debug for $name<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}<{}>({})", stringify!($name), std::any::type_name::<T>(), self.len())
            }
        }
    )*};
}
scattered!(
    Gather: Source(&Self) for &'borrow Gather<'_, T>,
    Scatter: Destination(&mut Self) for &'borrow mut Scatter<'_, T>
);
