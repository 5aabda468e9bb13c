//! Shares a range of bytes among threads, and tells when all of it has been copied.

use std::ops::Range;

use super::sync::{AtomicUsize, Ordering};

pub(crate) struct Claims {
    total: usize,
    /// Bytes before this offset have been claimed. It may run past the end.
    claimed: AtomicUsize,
    unfinished: AtomicUsize,
}

impl Claims {
    pub(crate) fn new(total: usize) -> Self {
        Self { total, claimed: AtomicUsize::new(0), unfinished: AtomicUsize::new(total) }
    }

    /// Up to `bytes` that no other thread gets, or `None` if nothing is left.
    pub(crate) fn claim(&self, bytes: usize) -> Option<Range<usize>> {
        let start = self.claimed.fetch_add(bytes, Ordering::Relaxed);
        (start < self.total).then(|| start..self.total.min(start + bytes))
    }

    /// Publishes this thread's writes to a claimed range. Returns whether that was the last.
    pub(crate) fn finish(&self, range: Range<usize>) -> bool {
        self.unfinished.fetch_sub(range.len(), Ordering::Release) == range.len()
    }

    pub(crate) fn are_all_taken(&self) -> bool {
        self.claimed.load(Ordering::Relaxed) >= self.total
    }

    /// After a yes, this thread sees what all the others wrote.
    pub(crate) fn are_all_finished(&self) -> bool {
        self.unfinished.load(Ordering::Acquire) == 0
    }
}
