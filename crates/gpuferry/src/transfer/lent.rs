//! Host memory that a scope orders at run time.
#![forbid(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};
use std::rc::Rc;

use bytemuck::Pod;

use super::{Destination, Endpoint, Source};
use crate::backend::SharedBackend;
use crate::error::Result;
use crate::layout::ranges;
use crate::order::Tracker;

/// Host memory that copies may both read and write, from [`Scope::lend`](crate::Scope::lend).
///
/// It is a source and a destination. Copies that conflict on it run in the order of the calls,
/// on any streams. The host can't see the elements until the scope has ended.
#[derive(Clone)]
pub struct Lent<'host, T> {
    /// Clones and parts stay on one thread, so their copies are queued one after another.
    tracker: Rc<Tracker>,
    address: usize,
    len: usize,
    borrow: PhantomData<&'host mut [T]>,
}

impl<'host, T: Pod> Lent<'host, T> {
    pub(crate) fn new(backend: &SharedBackend, memory: &'host mut [T]) -> Self {
        let Endpoint { address, len, .. } = Endpoint::writing(memory);
        Self { tracker: Rc::new(Tracker::new(backend.clone())), address, len, borrow: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Some of the elements, or [`Error::OutOfBounds`](crate::Error::OutOfBounds).
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        ranges::within(range, self.len).map(|range| self.part(range))
    }

    /// The elements before `middle`, and the rest.
    pub fn split_at(&self, middle: usize) -> Result<(Self, Self)> {
        Ok((self.slice(..middle)?, self.slice(middle..)?))
    }

    /// Consecutive parts of `chunk_len` elements; the last may be shorter.
    pub fn chunks(
        &self,
        chunk_len: usize,
    ) -> Result<impl ExactSizeIterator<Item = Self> + use<'host, T>> {
        let whole = self.clone();
        Ok(ranges::chunks(self.len, chunk_len)?.map(move |range| whole.part(range)))
    }

    fn part(&self, range: Range<usize>) -> Self {
        Self {
            address: self.address + range.start * size_of::<T>(),
            len: range.len(),
            ..self.clone()
        }
    }

    fn as_endpoint(&self) -> Result<Endpoint<'_>> {
        Ok(Endpoint::lent::<T>(&self.tracker, self.address, self.len))
    }
}

macro_rules! lent_endpoints {
    ($($memory:ty),*) => {$(
        impl<'host, 'lent: 'host, T: Pod> Source<'host, T> for $memory {
            fn endpoint(&self) -> Result<Endpoint<'_>> {
                self.as_endpoint()
            }
        }

        impl<'host, 'lent: 'host, T: Pod> Destination<'host, T> for $memory {
            fn endpoint(&mut self) -> Result<Endpoint<'_>> {
                self.as_endpoint()
            }
        }
    )*};
}
lent_endpoints!(Lent<'lent, T>, &Lent<'lent, T>);

impl<T> fmt::Debug for Lent<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lent<{}>({})", std::any::type_name::<T>(), self.len)
    }
}
