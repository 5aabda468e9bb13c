//! Hands out device memory, and takes it back once the work on it has ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::stable_box::{BufferReference, StableBox};
use crate::backend::{SharedBackend, callback};
use crate::error::{Error, Result};
use crate::order::{Fence, PendingReleases, Region, ReleaseKind, Tracker};

pub(crate) struct DevicePool {
    backend: SharedBackend,
    pub(crate) releases: Arc<PendingReleases>,
    bytes_in_use: Arc<AtomicUsize>,
}

/// Device memory, which may hold anything. Dropping it never waits.
pub(crate) struct Allocation {
    address: usize,
    bytes: usize,
    /// `None` if there is nothing to release.
    owner: Option<Owner>,
    tracker: Tracker,
    pool: Arc<DevicePool>,
}

enum Owner {
    Ours(Memory),
    Foreign(StableBox<Box<dyn Send>>),
}

/// Frees at once when dropped, so it leaves an [`Allocation`] only for [`PendingReleases`].
struct Memory {
    address: usize,
    bytes: usize,
    backend: SharedBackend,
    bytes_in_use: Arc<AtomicUsize>,
}

impl DevicePool {
    pub(crate) fn new(backend: SharedBackend) -> Arc<Self> {
        Arc::new(Self { backend, releases: Arc::default(), bytes_in_use: Arc::default() })
    }

    /// If there is no room, it waits for the work on dropped buffers, and takes theirs.
    pub(crate) fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Allocation> {
        match self.allocate_if_free(bytes) {
            Err(Error::OutOfDeviceMemory { .. }) if bytes <= self.backend.info().total_memory => {
                self.trim()?;
                self.allocate_if_free(bytes)
            }
            other => other,
        }
    }

    pub(crate) fn allocate_if_free(self: &Arc<Self>, bytes: usize) -> Result<Allocation> {
        callback::forbid()?;
        let memory = (bytes > 0).then(|| self.obtain(bytes)).transpose()?;
        let address = memory.as_ref().map_or(0, |memory| memory.address);
        Ok(self.track(address, bytes, memory.map(Owner::Ours)))
    }

    /// The range is device memory until `owner` is dropped.
    pub(super) fn adopt(
        self: &Arc<Self>,
        address: usize,
        bytes: usize,
        owner: Option<Box<dyn Send>>,
    ) -> Allocation {
        self.track(address, bytes, owner.map(StableBox::new).map(Owner::Foreign))
    }

    fn track(self: &Arc<Self>, address: usize, bytes: usize, owner: Option<Owner>) -> Allocation {
        Allocation {
            address,
            bytes,
            owner,
            tracker: Tracker::new(self.backend.clone()),
            pool: self.clone(),
        }
    }

    /// Keeps a user's buffer alive until `fences` have ended.
    pub(crate) fn keep<B: Send + 'static>(&self, fences: Vec<Fence>, buffer: StableBox<B>) {
        let reference = BufferReference::new(buffer, &self.releases);
        self.releases.hold(ReleaseKind::BufferReference, fences, reference);
    }

    fn obtain(&self, bytes: usize) -> Result<Memory> {
        callback::catch_up();
        self.releases.release(&[ReleaseKind::DeviceMemory]);
        let address = self.backend.allocate(bytes)?;
        self.bytes_in_use.fetch_add(bytes, Ordering::Relaxed);
        Ok(Memory {
            address,
            bytes,
            backend: self.backend.clone(),
            bytes_in_use: self.bytes_in_use.clone(),
        })
    }

    /// The device's free memory, as the next allocation would find it.
    pub(crate) fn free_after_releases(&self) -> Result<usize> {
        self.releases.release(&[ReleaseKind::DeviceMemory]);
        self.backend.free_memory()
    }

    /// Releases dropped memory, if that can be done without waiting.
    pub(crate) fn release_unused(&self) {
        if callback::forbid().is_ok() {
            callback::catch_up();
            let kinds = [ReleaseKind::BufferReference, ReleaseKind::DeviceMemory];
            self.releases.release(if self.backend.free_stalls() { &kinds[..1] } else { &kinds });
        }
    }

    /// Like `release_unused`, and drops the users' buffers that have come free. No lock may be held.
    pub(crate) fn release_user_buffers(&self) {
        self.release_unused();
        if callback::forbid().is_ok() {
            self.releases.release(&[ReleaseKind::UserBuffer]);
        }
    }

    /// Waits for the work on users' buffers, and drops those that nobody wants. No lock may be held.
    pub(crate) fn flush_user_buffers(&self) -> Result<()> {
        self.releases.flush(&[ReleaseKind::BufferReference, ReleaseKind::UserBuffer])
    }

    pub(crate) fn trim(&self) -> Result<()> {
        callback::catch_up();
        self.releases.flush(&[ReleaseKind::DeviceMemory])?;
        self.releases.release(&[ReleaseKind::Module]);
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
        let Some(owner) = self.owner.take() else { return };
        let (pool, fences) = (self.pool.clone(), self.tracker.take_fences());
        if matches!(owner, Owner::Foreign(_)) && fences.is_empty() && callback::forbid().is_ok() {
            return drop(owner);
        }
        callback::release(move || match owner {
            Owner::Ours(memory) => {
                pool.backend.retire(memory.address, &mut fences.iter().map(Fence::event));
                pool.releases.hold(ReleaseKind::DeviceMemory, fences, memory);
            }
            Owner::Foreign(owner) => pool.keep(fences, owner),
        });
        self.pool.release_unused();
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: this owns the allocation, and `PendingReleases` drops it only after its fences.
        unsafe { self.backend.free(self.address, self.bytes) };
        self.bytes_in_use.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
