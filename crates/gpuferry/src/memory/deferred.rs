//! Dropped memory that other libraries have used, from its drop until it has a fence.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::error::Result;
use crate::order::{Fence, PendingReleases, ReleaseKind};

/// Less than this is left to wait, which keeps events of the whole device rare.
const LEAST_BYTES: usize = 16 << 20;
const FEWEST_OWNERS: usize = 256;
/// An owner of this size may be a pinned result, and pinning the next anew takes longer than an event.
const LARGE_OWNER: usize = 256 << 10;
const FEWEST_LARGE_OWNERS: usize = 8;

#[derive(Default)]
pub(crate) struct Deferred {
    /// The owners and their bytes. Never held across a driver call, as a drop must not wait for one.
    unfenced: Mutex<(Vec<Box<dyn Send>>, usize)>,
    /// What has gone to the list of pending releases, and is still there.
    pub(crate) fenced_bytes: Arc<AtomicUsize>,
}

struct Fenced {
    _owners: Vec<Box<dyn Send>>,
    bytes: usize,
    total: Arc<AtomicUsize>,
}

impl Deferred {
    pub(crate) fn add(&self, owner: Box<dyn Send>, bytes: usize) {
        let mut unfenced = self.unfenced.lock();
        unfenced.0.push(owner);
        unfenced.1 = unfenced.1.saturating_add(bytes);
    }

    pub(crate) fn is_worth_an_event(&self) -> bool {
        let (owners, bytes) = &*self.unfenced.lock();
        *bytes >= LEAST_BYTES
            || owners.len() >= FEWEST_OWNERS
            || (owners.len() >= FEWEST_LARGE_OWNERS && *bytes >= FEWEST_LARGE_OWNERS * LARGE_OWNER)
    }

    /// Lists the owners so far, if there are any, under the fence that `record` then makes.
    pub(crate) fn fence_with(
        &self,
        record: impl FnOnce() -> Result<Fence>,
        releases: &PendingReleases,
    ) -> Result<Option<Fence>> {
        let (owners, bytes) = std::mem::take(&mut *self.unfenced.lock());
        if owners.is_empty() {
            return Ok(None);
        }
        let fence = match record() {
            Ok(fence) => fence,
            Err(error) => {
                self.add(Box::new(owners), bytes);
                return Err(error);
            }
        };
        self.fenced_bytes.fetch_add(bytes, Ordering::Relaxed);
        let fenced = Fenced { _owners: owners, bytes, total: self.fenced_bytes.clone() };
        releases.hold(ReleaseKind::SharedMemory, vec![fence.clone()], fenced);
        Ok(Some(fence))
    }
}

impl Drop for Fenced {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        // Nothing is left to prove that the work on them has ended.
        std::mem::forget(std::mem::take(self.unfenced.get_mut()));
    }
}
