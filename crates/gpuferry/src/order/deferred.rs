//! Keeps what was dropped alive until the work that uses it has ended, so that no drop waits.

use parking_lot::Mutex;

use super::fence::{Fence, Survey};
use crate::error::Result;

#[derive(Default)]
pub(crate) struct Deferred {
    entries: Mutex<Vec<Entry>>,
}

struct Entry {
    fences: Vec<Fence>,
    /// Dropping it releases the resource.
    owner: Box<dyn Send>,
}

impl Deferred {
    pub(crate) fn hold(&self, fences: Vec<Fence>, owner: impl Send + 'static) {
        self.entries.lock().push(Entry { fences, owner: Box::new(owner) });
    }

    /// Releases whatever is no longer in use.
    pub(crate) fn collect(&self) {
        let mut survey = Survey::default();
        let is_unused =
            |entry: &mut Entry| entry.fences.iter().all(|fence| survey.has_ended(fence));
        // Released after the lock, since releasing can be slow.
        let unused: Vec<_> = self.entries.lock().extract_if(.., is_unused).collect();
        drop(unused);
    }

    /// Waits until everything held so far can be released, and releases it.
    pub(crate) fn flush(&self) -> Result<()> {
        let fences: Vec<_> =
            self.entries.lock().iter().flat_map(|entry| entry.fences.clone()).collect();
        let waited = fences.iter().map(Fence::wait).fold(Ok(()), Result::and);
        self.collect();
        waited
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        let _ = self.flush();
        // Work on these can't be proved to have ended.
        for entry in self.entries.get_mut().drain(..) {
            std::mem::forget(entry.owner);
        }
    }
}
