//! Takes one slice of a plan through its steps.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::copy_task::CopyTask;
use super::plan::{Plan, Step};
use super::slots::Slot;
use super::workers::{QueuedTask, WorkerPool};
use crate::backend::Direction;
use crate::error::Result;
use crate::host::copy::StorePolicy;
use crate::order::{Fence, Queue};
use crate::route::Route;
use crate::trace::SpanKind;
use crate::trace::record::Label;
use crate::transfer::enqueue::enqueue;

/// Where the steps run.
pub(super) struct Executors<'a> {
    pub(super) workers: &'a WorkerPool,
    pub(super) scheduler: usize,
    /// Kernels may have to wait for room on the GPU, so they stay off the streams of the DMA.
    pub(super) kernels: &'a Queue,
}

pub(super) struct Slice {
    pub(super) plan: Arc<Plan>,
    pub(super) range: Range<usize>,
    /// It has one from its first step that needs it to the end of the last.
    pub(super) slot: Option<HeldSlot>,
    /// Its own from start to end, if the plan has scratch memory.
    pub(super) tile: Option<usize>,
    /// Those that have not ended.
    steps: &'static [Step],
    /// The first of those, once it has started.
    running: Option<Running>,
}

pub(super) struct HeldSlot {
    pub(super) slot: Slot,
    pub(super) stores: StorePolicy,
    /// When the slice took it, if the tuner chose the stores.
    pub(super) tuned_at: Option<Instant>,
}

enum Running {
    OnHost(Arc<CopyTask>),
    OnDevice(Fence),
}

impl Slice {
    pub(super) fn new(plan: Arc<Plan>, range: Range<usize>, tile: Option<usize>) -> Self {
        Self { steps: plan.steps(), plan, range, slot: None, tile, running: None }
    }

    /// The step that runs or is next. `None` once it has ended.
    pub(super) fn step(&self) -> Option<Step> {
        self.steps.first().copied()
    }

    pub(super) fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub(super) fn needs_slot(&self) -> bool {
        self.step().is_some_and(|step| self.plan.needs_slot(step))
    }

    /// Returns whether the running step has ended, and moves on to the next if so.
    pub(super) fn poll(&mut self) -> bool {
        let outcome = match &self.running {
            Some(Running::OnHost(task)) => task.outcome().inspect(|_| self.trace_host_copy(task)),
            Some(Running::OnDevice(fence)) => fence.outcome(),
            None => None,
        };
        let Some(outcome) = outcome else { return false };
        (self.running, self.steps) = (None, &self.steps[1..]);
        if let Err(error) = outcome {
            self.plan.job.fail(error);
            self.abandon();
        }
        true
    }

    /// Skips the steps that are left. None is running.
    pub(super) fn abandon(&mut self) {
        debug_assert!(!self.is_running());
        self.steps = &[];
    }

    /// Starts the next step. It has a slot if it needs one.
    pub(super) fn start(&mut self, dma: &Queue, executors: &Executors<'_>) {
        let _origin = self.plan.job.origin.attribute();
        let started = match (self.step(), &self.slot, self.tile) {
            (Some(Step::HostCopy), Some(held), _) => Ok(self.start_host_copy(held, executors)),
            (Some(Step::Dma), held, _) => self.start_dma(held.as_ref().map(|held| &held.slot), dma),
            (Some(Step::Kernel), _, Some(tile)) => self.start_kernel(tile, executors.kernels),
            _ => unreachable!("the lane starts only a step that has what it needs"),
        };
        match started {
            Ok(running) => self.running = Some(running),
            Err(error) => {
                self.plan.job.fail(error);
                self.abandon();
            }
        }
    }

    fn start_host_copy(&self, held: &HeldSlot, executors: &Executors<'_>) -> Running {
        let Plan { copy, slicing, label, job, .. } = &*self.plan;
        let copy = copy.host_stage(self.range.clone(), held.slot.address());
        // SAFETY: the plan keeps the user's memory valid, and the slot is large enough. This slice
        // holds both until the task has ended.
        let task = Arc::new(unsafe {
            CopyTask::new(copy, slicing.portion_bytes, slicing.refine(held.stores), label.is_some())
        });
        executors.workers.push(QueuedTask {
            task: task.clone(),
            helpers: slicing.helpers,
            urgency: slicing.urgency,
            client: job.client,
            scheduler: executors.scheduler,
        });
        Running::OnHost(task)
    }

    fn start_dma(&self, slot: Option<&Slot>, queue: &Queue) -> Result<Running> {
        let Plan { copy, slicing, .. } = &*self.plan;
        let (range, bytes) = (self.range.clone(), self.range.len());
        let mut copy = match self.tile {
            Some(tile) => copy.host_stage(range, tile),
            None => copy.part(range),
        };
        if let Some(slot) = slot {
            copy = copy.device_stage(0..bytes, slot.address());
        }
        let fence = queue.submit(&[], |_, stream| {
            let _timer = self.dma_label(slot).map(|label| label.time_following(stream));
            // SAFETY: the plan keeps both sides valid, and any slot and any tile are large
            // enough. This slice holds them all until the fence has ended.
            unsafe { enqueue(queue, &copy, Route::Staged, slicing.urgency) }
        });
        fence.map(Running::OnDevice)
    }

    fn start_kernel(&self, tile: usize, queue: &Queue) -> Result<Running> {
        let Plan { copy, slicing, label, .. } = &*self.plan;
        let mut copy = copy.device_stage(self.range.clone(), tile);
        copy.direction = Direction::OnDevice;
        let label = label.as_ref().map(|label| label.part(SpanKind::DeviceCopy, copy.bytes()));
        let fence = queue.submit(&[], |_, stream| {
            let _timer = label.map(|label| label.time_stream(stream));
            // SAFETY: as in `start_dma`.
            unsafe { enqueue(queue, &copy, Route::Repacked, slicing.urgency) }
        });
        fence.map(Running::OnDevice)
    }

    fn trace_host_copy(&self, task: &CopyTask) {
        if let (Some(label), Some(time)) = (&self.plan.label, task.time()) {
            let is_upload = self.plan.copy.direction == Direction::Upload;
            let kind = if is_upload { SpanKind::HostCopyUp } else { SpanKind::HostCopyDown };
            label.part(kind, self.range.len()).file(time);
        }
    }

    fn dma_label(&self, slot: Option<&Slot>) -> Option<Box<Label>> {
        let whole = self.plan.label.as_ref()?;
        let mut label = whole.part(whole.span.kind, self.range.len());
        if slot.is_some_and(|slot| !slot.is_pinned()) {
            label.span.route = Some(Route::Driver);
        }
        Some(label)
    }
}
