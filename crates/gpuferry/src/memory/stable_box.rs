//! Holds a user's buffer still while the device uses its memory, and chooses when it is dropped.
#![forbid(unsafe_code)]

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::backend::callback;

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

/// Buffers that nobody wants any more. Their `Drop` is the user's code, which may take locks or
/// panic, so it runs only in `empty`, and never inside a drop of ours or under one of our locks.
#[derive(Default)]
pub(crate) struct Outbox(Mutex<Vec<Box<dyn Send>>>);

/// gpuferry's hold on a boxed buffer. If it is the last, dropping it puts the buffer in the outbox.
pub(crate) struct Hold<B: Send + 'static> {
    buffer: Option<StableBox<B>>,
    /// Weak, since a buffer in the outbox may own the pool that has this hold.
    outbox: Weak<Outbox>,
}

impl Outbox {
    pub(crate) fn hold<B: Send>(self: &Arc<Self>, buffer: StableBox<B>) -> Hold<B> {
        Hold { buffer: Some(buffer), outbox: Arc::downgrade(self) }
    }

    pub(crate) fn empty(&self) {
        if callback::forbid().is_ok() {
            let unwanted = std::mem::take(&mut *self.0.lock());
            discard(unwanted);
        }
    }
}

/// A panic has been printed by its hook, and is no fault of the call that happens to be running.
fn discard(buffers: Vec<Box<dyn Send>>) {
    buffers.into_iter().for_each(|buffer| drop(callback::contain(|| drop(buffer))));
}

impl Drop for Outbox {
    fn drop(&mut self) {
        let unwanted = std::mem::take(self.0.get_mut());
        if !unwanted.is_empty() {
            callback::tear_down(|| discard(unwanted));
        }
    }
}

impl<B: Send> Drop for Hold<B> {
    fn drop(&mut self) {
        let last = self.buffer.take().and_then(|parked| Arc::into_inner(parked.0));
        if let Some(buffer) = last.and_then(Mutex::into_inner) {
            // If the device is gone, a new outbox drops the buffer at once.
            self.outbox.upgrade().unwrap_or_default().0.lock().push(Box::new(buffer));
        }
    }
}
