//! A limit on pinned host memory, which several devices may share. Unpinning stalls until the GPU
//! is idle, so blocks are kept for reuse until the budget needs their room or the user trims.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::pinned_range::PinnedRange;
use crate::error::{Error, Result};

/// An idle block serves a request that is smaller by at most this share.
const SLACK_SHARE: usize = 8;

pub(crate) struct PinnedBudget {
    limit: usize,
    /// For each device, buffers never get this much, up to half of the limit. Staging may take more
    /// while there is room.
    staging_reserve: usize,
    /// Never held across a slow call, so that giving a block back never waits.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    devices: usize,
    in_use: usize,
    staging: usize,
    idle: IdleBlocks,
}

#[derive(Default)]
struct IdleBlocks {
    /// The longest idle first.
    by_age: BTreeMap<u64, IdleBlock>,
    /// The pool, the size and the age of each that is reusable.
    by_size: BTreeSet<(usize, usize, u64)>,
    bytes: usize,
}

pub(super) struct IdleBlock {
    pub(super) range: PinnedRange,
    /// Identifies the pool that it came from, which alone may reuse it.
    pub(super) pool: usize,
    /// A user's memory only waits here to be unpinned.
    pub(super) reusable: bool,
}

/// The bytes of one staging slot, which go back to the budget when this is dropped.
pub(crate) struct StagingShare {
    budget: Arc<PinnedBudget>,
    bytes: usize,
    device_total: Arc<AtomicUsize>,
}

impl IdleBlocks {
    fn insert(&mut self, block: IdleBlock) {
        let age = self.by_age.last_key_value().map_or(0, |(last, _)| last + 1);
        self.by_size.extend(block.reusable.then_some((block.pool, block.range.len(), age)));
        self.bytes += block.range.len();
        self.by_age.insert(age, block);
    }

    fn remove(&mut self, age: u64) -> Option<IdleBlock> {
        let block = self.by_age.remove(&age)?;
        self.by_size.remove(&(block.pool, block.range.len(), age));
        self.bytes -= block.range.len();
        Some(block)
    }

    fn remove_oldest(&mut self) -> Option<IdleBlock> {
        self.remove(*self.by_age.first_key_value()?.0)
    }

    fn of_pool(&self, pool: usize) -> impl Iterator<Item = (&u64, &IdleBlock)> {
        self.by_age.iter().filter(move |(_, block)| block.pool == pool)
    }
}

impl PinnedBudget {
    pub(crate) fn new(limit: usize, staging_reserve: usize) -> Arc<Self> {
        Arc::new(Self { limit, staging_reserve, state: Mutex::default() })
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    pub(crate) fn staging_reserve(&self) -> usize {
        self.staging_reserve
    }

    pub(super) fn add_device(&self) {
        self.state.lock().devices += 1;
    }

    pub(super) fn remove_device(&self) {
        self.state.lock().devices -= 1;
    }

    /// `None` if there is no room. `device_total` counts the bytes too.
    pub(crate) fn share_for_staging(
        self: &Arc<Self>,
        bytes: usize,
        device_total: &Arc<AtomicUsize>,
    ) -> Option<StagingShare> {
        let mut state = self.state.lock();
        let room = self.limit - state.in_use - state.idle.bytes - state.staging;
        if self.staging_reserve == 0 || bytes > room {
            return None;
        }
        state.staging += bytes;
        device_total.fetch_add(bytes, Ordering::Relaxed);
        Some(StagingShare { budget: self.clone(), bytes, device_total: device_total.clone() })
    }

    /// Counts `size` more bytes as in use, and returns the idle blocks that have to go for that.
    pub(super) fn reserve(&self, size: usize) -> Result<Vec<IdleBlock>> {
        let mut state = self.state.lock();
        let reserved = (state.devices * self.staging_reserve).min(self.limit / 2);
        let (limit, in_use) = (self.limit - state.staging.max(reserved), state.in_use);
        let Some(room) = limit.checked_sub(in_use.saturating_add(size)) else {
            return Err(Error::PinnedBudgetExceeded { requested: size, in_use, limit });
        };
        state.in_use += size;
        let idle = &mut state.idle;
        Ok(std::iter::from_fn(|| (idle.bytes > room).then(|| idle.remove_oldest())?).collect())
    }

    pub(super) fn unreserve(&self, size: usize) {
        self.state.lock().in_use -= size;
    }

    /// The pool's idle block that fits best, which then counts as in use.
    pub(super) fn reuse(&self, pool: usize, size: usize) -> Option<PinnedRange> {
        let mut state = self.state.lock();
        let fitting = (pool, size, 0)..=(pool, size + size / SLACK_SHARE, u64::MAX);
        let &(_, _, age) = state.idle.by_size.range(fitting).next()?;
        let block = state.idle.remove(age)?.range;
        state.in_use += block.len();
        Some(block)
    }

    pub(super) fn set_aside(&self, idle: IdleBlock) {
        let mut state = self.state.lock();
        state.in_use -= idle.range.len();
        state.idle.insert(idle);
    }

    /// Dropping the result unpins the blocks.
    pub(super) fn take_idle(
        &self,
        pool: usize,
        wanted: impl Fn(&IdleBlock) -> bool,
    ) -> Vec<IdleBlock> {
        let idle = &mut self.state.lock().idle;
        let blocks = idle.of_pool(pool).filter(|(_, block)| wanted(block));
        let ages: Vec<_> = blocks.map(|(&age, _)| age).collect();
        ages.into_iter().filter_map(|age| idle.remove(age)).collect()
    }

    pub(super) fn idle_bytes(&self, pool: usize) -> usize {
        self.state.lock().idle.of_pool(pool).map(|(_, block)| block.range.len()).sum()
    }
}

impl Drop for StagingShare {
    fn drop(&mut self) {
        self.budget.state.lock().staging -= self.bytes;
        self.device_total.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
