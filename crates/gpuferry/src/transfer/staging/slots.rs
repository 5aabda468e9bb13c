//! The ring's memory. Slots are pinned on first need and kept until trimmed.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Workload;
use crate::backend::{Direction, SharedBackend};
use crate::error::{Error, Result};
use crate::host::limits;
use crate::host::pages::Pages;
use crate::memory::PinnedRange;

/// The most slots that uploads hold. With more, filled slots fall out of the last-level cache.
const UPLOAD_SLOTS: usize = 6;
/// With fewer, the device overwrites lines that workers still cache, which halves its rate.
const DOWNLOAD_SLOTS: usize = 10;
/// For a pipeline that stages both ways, if the two would take over a third of the last-level cache.
/// With 105 MiB of it, these stay in that cache and the others don't.
const SLOTS_IN_A_SMALL_CACHE: [usize; 2] = [4, 5];
/// Urgent copies have as many again, so that they never wait for a slot of the bulk.
const SLOTS: usize = 2 * (UPLOAD_SLOTS + DOWNLOAD_SLOTS);
/// A device copy costs 2.5 µs beside its bytes, which at this size is 3% of the time.
const LARGEST_SLOT: usize = 4 << 20;
/// With smaller slots, pinning gains nothing.
const SMALLEST_SLOT: usize = 64 << 10;

pub(super) enum Slot {
    Pinned(PinnedRange),
    /// Works the same, but the driver has to stage it again.
    Ordinary(Pages),
}

impl Slot {
    pub(super) fn address(&self) -> usize {
        match self {
            Self::Pinned(pages) => pages.as_ptr().expose_provenance(),
            Self::Ordinary(pages) => pages.as_ptr().expose_provenance(),
        }
    }
}

pub(super) struct Slots {
    backend: SharedBackend,
    /// `None` if the budget is too small for pinned slots.
    affordable_bytes: Option<usize>,
    cache_is_small: bool,
    /// The last one is the likeliest to be in a cache.
    idle: Vec<Slot>,
    pub(super) usage: Arc<Usage>,
}

/// It can be read without the ring's lock, which is held across driver calls.
#[derive(Default)]
pub(super) struct Usage {
    pub(super) pinned_slots: AtomicUsize,
    pub(super) refusals: AtomicUsize,
}

impl Slots {
    /// Takes at most half the budget.
    pub(super) fn new(backend: SharedBackend, pinned_budget: usize) -> Self {
        let share = pinned_budget / 2 / SLOTS;
        let affordable_bytes =
            (share >= SMALLEST_SLOT).then(|| 1 << share.min(LARGEST_SLOT).ilog2());
        let both_ways = (UPLOAD_SLOTS + DOWNLOAD_SLOTS) * affordable_bytes.unwrap_or(0);
        let cache_is_small = limits::last_cache().is_some_and(|cache| both_ways > cache / 3);
        Self { backend, affordable_bytes, cache_is_small, idle: Vec::new(), usage: Arc::default() }
    }

    /// The most that one lane holds for copies at this pace.
    pub(super) fn most(&self, direction: Direction, pace: Workload) -> usize {
        let is_crowded =
            self.cache_is_small && matches!(pace, Workload::Pipelined { both_ways: true, .. });
        let most = if is_crowded { SLOTS_IN_A_SMALL_CACHE } else { [UPLOAD_SLOTS, DOWNLOAD_SLOTS] };
        most[usize::from(direction != Direction::Upload)]
    }

    /// A power of two.
    pub(super) fn slot_bytes(&self) -> usize {
        self.affordable_bytes.unwrap_or(LARGEST_SLOT)
    }

    pub(super) fn reserved_bytes(&self) -> usize {
        SLOTS * self.affordable_bytes.unwrap_or(0)
    }

    pub(super) fn has_idle(&self) -> bool {
        !self.idle.is_empty()
    }

    /// The caller holds fewer than [`SLOTS`].
    pub(super) fn take(&mut self) -> Result<Slot> {
        if let Some(slot) = self.idle.pop() {
            return Ok(slot);
        }
        match self.affordable_bytes.map(|bytes| PinnedRange::allocate(&self.backend, bytes, 1)) {
            None | Some(Err(Error::PinningRefused { .. })) => {
                self.usage.refusals.fetch_add(1, Ordering::Relaxed);
                Pages::new(self.slot_bytes()).map(Slot::Ordinary)
            }
            Some(pinned) => pinned.map(Slot::Pinned).inspect(|_| {
                self.usage.pinned_slots.fetch_add(1, Ordering::Relaxed);
            }),
        }
    }

    pub(super) fn give_back(&mut self, slot: Slot) {
        match slot {
            Slot::Pinned(_) => self.idle.push(slot),
            Slot::Ordinary(_) => self.idle.insert(0, slot),
        }
    }

    pub(super) fn take_idle(&mut self) -> Vec<Slot> {
        let pinned = self.idle.iter().filter(|slot| matches!(slot, Slot::Pinned(_))).count();
        self.usage.pinned_slots.fetch_sub(pinned, Ordering::Relaxed);
        std::mem::take(&mut self.idle)
    }
}
