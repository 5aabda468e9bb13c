//! What a forked child inherits is of no use to it: the driver and the workers stayed behind.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::{Result, forked};

/// The number of forks that led to this process.
static GENERATION: AtomicUsize = AtomicUsize::new(0);

/// Python's own hooks would run too late: a child first drops the other threads' locals.
pub(crate) fn count_forks() -> std::io::Result<()> {
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the handler is safe after a fork, and Python never unloads an extension.
    match unsafe { libc::pthread_atfork(None, None, Some(in_child)) } {
        0 => Ok(()),
        code => Err(std::io::Error::from_raw_os_error(code)),
    }
}

/// A value that a forked child can't use, and leaks instead of dropping.
pub(crate) struct Local<T> {
    value: Option<T>,
    generation: usize,
}

impl<T> Local<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Some(value), generation: GENERATION.load(Ordering::Relaxed) }
    }

    fn is_inherited(&self) -> bool {
        self.generation != GENERATION.load(Ordering::Relaxed)
    }

    pub(crate) fn get(&self) -> Result<&T> {
        self.value.as_ref().filter(|_| !self.is_inherited()).ok_or_else(forked)
    }

    /// Empties it, and gives the value unless that is inherited.
    pub(crate) fn take(&mut self) -> Option<T> {
        if self.is_inherited() {
            std::mem::forget(self.value.take());
        }
        self.value.take()
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        self.take();
    }
}
