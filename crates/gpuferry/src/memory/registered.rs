//! A user's own buffer, pinned where it is.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::Pod;

use super::pinned_pool::{PinnedPool, Registration};
use super::stable_box::{BufferReference, StableBox};
use crate::backend::{Access, callback};
use crate::error::{HandoverError, Result};
use crate::order::PendingReleases;

/// A buffer of yours, such as a `Vec<T>`, whose memory is pinned. It derefs to a slice, and serves
/// wherever a [`PinnedBuffer`](crate::PinnedBuffer) does. See [`Device::register`](crate::Device::register).
///
/// Unpinning waits for the whole GPU, so dropping this leaves the buffer with the pinned pool, which
/// drops it when the budget needs its room or on [`Device::trim`](crate::Device::trim).
pub struct Registered<T, B = Vec<T>> {
    address: usize,
    len: usize,
    /// `None` if there was nothing to pin.
    registration: Option<Arc<Registration>>,
    buffer: StableBox<B>,
    element: PhantomData<T>,
}

impl<T: Pod, B: AsMut<[T]> + Send + 'static> Registered<T, B> {
    /// After a success, the caller drops its clone of `buffer` unused.
    pub(crate) fn new(
        pool: &Arc<PinnedPool>,
        releases: &Arc<PendingReleases>,
        buffer: &StableBox<B>,
    ) -> Result<Self> {
        let (memory, len) = buffer.with(|buffer| {
            let elements = buffer.as_mut();
            let len = elements.len();
            (bytes_of(&raw mut *elements), len)
        });
        // SAFETY: the memory is borrowed exclusively from the boxed buffer, which is taken back
        // only after the registration has ended.
        let registration = unsafe {
            pool.register(memory, Access::Write, || BufferReference::new(buffer.clone(), releases))
        }?;
        let (address, buffer) = (memory.expose_provenance(), buffer.clone());
        Ok(Self { address, len, registration, buffer, element: PhantomData })
    }
}

impl<T, B> Registered<T, B> {
    /// Unpins the buffer and gives it back. The driver waits for the whole GPU to do that.
    /// It fails only in a stream's callback, and then gives this back as it was.
    #[allow(clippy::result_large_err, reason = "the error holds `self`")]
    pub fn into_inner(mut self) -> Result<B, HandoverError<Self>> {
        if let Err(error) = callback::forbid() {
            return Err(HandoverError { error, buffer: Some(self) });
        }
        drop(self.registration.take());
        Ok(self.buffer.clone().take())
    }
}

/// The same memory, with the same rights.
pub(crate) fn bytes_of<T>(elements: *const [T]) -> *const [u8] {
    std::ptr::slice_from_raw_parts(elements.cast(), elements.len() * size_of::<T>())
}

impl<T: Pod, B> Deref for Registered<T, B> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: this is the slice that `new` borrowed, and the buffer is left alone while we live.
        unsafe { std::slice::from_raw_parts(self.address as *const T, self.len) }
    }
}

impl<T: Pod, B> DerefMut for Registered<T, B> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`; that borrow was exclusive, as `&mut self` is.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut T, self.len) }
    }
}

impl<T: Pod, B> AsRef<[T]> for Registered<T, B> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod, B> AsMut<[T]> for Registered<T, B> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T, B> Drop for Registered<T, B> {
    fn drop(&mut self) {
        self.registration
            .take()
            .and_then(Arc::into_inner)
            .into_iter()
            .for_each(Registration::abandon);
    }
}

impl<T, B> fmt::Debug for Registered<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Registered<{}>({})", std::any::type_name::<T>(), self.len)
    }
}
