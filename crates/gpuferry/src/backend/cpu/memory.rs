//! The CPU device's memory. For the race checker, allocating and freeing count as writes.

use std::collections::HashMap;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::clock::Clock;
use super::history::Actor;
use super::monitor::Monitor;
use super::streams::Streams;
use super::thread::Mark;
use crate::backend::Access;
use crate::backend::origin::Origin;
use crate::error::{Error, Result};
use crate::host::pages::Pages;

/// New memory holds this rather than zeros, which would hide a missing write.
const JUNK: u8 = 0xA5;

/// An access by the host, and what it comes after. `None` unless races are checked.
type HostAccess = Option<(Arc<Actor>, Clock)>;

pub(super) struct Memory {
    total: usize,
    /// Every allocation asks for it, so it is not summed each time.
    allocated: AtomicUsize,
    monitor: Arc<Monitor>,
    /// Locked before the streams.
    allocations: Mutex<HashMap<usize, Allocation>>,
}

struct Allocation {
    /// A mapping, since a heap would fragment around blocks this large.
    pages: Pages,
    made_at: &'static Location<'static>,
    release: HostAccess,
}

impl Memory {
    pub(super) fn new(total: usize, monitor: Arc<Monitor>) -> Self {
        Self { total, allocated: AtomicUsize::new(0), monitor, allocations: Mutex::default() }
    }

    pub(super) fn free_bytes(&self) -> usize {
        self.total.saturating_sub(self.allocated.load(Ordering::Relaxed))
    }

    pub(super) fn allocate(&self, bytes: usize, streams: &Mutex<Streams>) -> Result<usize> {
        let free = self.free_bytes();
        let pages = (bytes <= free).then(|| Pages::new(bytes).ok()).flatten();
        let pages = pages.ok_or(Error::OutOfDeviceMemory { requested: bytes, free })?;
        let made_at = Origin::current().site;
        let access = streams.lock().act_as_host("the allocation", made_at);
        self.record_access(access, &pages)?;
        // SAFETY: the pages are this long, and ours alone.
        unsafe { pages.as_ptr().write_bytes(JUNK, bytes) };
        let address = pages.as_ptr().expose_provenance();
        self.allocations.lock().insert(address, Allocation { pages, made_at, release: None });
        self.allocated.fetch_add(bytes, Ordering::Relaxed);
        Ok(address)
    }

    /// Notes what the release comes after: `fences`, and what the host knows at the drop. A later
    /// wait would hide a race that a GPU could already have lost.
    pub(super) fn retire(
        &self,
        address: usize,
        fences: impl Iterator<Item = Arc<Mark>>,
        streams: &Mutex<Streams>,
    ) {
        if let Some(Allocation { made_at, release, .. }) = self.allocations.lock().get_mut(&address)
        {
            *release = streams.lock().act_as_host("the release", made_at);
            if let Some((_, clock)) = release {
                fences.for_each(|fence| clock.join(&fence.clock));
            }
        }
    }

    pub(super) fn free(&self, address: usize) {
        let freed = self.allocations.lock().remove(&address);
        let Some(Allocation { pages, release, .. }) = freed else { return };
        self.allocated.fetch_sub(pages.len(), Ordering::Relaxed);
        if self.record_access(release, &pages).is_err() {
            // The other side of the race may be running.
            std::mem::forget(pages);
        }
    }

    fn record_access(&self, access: HostAccess, pages: &Pages) -> Result<()> {
        let range = super::span(pages.as_ptr().addr(), pages.len());
        access.map_or(Ok(()), |(actor, clock)| {
            self.monitor.record_access(&actor, &clock, range, Access::Write)
        })
    }
}
