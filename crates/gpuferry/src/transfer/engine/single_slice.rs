//! A blocking copy of one slice, which its own thread does alone. It has nothing to overlap, and on
//! cold caches making a job and polling it would add a fifth to its time.

use super::copy_task::copy_on_host;
use super::device_engine::Engine;
use super::slicing::{Slicing, Workload};
use crate::backend::Direction;
use crate::error::Result;
use crate::host::copy::StorePolicy;
use crate::order::Urgency;
use crate::route::Route;
use crate::transfer::enqueue::enqueue;
use crate::transfer::raw_copy::RawCopy;

impl Engine {
    /// `None`, with nothing done, unless the copy is that small and its lane is idle.
    ///
    /// # Safety
    /// Both sides are valid during the call, and nothing else conflicts with the copy.
    #[inline]
    pub(crate) unsafe fn copy_single_slice(
        &self,
        copy: &RawCopy,
        workload: Workload,
        urgency: Urgency,
        workers: usize,
    ) -> Option<Result<()>> {
        let (scheduler, bytes) = (&self.scheduler, copy.bytes());
        let slicing =
            Slicing::new(copy, workload, urgency, workers, scheduler.slot_allocator.traits);
        let stores = slicing.stores(0).unwrap_or(StorePolicy::NonTemporal);
        if slicing.helpers > 0 || slicing.end_of_slice(0, stores) < bytes {
            return None;
        }
        scheduler.with_idle_lane(urgency, copy.direction, |slot, queue| {
            let on_host = copy.host_stage(0..bytes, slot.address());
            // SAFETY: the caller's promise. The slot is ours, idle, and large enough.
            let copy_on_host = || unsafe { copy_on_host(&on_host, 0..bytes, stores) };
            let stage = copy.device_stage(0..bytes, slot.address());
            // SAFETY: as above, and `run` waits for the copy, after an error too.
            let dma =
                || queue.run(&[], |_, _| unsafe { enqueue(queue, &stage, Route::Staged, urgency) });
            if copy.direction == Direction::Upload {
                copy_on_host().and_then(|()| dma())
            } else {
                dma().and_then(|()| copy_on_host())
            }
        })
    }
}
