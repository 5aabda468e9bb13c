//! Pinned host memory within a budget. Unpinning stalls until the GPU is idle, so blocks are kept
//! for reuse until the budget needs their room or the user trims.

use parking_lot::Mutex;

use crate::backend::{SharedBackend, callback};
use crate::error::{Error, Result};
use crate::host::pages::{self, PAGE, Pages};

/// An idle block serves a request that is smaller by at most this share.
const SLACK_SHARE: usize = 8;

/// Pages that are registered with the driver until dropped.
pub(crate) struct PinnedPages {
    pages: Pages,
    backend: SharedBackend,
}

impl PinnedPages {
    /// Zeroed. The driver would fault pages in one at a time, so `threads` touch them first.
    pub(crate) fn new(backend: &SharedBackend, bytes: usize, threads: usize) -> Result<Self> {
        let mut pages = Pages::new(bytes)?;
        pages.touch(threads);
        // SAFETY: the pages are writable, and `drop` unregisters them before they are unmapped.
        unsafe { backend.register(pages.as_ptr().expose_provenance(), bytes) }?;
        Ok(Self { pages, backend: backend.clone() })
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.pages.as_ptr()
    }

    pub(crate) fn len(&self) -> usize {
        self.pages.len()
    }
}

impl Drop for PinnedPages {
    fn drop(&mut self) {
        self.backend.unregister(self.as_ptr().addr());
    }
}

pub(crate) struct PinnedPool {
    backend: SharedBackend,
    limit: usize,
    threads: usize,
    /// Held while pinning and unpinning, so that the limit holds at every moment. Taken first.
    resizing: Mutex<()>,
    /// Never held across a slow call, so that giving a block back never waits.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    in_use: usize,
    /// The longest idle first.
    idle: Vec<PinnedPages>,
}

impl State {
    fn idle_bytes(&self) -> usize {
        self.idle.iter().map(PinnedPages::len).sum()
    }
}

impl PinnedPool {
    pub(crate) fn new(backend: SharedBackend, limit: usize, threads: usize) -> Self {
        Self { backend, limit, threads, resizing: Mutex::new(()), state: Mutex::default() }
    }

    /// A block whose first `bytes` are zero. `bytes` is between 1 and `isize::MAX`.
    pub(super) fn take(&self, bytes: usize) -> Result<PinnedPages> {
        callback::forbid()?;
        let size = bytes.next_multiple_of(PAGE);
        let Some(block) = self.reuse(size) else { return self.grow(size) };
        // SAFETY: the block is initialised, at least this long, and ours alone.
        let recycled = unsafe { std::slice::from_raw_parts_mut(block.as_ptr(), bytes) };
        pages::in_parallel(recycled, self.threads, |part| part.fill(0));
        Ok(block)
    }

    fn reuse(&self, size: usize) -> Option<PinnedPages> {
        let mut state = self.state.lock();
        let fitting = state
            .idle
            .iter()
            .enumerate()
            .filter(|(_, block)| (size..=size + size / SLACK_SHARE).contains(&block.len()));
        let (index, _) = fitting.min_by_key(|(_, block)| block.len())?;
        let block = state.idle.remove(index);
        state.in_use += block.len();
        Some(block)
    }

    fn grow(&self, size: usize) -> Result<PinnedPages> {
        let _resizing = self.resizing.lock();
        drop(self.make_room(size)?);
        let pin = || PinnedPages::new(&self.backend, size, self.threads);
        let block = match pin() {
            // The system's own limit may be lower than ours, and idle blocks count towards it.
            Err(Error::PinningRefused { .. }) if self.release_idle() => pin(),
            other => other,
        }?;
        self.state.lock().in_use += size;
        Ok(block)
    }

    /// Returns the idle blocks that have to go.
    fn make_room(&self, size: usize) -> Result<Vec<PinnedPages>> {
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
            idle -= block.len();
            over
        });
        let count = evicted.count();
        Ok(state.idle.drain(..count).collect())
    }

    fn release_idle(&self) -> bool {
        let idle = std::mem::take(&mut self.state.lock().idle);
        !idle.is_empty()
    }

    pub(super) fn give_back(&self, block: PinnedPages) {
        let mut state = self.state.lock();
        state.in_use -= block.len();
        state.idle.push(block);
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
