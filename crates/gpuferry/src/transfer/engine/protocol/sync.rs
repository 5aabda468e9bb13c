//! What the protocols are built from.

pub(super) use std::sync::Mutex;
pub(super) use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence};
pub(super) use std::thread;

/// Runs a test once, where loom runs it in every order of its threads.
#[cfg(test)]
pub(super) fn model(test: fn()) {
    test();
}
