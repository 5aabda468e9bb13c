//! Hands out device memory, and takes it back once the work on it has ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::backend::{SharedBackend, callback};
use crate::error::{Error, Result};
use crate::order::{Deferred, Region, Tracker};

pub(crate) struct DevicePool {
    backend: SharedBackend,
    deferred: Deferred,
    /// Unloading may wait for the whole device, so only calls that may do so anyway collect these.
    pub(crate) dropped_code: Deferred,
    bytes_in_use: Arc<AtomicUsize>,
}

/// Device memory, which may hold anything. Dropping it never waits.
pub(crate) struct Allocation {
    /// `None` if empty.
    memory: Option<Memory>,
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
        Ok(Allocation { memory, tracker: Tracker::new(self.backend.clone()), pool: self.clone() })
    }

    fn obtain(&self, bytes: usize) -> Result<Memory> {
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
        if !self.backend.free_stalls() && callback::forbid().is_ok() {
            self.deferred.collect();
        }
    }

    pub(crate) fn trim(&self) -> Result<()> {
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
        let (address, bytes) =
            self.memory.as_ref().map_or((0, 0), |memory| (memory.address, memory.bytes));
        Region { tracker: &self.tracker, address, bytes }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(memory) = self.memory.take() {
            self.pool.deferred.hold(self.tracker.take_fences(), memory);
            self.pool.tidy();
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
