//! Puts a job together. Nothing runs until it is submitted, and submitting can't fail.

use std::sync::Arc;
use std::thread::Thread;

use super::device_engine::Engine;
use super::handle::Job;
use super::job::{Client, RunningJob};
use super::plan::Plan;
use super::scheduler::{Work, lane_index};
use super::scratch::Scratch;
use super::slicing::{Slicing, Workload};
use crate::backend::StreamKey;
use crate::error::{Error, Result};
use crate::memory::DevicePool;
use crate::order::{Fence, Urgency};
use crate::route::Route;
use crate::trace::record::Label;
use crate::transfer::raw_copy::RawCopy;

pub(crate) struct JobBuilder<'a> {
    engine: &'a Arc<Engine>,
    plans: Vec<Arc<Plan>>,
    job: Arc<RunningJob>,
    progress_thread: Option<Thread>,
}

/// A copy of at least one byte that goes through the slots.
pub(crate) struct StagedCopy {
    pub(crate) copy: RawCopy,
    pub(crate) workload: Workload,
    pub(crate) urgency: Urgency,
    /// The most threads that copy for it.
    pub(crate) workers: usize,
    pub(crate) label: Option<Box<Label>>,
}

impl<'a> JobBuilder<'a> {
    /// A job that advances only while a thread waits for it.
    pub(crate) fn blocking(engine: &'a Arc<Engine>) -> Self {
        let job = RunningJob::new(Client::Thread(std::thread::current().id()));
        Self { engine, plans: Vec::new(), job, progress_thread: None }
    }

    /// A job that the progress thread advances while no other thread does.
    pub(crate) fn background(engine: &'a Arc<Engine>, stream: StreamKey) -> Result<Self> {
        let (job, thread) = (RunningJob::new(Client::Stream(stream)), engine.progress_thread()?);
        Ok(Self { engine, plans: Vec::new(), job, progress_thread: Some(thread) })
    }

    pub(crate) fn is_in_background(&self) -> bool {
        self.progress_thread.is_some()
    }

    pub(crate) fn has_copies(&self) -> bool {
        !self.plans.is_empty()
    }

    /// Has the job drop `operands` at its end, on any thread. That drop must run no user's code.
    pub(crate) fn keep(&self, operands: impl Send + 'static) {
        self.job.keep(Box::new(operands));
    }

    /// Adds a copy whose device stage is plain DMA.
    pub(crate) fn add(&mut self, mut staged: StagedCopy) {
        if staged.copy.converts_on_device() {
            staged.copy.convert_on_host();
        }
        let slicing = self.slicing(&staged.copy, &staged);
        self.push(staged, slicing, None, true);
    }

    /// Adds a copy that crosses the link in the host's order, with a kernel between scratch memory
    /// and the bytes' places. If `pool` has no room for that, it does without. Returns the route.
    /// `is_pinned` says that the host's side is pinned, is contiguous in that order, and doesn't convert.
    pub(crate) fn add_repacked(
        &mut self,
        mut staged: StagedCopy,
        is_pinned: bool,
        pool: &Arc<DevicePool>,
    ) -> Result<Route> {
        let copy = staged.copy.in_host_order();
        let mut slicing = self.slicing(&copy, &staged);
        if is_pinned {
            slicing.helpers = 0;
        }
        let shared = &self.engine.scheduler.scratch[lane_index(staged.urgency, copy.direction)];
        match shared.get(pool, copy.bytes(), slicing.slice_bytes) {
            Err(Error::OutOfDeviceMemory { .. }) => {
                staged.label.iter_mut().for_each(|label| label.span.route = Some(Route::Staged));
                self.add(staged);
                Ok(Route::Staged)
            }
            scratch => {
                self.push(StagedCopy { copy, ..staged }, slicing, Some(scratch?), !is_pinned);
                Ok(Route::Repacked)
            }
        }
    }

    fn slicing(&self, copy: &RawCopy, staged: &StagedCopy) -> Slicing {
        let slots = self.engine.scheduler.slot_allocator.traits;
        Slicing::new(copy, staged.workload, staged.urgency, staged.workers, slots)
    }

    fn push(
        &mut self,
        staged: StagedCopy,
        slicing: Slicing,
        scratch: Option<Arc<Scratch>>,
        uses_slots: bool,
    ) {
        let StagedCopy { copy, label, .. } = staged;
        self.plans.push(Arc::new(Plan {
            copy,
            slicing,
            scratch,
            uses_slots,
            label,
            job: self.job.clone(),
        }));
    }

    /// The copies begin once `after` has ended. The job ends once they have, and `until` too.
    ///
    /// # Safety
    /// From the end of `after` until the job has an outcome, both sides of each copy are valid, and
    /// nothing else conflicts with it.
    pub(crate) unsafe fn submit(self, after: Option<Fence>, until: Option<Fence>) -> Job {
        let Self { engine, plans, job, progress_thread } = self;
        // Only now, since the user's code that ran meanwhile may have waited for all jobs.
        if let Some(thread) = &progress_thread {
            job.enter(&engine.scheduler.background, thread.clone());
        }
        let status = job.status.clone();
        let copies = plans.into_iter().map(|plan| (after.clone(), Work::Copy(plan)));
        let wait = until.map(|fence| (Some(fence), Work::Wait(job.clone())));
        engine.scheduler.add(copies.chain(wait));
        progress_thread.iter().for_each(Thread::unpark);
        Job { status, engine: engine.clone() }
    }

    /// A job without copies, which ends with `fence`.
    pub(crate) fn watch(self, fence: Option<Fence>) -> Job {
        assert!(!self.has_copies());
        // SAFETY: there are no copies.
        unsafe { self.submit(None, fence) }
    }
}
