//! What a forked child inherits is of no use to it: the driver and the workers stayed behind.

use std::sync::atomic::{AtomicUsize, Ordering};

use pyo3::prelude::*;

use crate::error::Result;
use crate::error::exceptions::ForkError;

/// The number of forks that led to this process.
static GENERATION: AtomicUsize = AtomicUsize::new(0);

/// Runs in each new child.
#[pyfunction]
pub(crate) fn note_fork() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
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
        self.value.as_ref().filter(|_| !self.is_inherited()).ok_or_else(|| {
            let message = "the device was opened before this process was forked; start processes with the `spawn` method, or move the data in the parent";
            ForkError::new_err(message).into()
        })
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
