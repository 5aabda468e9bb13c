//! Hands out device memory, and takes it back once the work on it has ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::backend::{SharedBackend, callback};
use crate::error::{Error, Result};
use crate::order::{Deferred, Fence, Region, Tracker};

pub(crate) struct DevicePool {
    backend: SharedBackend,
    deferred: Deferred,
    /// Unloading may wait for the whole device, so only calls that may do so anyway collect these.
    pub(crate) dropped_code: Deferred,
    bytes_in_use: Arc<AtomicUsize>,
}

/// Device memory, which may hold anything. Dropping it never waits.
pub(crate) struct Allocation {
    address: usize,
    bytes: usize,
    /// Dropping it releases the memory. `None` if there is nothing to release.
    owner: Option<Box<dyn Send + Sync>>,
    tracker: Tracker,
    pool: Arc<DevicePool>,
}

/// Frees at once when dropped, so it leaves an [`Allocation`] only for [`Deferred`].
struct Memory {
    address: usize,
    bytes: usize,
    backend: SharedBackend,
    bytes_in_use: Arc<AtomicUsize>,
}

impl DevicePool {
    pub(crate) fn new(backend: SharedBackend) -> Arc<Self> {
        Arc::new(Self {
            backend,
            deferred: Deferred::default(),
            dropped_code: Deferred::default(),
            bytes_in_use: Arc::default(),
        })
    }

    pub(crate) fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Allocation> {
        callback::forbid()?;
        let memory = (bytes > 0).then(|| self.obtain(bytes)).transpose()?;
        let address = memory.as_ref().map_or(0, |memory| memory.address);
        Ok(self.adopt(address, bytes, memory.map(|memory| Box::new(memory) as _)))
    }

    /// The range is device memory until `owner` is dropped.
    pub(super) fn adopt(
        self: &Arc<Self>,
        address: usize,
        bytes: usize,
        owner: Option<Box<dyn Send + Sync>>,
    ) -> Allocation {
        Allocation {
            address,
            bytes,
            owner,
            tracker: Tracker::new(self.backend.clone()),
            pool: self.clone(),
        }
    }

    /// Keeps a user's buffer alive until `fence` has ended.
    pub(crate) fn keep(&self, fence: Fence, buffer: impl Send + 'static) {
        self.deferred.hold(vec![fence], buffer);
    }

    fn obtain(&self, bytes: usize) -> Result<Memory> {
        callback::catch_up();
        self.deferred.collect();
        let address = match self.backend.allocate(bytes) {
            Err(Error::OutOfDeviceMemory { .. }) if bytes <= self.backend.info().total_memory => {
                self.trim()?;
                self.backend.allocate(bytes)
            }
            other => other,
        }?;
        self.bytes_in_use.fetch_add(bytes, Ordering::Relaxed);
        Ok(Memory {
            address,
            bytes,
            backend: self.backend.clone(),
            bytes_in_use: self.bytes_in_use.clone(),
        })
    }

    /// Releases dropped memory, if that can be done without waiting.
    pub(crate) fn tidy(&self) {
        callback::catch_up();
        if !self.backend.free_stalls() && callback::forbid().is_ok() {
            self.deferred.collect();
        }
    }

    pub(crate) fn trim(&self) -> Result<()> {
        callback::catch_up();
        self.deferred.flush()?;
        self.dropped_code.collect();
        self.backend.trim()
    }

    pub(crate) fn bytes_in_use(&self) -> usize {
        self.bytes_in_use.load(Ordering::Relaxed)
    }
}

impl Allocation {
    pub(crate) fn region(&self) -> Region<'_> {
        Region { tracker: &self.tracker, address: self.address, bytes: self.bytes }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(owner) = self.owner.take() {
            let (pool, fences) = (self.pool.clone(), self.tracker.take_fences());
            callback::release(move || {
                pool.deferred.hold(fences, owner);
                pool.tidy();
            });
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: this owns the allocation, and `Deferred` drops it only after its fences.
        unsafe { self.backend.free(self.address, self.bytes) };
        self.bytes_in_use.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
