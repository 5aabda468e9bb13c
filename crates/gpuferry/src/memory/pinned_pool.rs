//! Pinned host memory within a budget. Unpinning stalls until the GPU is idle, so blocks are kept
//! for reuse until the budget needs their room or the user trims.

use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::pinned_range::PinnedRange;
use crate::backend::{Access, HostKind, SharedBackend, callback};
use crate::error::{Error, Result};
use crate::host::pages::{self, PAGE};

/// An idle block serves a request that is smaller by at most this share.
const SLACK_SHARE: usize = 8;

/// How a block that has served before is handed out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Recycled {
    Zeroed,
    AsItIs,
}

pub(crate) struct PinnedPool {
    backend: SharedBackend,
    limit: usize,
    threads: usize,
    /// Held while pinning and unpinning, so that the limit holds at every moment. Taken first.
    /// It has the registrations that others may share.
    resizing: Mutex<Vec<(Range<usize>, Weak<Registration>)>>,
    /// Never held across a slow call, so that giving a block back never waits.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    in_use: usize,
    /// The longest idle first.
    idle: Vec<Idle>,
}

struct Idle {
    range: PinnedRange,
    /// A user's memory only waits here to be unpinned.
    reusable: bool,
}

/// A user's memory that is pinned, within the budget. Dropping it unpins at once.
pub(crate) struct Registration {
    range: Option<PinnedRange>,
    pool: Arc<PinnedPool>,
}

impl State {
    fn idle_bytes(&self) -> usize {
        self.idle.iter().map(|idle| idle.range.len()).sum()
    }
}

impl PinnedPool {
    pub(crate) fn new(backend: SharedBackend, limit: usize, threads: usize) -> Self {
        Self { backend, limit, threads, resizing: Mutex::default(), state: Mutex::default() }
    }

    /// A block of at least `bytes`, which are zero if it is new. `bytes` is between 1 and `isize::MAX`.
    pub(super) fn take(&self, bytes: usize, recycled: Recycled) -> Result<PinnedRange> {
        callback::forbid()?;
        let size = bytes.next_multiple_of(PAGE);
        let Some(block) = self.reuse(size) else {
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

    fn reuse(&self, size: usize) -> Option<PinnedRange> {
        let mut state = self.state.lock();
        let fitting = state.idle.iter().enumerate().filter(|(_, idle)| {
            idle.reusable && (size..=size + size / SLACK_SHARE).contains(&idle.range.len())
        });
        let (index, _) = fitting.min_by_key(|(_, idle)| idle.range.len())?;
        let block = state.idle.remove(index).range;
        state.in_use += block.len();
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
        let mut registrations = self.resizing.lock();
        registrations.retain(|(_, registration)| registration.strong_count() > 0);
        // A wider one could outlast the borrow of its other parts.
        let same = registrations.iter().find(|(range, _)| *range == (address..address + bytes));
        if let Some(shared) = same.and_then(|(_, registration)| registration.upgrade()) {
            return Ok(Some(shared));
        }
        if bytes == 0 || self.backend.host_kind(address, bytes) == HostKind::Pinned {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        let pin =
            || unsafe { PinnedRange::register(&self.backend, address, bytes, access, owner()) };
        let registration =
            Arc::new(Registration { range: Some(self.grow(bytes, pin)?), pool: self.clone() });
        if access == Access::Read {
            registrations.push((address..address + bytes, Arc::downgrade(&registration)));
        }
        Ok(Some(registration))
    }

    /// The caller holds `resizing`.
    fn grow(&self, size: usize, pin: impl Fn() -> Result<PinnedRange>) -> Result<PinnedRange> {
        drop(self.make_room(size)?);
        let block = match pin() {
            // The system's own limit may be lower than ours, and idle blocks count towards it.
            Err(Error::PinningRefused { .. }) if self.release_idle() => pin(),
            other => other,
        }?;
        self.state.lock().in_use += size;
        Ok(block)
    }

    /// Returns the idle blocks that have to go.
    fn make_room(&self, size: usize) -> Result<Vec<Idle>> {
        let mut state = self.state.lock();
        let Some(room) = (self.limit - state.in_use).checked_sub(size) else {
            return Err(Error::PinnedBudgetExceeded {
                requested: size,
                in_use: state.in_use,
                limit: self.limit,
            });
        };
        let mut idle = state.idle_bytes();
        let evicted = state.idle.iter().take_while(|block| {
            let over = idle > room;
            idle -= block.range.len();
            over
        });
        let count = evicted.count();
        Ok(state.idle.drain(..count).collect())
    }

    fn release_idle(&self) -> bool {
        let idle = std::mem::take(&mut self.state.lock().idle);
        !idle.is_empty()
    }

    pub(super) fn give_back(&self, block: PinnedRange) {
        self.set_aside(Idle { range: block, reusable: true });
    }

    fn set_aside(&self, idle: Idle) {
        let mut state = self.state.lock();
        state.in_use -= idle.range.len();
        state.idle.push(idle);
    }

    pub(crate) fn trim(&self) {
        let _resizing = self.resizing.lock();
        self.release_idle();
    }

    /// Bytes in use, and bytes idle.
    pub(crate) fn usage(&self) -> (usize, usize) {
        let state = self.state.lock();
        (state.in_use, state.idle_bytes())
    }
}

impl Registration {
    /// Leaves the unpinning, and so the owner's drop, to a later call that may wait.
    pub(super) fn abandon(mut self) {
        if let Some(range) = self.range.take() {
            self.pool.set_aside(Idle { range, reusable: false });
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(range) = self.range.take() {
            let bytes = range.len();
            drop(range);
            self.pool.state.lock().in_use -= bytes;
        }
    }
}
