//! Owned device memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;

use super::device_pool::{Allocation, DevicePool};
use super::view::{DeviceView, DeviceViewMut, Elements, exclusive_methods, shared_methods};
use crate::error::{Result, byte_size};

/// An array in device memory, from [`Device::zeros`](crate::Device::zeros),
/// [`Stream::upload`](crate::Stream::upload) or [`Device::foreign_buffer`](crate::Device::foreign_buffer).
///
/// It remembers the work that is pending on it, so any stream may use it: conflicting operations
/// run in the order of the calls. Dropping it doesn't wait; the memory is reused once that work
/// has ended.
pub struct DeviceBuffer<T> {
    allocation: Allocation,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> DeviceBuffer<T> {
    /// The caller overwrites it before a user can read it.
    pub(crate) fn unwritten(pool: &Arc<DevicePool>, len: usize) -> Result<Self> {
        Ok(Self { allocation: pool.allocate(byte_size::<T>(len)?)?, len, element: PhantomData })
    }

    pub(crate) fn empty(pool: &Arc<DevicePool>) -> Self {
        // SAFETY: it has no elements.
        unsafe { Self::adopted(pool, 0, 0, ()) }
    }

    /// # Safety
    /// The range is device memory, fit for `T`, until `owner` is dropped.
    pub(crate) unsafe fn adopted<O: Send + 'static>(
        pool: &Arc<DevicePool>,
        address: usize,
        len: usize,
        owner: O,
    ) -> Self {
        // Keeping one that has nothing to release would only fill the pool's lists.
        let owner = std::mem::needs_drop::<O>().then(|| Box::new(owner) as Box<dyn Send>);
        Self {
            allocation: pool.adopt(address, len * size_of::<T>(), owner),
            len,
            element: PhantomData,
        }
    }

    pub(crate) fn elements(&self) -> Elements<'_, T> {
        Elements::new(self.allocation.region(), self.len)
    }

    shared_methods!('_);
    exclusive_methods!();
}

impl<'a, T: Pod> From<&'a DeviceBuffer<T>> for DeviceView<'a, T> {
    fn from(buffer: &'a DeviceBuffer<T>) -> Self {
        buffer.as_view()
    }
}

impl<'a, T: Pod> From<&'a mut DeviceBuffer<T>> for DeviceViewMut<'a, T> {
    fn from(buffer: &'a mut DeviceBuffer<T>) -> Self {
        buffer.as_view_mut()
    }
}

impl<T: Pod> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.elements().debug("DeviceBuffer", f)
    }
}
