//! Holds dropped memory that another library may still use, on a stream that we don't know.
//!
//! Only an event of the whole device proves that such work has ended. Recording one spoils a graph
//! capture, so a drop only notes the memory, and a later call records where it sees no capture.
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::event::Event;
use crate::backend::callback;
use crate::device::Device;
use crate::error::Result;
use crate::host::backoff;
use crate::order::ReleaseKind;

impl Device {
    /// Takes the owner of `bytes` of device memory or pinned memory that other libraries may still be
    /// using, on any stream. It is dropped once the event of a later
    /// [`record_deferred`](Self::record_deferred) is complete, and leaks if there is none.
    ///
    /// It calls neither the driver nor the owner's code, so any thread may call it at any time.
    #[doc(hidden)]
    pub fn defer_drop(&self, owner: impl Send + 'static, bytes: usize) {
        self.shared.deferred.add(Box::new(owner), bytes);
    }

    /// Drops the deferred owners whose event is complete, and the operands of abandoned copies that
    /// have ended. It doesn't wait. Returns whether enough lacks an event to be worth recording one.
    #[doc(hidden)]
    pub fn release_deferred(&self) -> bool {
        if callback::forbid().is_ok() {
            self.shared.memory.releases.release(&[
                ReleaseKind::BufferReference,
                ReleaseKind::UserBuffer,
                ReleaseKind::SharedMemory,
            ]);
        }
        self.shared.deferred.is_worth_an_event()
    }

    /// Gives the owners that were deferred so far their event, as [`record`](Self::record) makes it,
    /// waits for that for at most `timeout`, and releases what it can. If more than `most_bytes` are
    /// still held, it returns the oldest event that holds some: wait for that, and call this again.
    #[doc(hidden)]
    pub fn record_deferred(&self, timeout: Duration, most_bytes: usize) -> Result<Option<Event>> {
        let (deferred, releases) = (&self.shared.deferred, &self.shared.memory.releases);
        if let Some(fence) = deferred.fence_with(|| self.fence_after_all(), releases)? {
            backoff::poll(timeout, || !matches!(fence.query(), Ok(false)));
        }
        self.release_deferred();
        let is_over = deferred.fenced_bytes.load(Ordering::Relaxed) > most_bytes;
        let oldest = is_over.then(|| releases.fences(ReleaseKind::SharedMemory).into_iter().next());
        Ok(oldest.flatten().map(|fence| Event::new(self, fence)))
    }
}
