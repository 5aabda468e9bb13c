//! A copy between a slot and the user's memory, which threads take in portions.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::OnceLock;
use std::time::Instant;

use super::protocol::Claims;
use crate::backend::Direction;
use crate::host;
use crate::host::copy::StorePolicy;
use crate::transfer::raw_copy::RawCopy;

/// Copies one thread's portion of a host stage.
///
/// # Safety
/// As for [`host::copy::block`], of that portion.
pub(super) unsafe fn copy_on_host(stage: &RawCopy, portion: Range<usize>, stores: StorePolicy) {
    if let Some(runs) = stage.scattered_runs(portion.clone()) {
        // SAFETY: the caller's promise.
        return unsafe { host::copy::runs(runs, stage.block().conversion, stores) };
    }
    let Ok(()) = stage.for_each_block_of_portion::<Infallible>(portion, &mut |block| {
        // SAFETY: the caller's promise.
        unsafe { host::copy::block(block, stores) };
        Ok(())
    });
}

pub(super) struct CopyTask {
    copy: RawCopy,
    portion_bytes: usize,
    stores: StorePolicy,
    claims: Claims,
    /// When its first portion began and its last one ended, if a trace wants that.
    times: Option<[OnceLock<Instant>; 2]>,
}

impl CopyTask {
    /// # Safety
    /// Both sides are host memory, valid, disjoint and undisturbed until the task has ended.
    pub(super) unsafe fn new(
        copy: RawCopy,
        portion_bytes: usize,
        stores: StorePolicy,
        is_timed: bool,
    ) -> Self {
        let (claims, times) = (Claims::new(copy.bytes()), is_timed.then(Default::default));
        Self { copy, portion_bytes, stores, claims, times }
    }

    /// Returns false if no portion is left.
    pub(super) fn copy_portion(&self) -> bool {
        let Some(portion) = self.claims.claim(self.portion_bytes) else { return false };
        self.note_time(0, portion.start == 0);
        // SAFETY: the portion is ours alone, and the task can't end before we finish it.
        unsafe { copy_on_host(&self.copy, portion.clone(), self.stores) };
        self.note_time(1, self.claims.finish(portion));
        true
    }

    fn note_time(&self, edge: usize, is_at_edge: bool) {
        if let Some(times) = self.times.as_ref().filter(|_| is_at_edge) {
            times[edge].get_or_init(Instant::now);
        }
    }

    /// When it was copied, once it has ended.
    pub(super) fn time(&self) -> Option<Range<Instant>> {
        let [start, end] =
            self.times.as_ref()?.each_ref().map(|time| *time.get_or_init(Instant::now));
        Some(start..end)
    }

    pub(super) fn direction(&self) -> Direction {
        self.copy.direction
    }

    pub(super) fn stores(&self) -> StorePolicy {
        self.stores
    }

    pub(super) fn portion_bytes(&self) -> usize {
        self.portion_bytes
    }

    pub(super) fn has_portions_left(&self) -> bool {
        !self.claims.are_all_taken()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.claims.are_all_finished()
    }
}
