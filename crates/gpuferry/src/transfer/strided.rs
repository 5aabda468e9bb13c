//! Memory with a layout.
#![forbid(unsafe_code)]

use std::ops::Range;

use bytemuck::Pod;

use super::endpoint::{Destination, Endpoint, Source};
use crate::error::Result;
use crate::layout::Layout;
use crate::memory::{DeviceView, DeviceViewMut, PitchedBuffer};

/// Host or device memory with a [`Layout`], from [`Layout::over`].
///
/// It is a [`Source`] or a [`Destination`] if its memory is. A copy touches its elements alone, and
/// none of the gaps. If the other side has a shape too, the shapes must be equal but for axes of one
/// element. Otherwise that side holds the elements in row-major order.
#[derive(Clone, Copy, Debug)]
pub struct Strided<M, T> {
    pub(super) memory: M,
    pub(super) layout: Layout<T>,
}

impl<T> Layout<T> {
    /// Lays this over flat memory: a reference to a slice or a buffer, a view, or a
    /// [`Lent`](crate::Lent); or for a future, over owned memory. The copy checks that it fits.
    pub fn over<M>(self, memory: M) -> Strided<M, T> {
        Strided { memory, layout: self }
    }
}

impl<M, T> Strided<M, T> {
    /// Where its elements lie.
    pub fn layout(&self) -> Layout<T> {
        self.layout
    }

    /// The memory that it was laid over.
    pub fn into_inner(self) -> M {
        self.memory
    }
}

impl<'host, T: Pod, M: Source<'host, T>> Source<'host, T> for Strided<M, T> {
    fn endpoint(&self) -> Result<Endpoint<'_>> {
        self.memory.endpoint()?.laid_out(&self.layout.bytes)
    }
}

impl<'host, T: Pod, M: Destination<'host, T>> Destination<'host, T> for Strided<M, T> {
    fn endpoint(&mut self) -> Result<Endpoint<'_>> {
        self.layout.bytes.check_disjoint()?;
        self.memory.endpoint()?.laid_out(&self.layout.bytes)
    }
}

impl<'host, 'borrow: 'host, T: Pod, M: Source<'host, T>> Source<'host, T>
    for &'borrow Strided<M, T>
{
    fn endpoint(&self) -> Result<Endpoint<'_>> {
        Source::endpoint(*self)
    }
}

impl<'host, 'borrow: 'host, T: Pod, M: Destination<'host, T>> Destination<'host, T>
    for &'borrow mut Strided<M, T>
{
    fn endpoint(&mut self) -> Result<Endpoint<'_>> {
        Destination::endpoint(*self)
    }
}

impl<T: Pod> PitchedBuffer<T> {
    /// The box with this range of indices on each axis, to copy from.
    pub fn crop(
        &self,
        ranges: impl AsRef<[Range<usize>]>,
    ) -> Result<Strided<DeviceView<'_, T>, T>> {
        Ok(self.layout().crop(ranges)?.over(self.padded()))
    }

    /// The exclusive form of [`crop`](Self::crop), to copy to.
    pub fn crop_mut(
        &mut self,
        ranges: impl AsRef<[Range<usize>]>,
    ) -> Result<Strided<DeviceViewMut<'_, T>, T>> {
        Ok(self.layout().crop(ranges)?.over(self.padded_mut()))
    }
}

impl<T: Pod> Source<'_, T> for &PitchedBuffer<T> {
    fn endpoint(&self) -> Result<Endpoint<'_>> {
        Endpoint::on_device(self.padded().0).laid_out(&self.layout.bytes)
    }
}

impl<T: Pod> Destination<'_, T> for &mut PitchedBuffer<T> {
    fn endpoint(&mut self) -> Result<Endpoint<'_>> {
        Endpoint::on_device(self.padded().0).laid_out(&self.layout.bytes)
    }
}
