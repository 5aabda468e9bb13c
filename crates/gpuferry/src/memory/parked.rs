//! Holds a user's buffer still while the device uses its memory.
#![forbid(unsafe_code)]

use std::sync::Arc;

use parking_lot::Mutex;

/// A buffer at a fixed address, dropped with its last clone. Whoever takes a pointer to its
/// elements treats that as a borrow, and calls nothing else here until the borrow ends.
pub(crate) struct Parked<B>(Arc<Mutex<Option<B>>>);

impl<B> Parked<B> {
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

impl<B> Clone for Parked<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
