//! Holds a user's buffer still while the device uses its memory, and chooses when it is dropped.
#![forbid(unsafe_code)]

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::order::{PendingReleases, ReleaseKind};

/// A buffer at a fixed address, dropped with its last clone. Whoever takes a pointer to its
/// elements treats that as a borrow, and calls nothing else here until the borrow ends.
pub(crate) struct StableBox<B>(Arc<Mutex<Option<B>>>);

impl<B> StableBox<B> {
    pub(crate) fn new(buffer: B) -> Self {
        Self(Arc::new(Mutex::new(Some(buffer))))
    }

    pub(crate) fn with<R>(&self, borrow: impl FnOnce(&mut B) -> R) -> R {
        borrow(self.0.lock().as_mut().expect("`take` consumes the one clone that is ever used"))
    }

    pub(crate) fn take(self) -> B {
        self.0.lock().take().expect("the other clones only keep the buffer alive")
    }
}

impl<B> Clone for StableBox<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// gpuferry's own reference to a boxed buffer. The buffer's `Drop` is the user's code, so if this is
/// the last reference, dropping it only puts the buffer on the list of pending releases.
pub(crate) struct BufferReference<B: Send + 'static> {
    buffer: Option<StableBox<B>>,
    /// Weak, since a listed buffer may own the pool that has this reference.
    releases: Weak<PendingReleases>,
}

impl<B: Send> BufferReference<B> {
    pub(crate) fn new(buffer: StableBox<B>, releases: &Arc<PendingReleases>) -> Self {
        Self { buffer: Some(buffer), releases: Arc::downgrade(releases) }
    }
}

impl<B: Send> Drop for BufferReference<B> {
    fn drop(&mut self) {
        let last = self.buffer.take().and_then(|boxed| Arc::into_inner(boxed.0));
        if let Some(buffer) = last.and_then(Mutex::into_inner) {
            // If the device is gone, a new list drops the buffer at once.
            let releases = self.releases.upgrade().unwrap_or_default();
            releases.hold(ReleaseKind::UserBuffer, Vec::new(), buffer);
        }
    }
}
