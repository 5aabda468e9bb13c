//! The pinned buffers that slices pass through. They are pinned on first need and kept until trimmed.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::slicing::{SlotTraits, Traffic, Workload};
use crate::backend::{Direction, SharedBackend};
use crate::error::{Error, Result};
use crate::host::pages::Pages;
use crate::host::{self, limits};
use crate::memory::{PinnedBudget, PinnedRange, StagingShare};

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

/// A budget of `limit` bytes, with up to half of it set aside for slots.
pub(crate) fn pinned_budget(limit: usize) -> Arc<PinnedBudget> {
    let share = limit / 2 / SLOTS;
    let slot_bytes = if share < SMALLEST_SLOT { 0 } else { 1 << share.min(LARGEST_SLOT).ilog2() };
    PinnedBudget::new(limit, SLOTS * slot_bytes)
}

pub(super) enum Slot {
    Pinned {
        memory: PinnedRange,
        _share: StagingShare,
    },
    /// Works the same, but the driver has to stage it again.
    Pageable(Pages),
}

impl Slot {
    pub(super) fn address(&self) -> usize {
        match self {
            Self::Pinned { memory, .. } => memory.as_ptr().expose_provenance(),
            Self::Pageable(pages) => pages.as_ptr().expose_provenance(),
        }
    }

    pub(super) fn is_pinned(&self) -> bool {
        matches!(self, Self::Pinned { .. })
    }
}

/// Makes one device's slots. That takes a millisecond, so it is kept apart from the scheduler's lock.
pub(super) struct SlotAllocator {
    backend: SharedBackend,
    budget: Arc<PinnedBudget>,
    pub(super) traits: SlotTraits,
    pinned_bytes: Arc<AtomicUsize>,
}

impl SlotAllocator {
    pub(super) fn new(backend: SharedBackend, budget: Arc<PinnedBudget>) -> Self {
        let affordable = Some(budget.staging_reserve() / SLOTS).filter(|&bytes| bytes > 0);
        let bytes = affordable.unwrap_or(LARGEST_SLOT);
        let both_ways = (UPLOAD_SLOTS + DOWNLOAD_SLOTS) * bytes;
        let cache_is_small = limits::last_cache().is_some_and(|cache| both_ways > cache / 3);
        let traits = SlotTraits { bytes, can_demote: host::copy::can_demote(), cache_is_small };
        Self { backend, budget, traits, pinned_bytes: Arc::default() }
    }

    /// It is pageable if the budget or the system refuses.
    pub(super) fn allocate(&self) -> Result<Slot> {
        let pin = |share| {
            let memory = PinnedRange::allocate(&self.backend, self.traits.bytes, 1)?;
            Ok(Slot::Pinned { memory, _share: share })
        };
        match self.budget.share_for_staging(self.traits.bytes, &self.pinned_bytes).map(pin) {
            None | Some(Err(Error::PinningRefused { .. })) => {
                Pages::new(self.traits.bytes).map(Slot::Pageable)
            }
            Some(pinned) => pinned,
        }
    }

    pub(super) fn pinned_bytes(&self) -> usize {
        self.pinned_bytes.load(Ordering::Relaxed)
    }
}

pub(super) struct IdleSlots {
    /// The last one is the likeliest to be in a cache.
    slots: Vec<Slot>,
    traits: SlotTraits,
}

impl IdleSlots {
    pub(super) fn new(traits: SlotTraits) -> Self {
        Self { slots: Vec::new(), traits }
    }

    /// The most that one lane holds while it has these workloads.
    pub(super) fn most(
        &self,
        direction: Direction,
        mut workloads: impl Iterator<Item = Workload>,
    ) -> usize {
        let is_crowded = self.traits.cache_is_small
            && workloads.all(|each| {
                matches!(each, Workload::Pipelined { traffic: Traffic::StagedBothWays, .. })
            });
        let most = if is_crowded { SLOTS_IN_A_SMALL_CACHE } else { [UPLOAD_SLOTS, DOWNLOAD_SLOTS] };
        most[usize::from(direction != Direction::Upload)]
    }

    pub(super) fn slot_bytes(&self) -> usize {
        self.traits.bytes
    }

    pub(super) fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub(super) fn take(&mut self) -> Option<Slot> {
        self.slots.pop()
    }

    pub(super) fn take_pinned(&mut self) -> Option<Slot> {
        self.slots.pop_if(|slot| slot.is_pinned())
    }

    pub(super) fn give_back(&mut self, slot: Slot) {
        self.slots.insert(if slot.is_pinned() { self.slots.len() } else { 0 }, slot);
    }

    pub(super) fn take_all(&mut self) -> Vec<Slot> {
        std::mem::take(&mut self.slots)
    }
}
