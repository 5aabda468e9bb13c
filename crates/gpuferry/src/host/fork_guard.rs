//! Keeps forks out of a thread's short calls. A program can't know when a thread of ours is in one,
//! and its child would find that call's locks held for good.
#![forbid(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::process::{self, ProcessId};
use super::{backoff, dma_pages};

/// A fork waits at most this long.
const LONGEST_CALL: Duration = Duration::from_secs(1);

// A lock could not be reset in the child.
static GUARDS: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// A fork waits while one exists, unless it is lifted. It stands for the process that it counts in.
pub(crate) struct ForkGuard(Option<ProcessId>);

impl ForkGuard {
    pub(crate) fn new() -> Self {
        loop {
            let guard = Self::without_waiting();
            if FORKS.load(SeqCst) == 0 {
                return guard;
            }
            drop(guard);
            backoff::poll(Duration::MAX, || FORKS.load(SeqCst) == 0);
        }
    }

    /// For a thread that a fork may be waiting for already.
    pub(crate) fn without_waiting() -> Self {
        watch_forks();
        GUARDS.fetch_add(1, SeqCst);
        Self(Some(ProcessId::default()))
    }

    /// Lets forks happen during a step that may be long, and that holds no lock of ours.
    pub(crate) fn lifted<R>(&mut self, step: impl FnOnce() -> R) -> R {
        *self = Self(None);
        let result = step();
        *self = Self::new();
        result
    }
}

impl Drop for ForkGuard {
    fn drop(&mut self) {
        if self.0.is_some_and(ProcessId::is_current) {
            GUARDS.fetch_sub(1, SeqCst);
        }
    }
}

/// A fork runs the handlers that are added after this call before it waits for the guards.
pub(crate) fn watch_forks() {
    extern "C" fn before() {
        FORKS.fetch_add(1, SeqCst);
        backoff::poll(LONGEST_CALL, || GUARDS.load(SeqCst) == 0);
    }
    extern "C" fn in_parent() {
        FORKS.fetch_sub(1, SeqCst);
    }
    extern "C" fn in_child() {
        [&GUARDS, &FORKS].into_iter().for_each(|count| count.store(0, SeqCst));
    }
    static ADDED: Once = Once::new();
    // A guarded call may pin or unpin, so it has to end before a fork holds those up.
    dma_pages::watch_forks();
    ADDED.call_once(|| process::around_fork([before, in_parent, in_child]));
}
