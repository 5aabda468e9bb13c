//! Owned pinned memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;

use super::pinned_pool::{PinnedPool, Recycled};
use super::pinned_range::PinnedRange;
use crate::error::{Result, byte_size};
use crate::host::pages::PAGE;

/// An array in page-locked host memory, which the GPU copies with no help from the CPU.
///
/// It comes from [`Device::pinned_zeros`](crate::Device::pinned_zeros) and derefs to a slice. Any
/// part of that slice is recognised as pinned. Dropping it returns the memory to a pool.
pub struct PinnedBuffer<T> {
    /// `None` if empty.
    block: Option<PinnedRange>,
    len: usize,
    pool: Arc<PinnedPool>,
    element: PhantomData<T>,
}

impl<T: Pod> PinnedBuffer<T> {
    pub(crate) fn new(pool: &Arc<PinnedPool>, len: usize, recycled: Recycled) -> Result<Self> {
        const { assert!(align_of::<T>() <= PAGE, "pinned memory is aligned to 4096 bytes at most") };
        let bytes = byte_size::<T>(len)?;
        let block = (bytes > 0).then(|| pool.take(bytes, recycled)).transpose()?;
        Ok(Self::in_block(block, len, pool))
    }

    /// From an idle block, whose contents stay as they are.
    pub(crate) fn reused(pool: &Arc<PinnedPool>, len: usize) -> Option<Self> {
        const { assert!(align_of::<T>() <= PAGE, "pinned memory is aligned to 4096 bytes at most") };
        let block = Some(pool.reuse(byte_size::<T>(len).ok()?)?);
        Some(Self::in_block(block, len, pool))
    }

    fn in_block(block: Option<PinnedRange>, len: usize, pool: &Arc<PinnedPool>) -> Self {
        block.iter().for_each(|block| block.set_inherited(true));
        Self { block, len, pool: pool.clone(), element: PhantomData }
    }

    /// Spares forks the copy of this buffer. A child that is forked from now on may find zeros in it.
    pub fn skip_at_fork(&mut self) {
        self.block.iter().for_each(|block| block.set_inherited(false));
    }

    fn start(&self) -> *mut T {
        self.block.as_ref().map_or(NonNull::dangling().as_ptr(), |block| block.as_ptr().cast())
    }
}

impl<T: Pod> Deref for PinnedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the block is aligned, initialised and holds `len` elements, any bytes are a valid
        // `T`, and a copy that writes it holds an exclusive borrow until it has ended.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T: Pod> DerefMut for PinnedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and every copy holds a borrow, which `&mut self` rules out.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl<T: Pod> AsRef<[T]> for PinnedBuffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> AsMut<[T]> for PinnedBuffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T> Drop for PinnedBuffer<T> {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            block.set_inherited(false);
            self.pool.give_back(block);
        }
    }
}

impl<T> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PinnedBuffer<{}>({})", std::any::type_name::<T>(), self.len)
    }
}
