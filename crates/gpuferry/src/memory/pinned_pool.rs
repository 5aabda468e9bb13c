//! One device's pinned buffers and registrations, within a budget.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::pinned_budget::{IdleBlock, PinnedBudget};
use super::pinned_range::PinnedRange;
use crate::backend::{Access, SharedBackend, callback};
use crate::error::{Error, Result};
use crate::host::pages::{self, PAGE};

/// How a block that has served before is handed out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Recycled {
    Zeroed,
    AsItIs,
}

pub(crate) struct PinnedPool {
    backend: SharedBackend,
    pub(crate) budget: Arc<PinnedBudget>,
    /// Marks its idle blocks in the budget.
    id: usize,
    threads: usize,
    /// Held while pinning and unpinning, so that the limit holds at every moment. Taken first.
    resizing: Mutex<()>,
    /// The registrations, for others of the same range to share. Never held across a slow call.
    shared: Mutex<BTreeMap<SharingKey, Weak<Registration>>>,
    in_use: AtomicUsize,
}

/// An address, a size and the type of the owner: one that borrows its memory can't stand in for
/// one that keeps it alive.
type SharingKey = (usize, usize, TypeId);

/// A user's memory that is pinned, within the budget. Dropping it unpins at once.
pub(crate) struct Registration {
    range: Option<PinnedRange>,
    key: SharingKey,
    pool: Arc<PinnedPool>,
}

impl PinnedPool {
    pub(crate) fn new(backend: SharedBackend, budget: Arc<PinnedBudget>, threads: usize) -> Self {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let (id, (resizing, shared, in_use)) =
            (MADE.fetch_add(1, Ordering::Relaxed), Default::default());
        budget.add_device();
        Self { backend, budget, id, threads, resizing, shared, in_use }
    }

    /// A block of at least `bytes`, which are zero if it is new. `bytes` is between 1 and `isize::MAX`.
    pub(super) fn take(&self, bytes: usize, recycled: Recycled) -> Result<PinnedRange> {
        callback::forbid()?;
        let size = bytes.next_multiple_of(PAGE);
        let Some(block) = self.reuse(bytes) else {
            let _resizing = self.resizing.lock();
            return self.grow(size, || PinnedRange::allocate(&self.backend, size, self.threads));
        };
        if recycled == Recycled::Zeroed {
            // SAFETY: the block is initialised, at least this long, and ours alone.
            let old = unsafe { std::slice::from_raw_parts_mut(block.as_ptr(), bytes) };
            pages::in_parallel(old, self.threads, |part| part.fill(0));
        }
        Ok(block)
    }

    /// An idle block of at least `bytes`, as it is.
    pub(super) fn reuse(&self, bytes: usize) -> Option<PinnedRange> {
        let block = self.budget.reuse(self.id, bytes.next_multiple_of(PAGE))?;
        self.in_use.fetch_add(block.len(), Ordering::Relaxed);
        Some(block)
    }

    /// Pins a user's memory, or shares a registration of the same range. `None` if it is empty, or lies
    /// within memory that is pinned by other means.
    ///
    /// # Safety
    /// As for [`PinnedRange::register`], with each result of `owner`.
    pub(crate) unsafe fn register<O: Send + Sync + 'static>(
        self: &Arc<Self>,
        memory: *const [u8],
        access: Access,
        owner: impl Fn() -> O,
    ) -> Result<Option<Arc<Registration>>> {
        callback::forbid()?;
        let (address, bytes) = (memory.expose_provenance(), memory.len());
        let _resizing = self.resizing.lock();
        // A wider one could outlast the borrow of its other parts.
        let key = (address, bytes, TypeId::of::<O>());
        if let Some(shared) = self.shared.lock().get(&key).and_then(Weak::upgrade) {
            return Ok(Some(shared));
        }
        // A registration that was dropped may end at any time, so nothing can rely on it.
        drop(self.budget.take_idle(self.id, |IdleBlock { range, .. }| {
            let start = range.as_ptr().addr();
            start.max(address) < (start + range.len()).min(address + bytes)
        }));
        if bytes == 0 || self.backend.is_registered(address, bytes) {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        let pin =
            || unsafe { PinnedRange::register(&self.backend, address, bytes, access, owner()) };
        let registration =
            Arc::new(Registration { range: Some(self.grow(bytes, pin)?), key, pool: self.clone() });
        self.shared.lock().insert(key, Arc::downgrade(&registration));
        Ok(Some(registration))
    }

    /// The caller holds `resizing`.
    fn grow(&self, size: usize, pin: impl Fn() -> Result<PinnedRange>) -> Result<PinnedRange> {
        drop(self.budget.reserve(size)?);
        let block = match pin() {
            // The system's own limit may be lower than ours, and idle blocks count towards it.
            Err(Error::PinningRefused { .. }) if self.release_idle() => pin(),
            other => other,
        };
        let block = block.inspect_err(|_| self.budget.unreserve(size))?;
        self.in_use.fetch_add(size, Ordering::Relaxed);
        Ok(block)
    }

    fn release_idle(&self) -> bool {
        !self.budget.take_idle(self.id, |_| true).is_empty()
    }

    pub(super) fn give_back(&self, block: PinnedRange) {
        self.set_aside(block, true);
    }

    fn set_aside(&self, range: PinnedRange, reusable: bool) {
        self.in_use.fetch_sub(range.len(), Ordering::Relaxed);
        self.budget.set_aside(IdleBlock { range, pool: self.id, reusable });
    }

    pub(crate) fn trim(&self) {
        let _resizing = self.resizing.lock();
        self.release_idle();
    }

    /// Bytes in use, and bytes idle.
    pub(crate) fn usage(&self) -> (usize, usize) {
        (self.in_use.load(Ordering::Relaxed), self.budget.idle_bytes(self.id))
    }
}

impl Drop for PinnedPool {
    fn drop(&mut self) {
        self.release_idle();
        self.budget.remove_device();
    }
}

impl Registration {
    fn take_range(&mut self) -> Option<PinnedRange> {
        let range = self.range.take()?;
        self.pool.shared.lock().remove(&self.key);
        Some(range)
    }

    /// Leaves the unpinning, and so the owner's drop, to a later call that may wait.
    pub(super) fn abandon(mut self) {
        if let Some(range) = self.take_range() {
            self.pool.set_aside(range, false);
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(range) = self.take_range() {
            let bytes = range.len();
            drop(range);
            self.pool.in_use.fetch_sub(bytes, Ordering::Relaxed);
            self.pool.budget.unreserve(bytes);
        }
    }
}
