//! Host memory that is registered with the driver.

use crate::backend::{Access, SharedBackend, callback};
use crate::error::Result;
use crate::host::dma_pages::{self, DmaPages};
use crate::host::pages::Pages;
use crate::info::DeviceKind;

/// Dropping it unregisters the range, which may wait for the whole device, and then drops its owner.
pub(crate) struct PinnedRange {
    address: usize,
    len: usize,
    backend: SharedBackend,
    owner: Option<Box<dyn Send + Sync>>,
}

impl PinnedRange {
    /// New zeroed pages. The driver would fault them in one at a time, so `threads` touch them first.
    pub(crate) fn allocate(backend: &SharedBackend, bytes: usize, threads: usize) -> Result<Self> {
        let mut pages = Pages::new(bytes)?;
        pages.touch(threads);
        let address = pages.as_ptr().expose_provenance();
        // The CPU device reads through the page tables, so a fork may share its pages.
        let owner: Box<dyn Send + Sync> = match backend.info().kind {
            DeviceKind::Cuda => Box::new(DmaPages::new(pages)),
            _ => Box::new(pages),
        };
        // SAFETY: the pages are writable, and stay mapped until they are dropped.
        unsafe { Self::register(backend, address, bytes, Access::Write, owner) }
    }

    /// # Safety
    /// The range allows `access`, and stays mapped until `owner` is dropped.
    pub(super) unsafe fn register(
        backend: &SharedBackend,
        address: usize,
        len: usize,
        access: Access,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        // SAFETY: the caller's promise, and `drop` unregisters before it drops the owner.
        unsafe { backend.register(address, len, access) }?;
        Ok(Self { address, len, backend: backend.clone(), owner: Some(Box::new(owner)) })
    }

    /// Whether a forked child gets the contents of a range from `allocate`, or zeros as at first.
    pub(super) fn set_inherited(&self, is_inherited: bool) {
        dma_pages::set_inherited(self.address, self.len, is_inherited);
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

impl Drop for PinnedRange {
    fn drop(&mut self) {
        let (backend, address, owner) = (self.backend.clone(), self.address, self.owner.take());
        callback::tear_down(move || {
            backend.unregister(address);
            drop(owner);
        });
    }
}
