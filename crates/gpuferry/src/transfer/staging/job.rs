//! One staged copy, as its owner and the ring share it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::Thread;

use super::slicing::Slicing;
use crate::backend::origin::Origin;
use crate::error::Result;
use crate::trace::record::Label;
use crate::transfer::RawCopy;

pub(super) struct Job {
    pub(super) copy: RawCopy,
    pub(super) slicing: Slicing,
    pub(super) owner: Thread,
    pub(super) origin: Origin,
    pub(super) label: Option<Box<Label>>,
    cancelled: AtomicBool,
    /// Whether pinning was refused. Once this is set, nothing touches the job's memory any more.
    outcome: OnceLock<Result<bool>>,
}

impl Job {
    /// # Safety
    /// Both ranges are valid, and nothing conflicts with the copy, until the job has an outcome.
    pub(super) unsafe fn new(copy: RawCopy, slicing: Slicing, label: Option<Box<Label>>) -> Self {
        Self {
            copy,
            slicing,
            owner: std::thread::current(),
            origin: Origin::current(),
            label,
            cancelled: AtomicBool::new(false),
            outcome: OnceLock::new(),
        }
    }

    pub(super) fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
    }

    pub(super) fn outcome(&self) -> Option<&Result<bool>> {
        self.outcome.get()
    }

    pub(super) fn end(&self, outcome: Result<bool>) {
        let _ = self.outcome.set(outcome);
        self.owner.unpark();
    }
}
