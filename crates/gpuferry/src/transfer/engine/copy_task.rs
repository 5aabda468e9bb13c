//! A copy between a slot and the user's memory or file, which threads take in portions.

use std::ops::Range;
use std::sync::OnceLock;
use std::time::Instant;

use super::protocol::Claims;
use crate::backend::Direction;
use crate::error::{Error, Result};
use crate::host;
use crate::host::copy::StorePolicy;
use crate::input_file::InputFile;
use crate::layout::Block;
use crate::transfer::raw_copy::RawCopy;

/// Copies one thread's portion of a host stage. It fails only for a file.
///
/// # Safety
/// As for [`host::copy::block`], of that portion.
pub(super) unsafe fn copy_on_host(
    stage: &RawCopy,
    portion: Range<usize>,
    stores: StorePolicy,
) -> Result<()> {
    if let Some(file) = stage.file() {
        // SAFETY: the caller's promise.
        return unsafe { read_portion(file, stage, portion, stores) };
    }
    if let Some(runs) = stage.scattered_runs(portion.clone()) {
        // SAFETY: the caller's promise.
        unsafe { host::copy::runs(runs, stage.block().conversion, stores) };
        return Ok(());
    }
    stage.for_each_block_of_portion(portion, &mut |block| {
        // SAFETY: the caller's promise.
        unsafe { host::copy::block(block, stores) };
        Ok(())
    })
}

/// Neighbours in the file take one read.
///
/// # Safety
/// As for [`host::copy::read_block`], of that portion.
unsafe fn read_portion(
    file: &InputFile,
    stage: &RawCopy,
    portion: Range<usize>,
    stores: StorePolicy,
) -> Result<()> {
    // SAFETY: the caller's promise, and each block is of the portion.
    let read = |block: Block| unsafe { host::copy::read_block(file, &block, stores) };
    let mut unread: Option<Block> = None;
    stage.for_each_block_of_portion(portion, &mut |next| match &mut unread {
        Some(last)
            if last.is_plain()
                && next.is_plain()
                && last.addresses.map(|at| at + last.run) == next.addresses =>
        {
            last.run += next.run;
            Ok(())
        }
        _ => unread.replace(*next).map_or(Ok(()), read),
    })?;
    unread.map_or(Ok(()), read)?;
    file.check_is_unchanged()
}

pub(super) struct CopyTask {
    copy: RawCopy,
    portion_bytes: usize,
    stores: StorePolicy,
    claims: Claims,
    error: OnceLock<Error>,
    /// When its first portion began and its last one ended, if a trace wants that.
    times: Option<[OnceLock<Instant>; 2]>,
}

impl CopyTask {
    /// # Safety
    /// Both sides are host memory or a file, valid, disjoint and undisturbed until the task has ended.
    pub(super) unsafe fn new(
        copy: RawCopy,
        portion_bytes: usize,
        stores: StorePolicy,
        is_timed: bool,
    ) -> Self {
        let (claims, times) = (Claims::new(copy.bytes()), is_timed.then(Default::default));
        Self { copy, portion_bytes, stores, claims, error: OnceLock::new(), times }
    }

    /// Returns false if no portion is left.
    pub(super) fn copy_portion(&self) -> bool {
        let Some(portion) = self.claims.claim(self.portion_bytes) else { return false };
        self.note_time(0, portion.start == 0);
        // SAFETY: the portion is ours alone, and the task can't end before we finish it.
        if let Err(error) = unsafe { copy_on_host(&self.copy, portion.clone(), self.stores) } {
            self.error.get_or_init(|| error);
        }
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

    /// `None` until it has ended.
    pub(super) fn outcome(&self) -> Option<Result<()>> {
        self.claims.are_all_finished().then(|| self.error.get().cloned().map_or(Ok(()), Err))
    }
}
