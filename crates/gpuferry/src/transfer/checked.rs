//! A checked copy, which chooses its route and takes it.
//!
//! A small copy often runs on cold caches, where each line of code on its way costs some 35 ns. The
//! `inline` and `cold` marks here and in `layout` keep that way short and in one piece.

use std::sync::Arc;

use super::choice::{RouteInputs, Strategy, Waiting, choose_strategy};
use super::endpoint::Endpoint;
use super::engine::{Engine, JobBuilder, ScopedJob, StagedCopy, Traffic, Workload};
use super::enqueue::enqueue;
use super::raw_copy::RawCopy;
use crate::backend::{Access, Direction};
use crate::error::{Error, Result};
use crate::memory::DevicePool;
use crate::order::{Fence, Queue, Urgency, Use};
use crate::route::{CopyReport, Refusals, Route, RouteChoice};
use crate::trace::SpanKind;
use crate::trace::record::{Label, StreamTag, ThreadTimer};

/// What a device lends to its transfers.
#[derive(Clone, Copy)]
pub(crate) struct Resources<'a> {
    pub(crate) engine: &'a Arc<Engine>,
    pub(crate) memory: &'a Arc<DevicePool>,
    /// The user's stream, which may not be the one that does the work.
    pub(crate) tag: &'a StreamTag,
}

/// A checked copy.
pub(crate) struct Transfer<'a> {
    pub(super) copy: RawCopy,
    choice: RouteChoice,
    pub(super) urgency: Urgency,
    workload: Workload,
    /// Those that have free cores.
    workers: usize,
    /// Its tracked sides, at the front.
    uses: Option<[Use<'a>; 2]>,
    tracked: usize,
    resources: Resources<'a>,
}

impl<'a> Transfer<'a> {
    #[inline]
    pub(crate) fn plan(
        source: &Endpoint<'a>,
        destination: &Endpoint<'a>,
        choice: RouteChoice,
        urgency: Urgency,
        resources: Resources<'a>,
    ) -> Result<Self> {
        let (read, write) = (source.used(Access::Read), destination.used(Access::Write));
        let (direction, first, second) = match (
            source.on_device,
            destination.on_device,
            read,
            write,
        ) {
            (true, true, Some(read), _) => (Direction::OnDevice, read, write),
            (true, false, Some(read), _) => (Direction::Download, read, write),
            (false, true, _, Some(write)) => (Direction::Upload, write, read),
            _ => {
                return Err(Error::invalid(
                    "copy",
                    "both sides are host memory; copy between them on the host, or through a device buffer",
                ));
            }
        };
        let (uses, tracked) =
            (Some([first, second.unwrap_or(first)]), 1 + usize::from(second.is_some()));
        let copy = RawCopy::between(direction, source, destination)?;
        Ok(Self { uses, tracked, ..Self::untracked(copy, choice, urgency, resources) })
    }

    /// A copy of memory whose uses the caller orders.
    #[inline]
    pub(crate) fn untracked(
        copy: RawCopy,
        choice: RouteChoice,
        urgency: Urgency,
        resources: Resources<'a>,
    ) -> Self {
        // A model's tensors follow each other closely, so none needs a ramp of its own.
        let in_model = Workload::Pipelined { before: 0, after: 0, traffic: Traffic::OneWay };
        Self {
            workload: copy.file().map_or(Workload::Single, |_| in_model),
            workers: resources.engine.free_workers(copy.bytes()),
            copy,
            choice,
            urgency,
            uses: None,
            tracked: 0,
            resources,
        }
    }

    #[inline]
    pub(crate) fn uses(&self) -> &[Use<'a>] {
        self.uses.as_ref().map_or(&[], |uses| &uses[..self.tracked])
    }

    /// Says that the destination's pages have never been touched.
    pub(crate) fn into_fresh_pages(self) -> Self {
        Self { workload: Workload::FreshPages, ..self }
    }

    /// Copies after the queue's earlier work. The copy has ended on return, with an error too.
    pub(crate) fn run(&self, queue: &Queue) -> Result<CopyReport> {
        let ended = match self.strategy(queue, Waiting::Always) {
            Strategy::Queued(route) => self.run_queued(route, queue),
            staged => return self.run_staged(staged, queue),
        };
        match ended {
            // The driver refuses a range that another library has pinned in part.
            Err(Error::Driver { .. })
                if self.strategy(queue, Waiting::OnlyIfNeeded) == Strategy::Staged =>
            {
                self.run_staged(Strategy::Staged, queue)
            }
            ended => ended,
        }
    }

    /// Queues the copy and returns its fence, or runs it to its end if the host has a part in it.
    ///
    /// # Safety
    /// Host memory stays borrowed as it is now until the fence has ended.
    pub(crate) unsafe fn start(&self, queue: &Queue) -> Result<(CopyReport, Option<Fence>)> {
        let route = match self.strategy(queue, Waiting::OnlyIfNeeded) {
            Strategy::Queued(Route::Driver) => {
                return Ok((self.run_queued(Route::Driver, queue)?, None));
            }
            Strategy::Queued(route) => route,
            staged => return Ok((self.run_staged(staged, queue)?, None)),
        };
        let fence = queue.submit(self.uses(), |_, stream| {
            let _timer = self.label(route, queue).map(|label| label.time_stream(stream));
            // SAFETY: the caller answers for host memory, and the tracker for device memory.
            unsafe { enqueue(queue, &self.copy, route, self.urgency) }
        })?;
        Ok((CopyReport::new(route, self.copy.device_bytes(), Refusals::default()), Some(fence)))
    }

    /// Hands a copy within the device to it, within an operation of `queue`.
    ///
    /// # Safety
    /// As for [`enqueue`].
    pub(crate) unsafe fn enqueue_on_device(&self, queue: &Queue) -> Result<()> {
        let route = self.strategy(queue, Waiting::Never).route();
        let _timer = self.label(route, queue).map(|label| label.time_stream(queue.handle()));
        // SAFETY: the caller's promise.
        unsafe { enqueue(queue, &self.copy, route, self.urgency) }
    }

    pub(super) fn strategy(&self, queue: &Queue, waiting: Waiting) -> Strategy {
        let Self { choice, urgency, workers, .. } = *self;
        let cache_is_small = self.resources.engine.cache_is_small();
        choose_strategy(
            queue.backend().as_ref(),
            &self.copy,
            RouteInputs { choice, urgency, waiting, workers, cache_is_small },
        )
    }

    #[inline]
    pub(super) fn label(&self, route: Route, queue: &Queue) -> Option<Box<Label>> {
        let mut label = self.copy.label(self.resources.tag, route, queue.backend().as_ref())?;
        if let Some(&rows) = self.uses().first().and_then(|used| used.region.tracker.rows.get()) {
            self.copy.describe_padding(&mut label.span, rows);
        }
        Some(label)
    }

    /// The label of a copy that this thread waits for, and the timer of that wait.
    #[inline]
    fn blocking_label(
        &self,
        route: Route,
        queue: &Queue,
    ) -> (Option<Box<Label>>, Option<ThreadTimer>) {
        let begin = |mut label: Box<Label>| {
            label.span.blocking = true;
            let waiting = label.part(SpanKind::HostWait, label.span.bytes).time_thread();
            (label, waiting)
        };
        self.label(route, queue).map(begin).unzip()
    }

    /// Waits for everything that the copy comes after.
    #[inline(never)]
    fn wait_for_turn(&self, queue: &Queue) -> Result<()> {
        // Only real work makes a blocking stream wait for the legacy one, so one byte goes ahead.
        let byte = queue.traits().blocking.then(|| self.copy.one_byte()).flatten();
        // SAFETY: it lies within the copy, as in `run_queued`. The driver reads a byte early only if it
        // is pageable memory, on which nothing is pending.
        queue.run(self.uses(), |backend, stream| unsafe {
            byte.map_or(Ok(()), |byte| backend.copy(self.copy.direction, &byte, stream))
        })
    }

    #[inline]
    fn run_queued(&self, route: Route, queue: &Queue) -> Result<CopyReport> {
        let (label, _waiting) = self.blocking_label(route, queue);
        if route == Route::Driver && self.tracked == 2 {
            // The driver may read pageable memory at once, and a part of lent memory may be pinned and pending.
            self.wait_for_turn(queue)?;
        }
        queue.run(self.uses(), |_, stream| {
            let _timer = label.map(|label| label.time_stream(stream));
            // SAFETY: the endpoints borrow both sides for the call, and `run` waits for the copy.
            unsafe { enqueue(queue, &self.copy, route, self.urgency) }
        })?;
        Ok(CopyReport::new(route, self.copy.device_bytes(), Refusals::default()))
    }

    #[inline(never)]
    fn run_staged(&self, strategy: Strategy, queue: &Queue) -> Result<CopyReport> {
        let (label, _waiting) = self.blocking_label(strategy.route(), queue);
        // The driver's own wait sees the end of earlier work sooner than polling would.
        self.wait_for_turn(queue)?;
        let (engine, bytes) = (self.resources.engine, self.copy.device_bytes());
        // A trace gets its spans from the slices of a job.
        if strategy == Strategy::Staged && label.is_none() && !self.copy.converts_on_device() {
            // SAFETY: the endpoints borrow both sides for the call, and earlier work has ended.
            let copied = unsafe {
                engine.copy_single_slice(&self.copy, self.workload, self.urgency, self.workers)
            };
            if let Some(copied) = copied {
                return copied.map(|()| CopyReport::new(Route::Staged, bytes, Refusals::default()));
            }
        }
        let mut job = JobBuilder::blocking(engine);
        let route = self.stage(strategy, label, &mut job)?;
        // SAFETY: the endpoints borrow both sides until the wait is over, and earlier work has ended.
        let job = ScopedJob(unsafe { job.submit(None, None) });
        Ok(CopyReport::new(route, bytes, job.wait()?))
    }

    /// Adds it to a job, by one of the staged strategies, and returns its route.
    pub(super) fn stage(
        &self,
        strategy: Strategy,
        label: Option<Box<Label>>,
        job: &mut JobBuilder<'_>,
    ) -> Result<Route> {
        let Self { workload, urgency, workers, .. } = *self;
        let staged = StagedCopy { copy: self.copy.clone(), workload, urgency, workers, label };
        if strategy == Strategy::Staged {
            job.add(staged);
            return Ok(Route::Staged);
        }
        job.add_repacked(staged, strategy == Strategy::PinnedAndRepacked, self.resources.memory)
    }
}
