//! Takes the chunks through upload, compute and download. The calling thread advances whichever of
//! them can go on, and never blocks on one while another has work to hand out.
//!
//! Copies that the driver takes directly are queued ahead and ordered on the device. Staged ones are
//! jobs of the engine, so they go on while this thread is in the user's closure.

use std::collections::VecDeque;

use super::PipelineSummary;
use super::chunk::Chunk;
use super::chunk_layout::{ChunkLayout, ChunkSource};
use super::tracer::Tracer;
use crate::backend::{Access, Direction, Pattern};
use crate::device::Device;
use crate::error::Result;
use crate::host::backoff::Backoff;
use crate::order::{Fence, Lease};
use crate::route::{Route, RouteChoice};
use crate::stream::{Priority, Stream};
use crate::transfer;
use crate::transfer::engine::{JobBuilder, ScopedJob, StagedCopy};

/// Dropping it waits for everything that it started, through its jobs and its leases.
pub(super) struct Run<'a> {
    /// The oldest first.
    active: VecDeque<ActiveChunk>,
    depth: usize,
    /// Why the source gives no more chunks. An error waits until the earlier ones are delivered.
    end: Option<Result<()>>,
    /// How many chunks have passed each stage.
    launched: usize,
    completed: usize,
    summary: PipelineSummary,
    source: &'a mut dyn ChunkSource,
    stream: Stream,
    uploads: Lease<'a>,
    downloads: Lease<'a>,
    _compute: Lease<'a>,
    tracer: Tracer,
}

/// A chunk that has a device slot.
struct ActiveChunk {
    layout: ChunkLayout,
    /// Its staged uploads, and later its staged downloads too.
    jobs: Vec<ScopedJob>,
    computed: Option<Fence>,
    /// The end of its direct downloads.
    downloaded: Option<Fence>,
}

impl<'a> Run<'a> {
    /// # Safety
    /// The host memory in each layout allows its copies, and nothing else uses it, until its chunk
    /// is delivered or the result is dropped. That is not leaked.
    pub(super) unsafe fn new(
        device: &'a Device,
        source: &'a mut dyn ChunkSource,
        depth: usize,
        priority: Priority,
    ) -> Result<Self> {
        let level = priority.level(device)?;
        let lease = || device.shared.spare_queues.lease_with_priority(level);
        let compute = lease()?;
        let stream = Stream::on(device, (*compute).clone(), "pipeline", RouteChoice::Auto);
        Ok(Self {
            active: VecDeque::new(),
            depth,
            end: None,
            launched: 0,
            completed: 0,
            summary: PipelineSummary::empty(),
            source,
            tracer: Tracer::new(&stream),
            stream,
            downloads: lease()?,
            uploads: lease()?,
            _compute: compute,
        })
    }

    /// The summary lacks the device memory and the time.
    pub(super) fn run(
        mut self,
        mut compute: impl FnMut(&Chunk<'_>) -> Result<()>,
    ) -> Result<PipelineSummary> {
        let (mut backoff, _running) =
            (Backoff::new(), self.tracer.time_run(self.source.name(), self.depth));
        while self.end.is_none() || !self.active.is_empty() {
            let advanced = self.upload()? | self.launch(&mut compute)? | self.complete()?;
            let stages = self.active.iter().any(|active| !active.jobs.is_empty());
            let engine = &self.stream.device().shared.engine;
            backoff.pause_unless(advanced | (stages && engine.assist(!advanced)));
        }
        self.end.take().transpose()?;
        self.stream.report_callback_panic().map(|()| self.summary.clone())
    }

    /// Starts the next chunk's uploads, if a device slot is empty.
    fn upload(&mut self) -> Result<bool> {
        if self.end.is_some() || self.active.len() >= self.depth {
            return Ok(false);
        }
        let chunk = self.completed + self.active.len();
        let layout = match self.source.load(chunk) {
            Ok(Some(layout)) => layout,
            end => {
                self.end = Some(end.map(drop));
                return Ok(true);
            }
        };
        self.summary.count(&layout, self.active.len() + 1);
        let active = ActiveChunk { layout, jobs: Vec::new(), computed: None, downloaded: None };
        self.active.push_back(active);
        self.start_staged(chunk, Direction::Upload);
        self.queue_direct(chunk, Direction::Upload).map(|_| true)
    }

    /// Calls the user for the next chunk once its staged uploads have ended, and starts its downloads.
    fn launch(&mut self, compute: &mut impl FnMut(&Chunk<'_>) -> Result<()>) -> Result<bool> {
        let chunk = self.launched;
        let Some(active) = self.active.get(chunk - self.completed) else { return Ok(false) };
        if !active.staging_has_ended()? {
            return Ok(false);
        }
        let (queue, slot) = (&self.stream.queue, self.source.slot(chunk));
        let whole = [slot.used(Access::Write)];

        // Outputs are zeroed so that no kernel can pass on another chunk's bytes.
        let outputs = slot.part(0, active.layout.output_bytes);
        queue.submit(&whole, |backend, stream| {
            if outputs.bytes == 0 {
                return Ok(());
            }
            let _timer = self.tracer.time_fill(chunk, outputs.bytes, stream);
            // SAFETY: the range is this chunk's own, and the tracker orders the fill.
            unsafe { backend.fill(outputs.address, outputs.bytes, Pattern::Byte(0), stream) }
        })?;
        let call = || compute(&Chunk::new(chunk, &self.stream, slot, &active.layout));
        self.tracer.time_closure(chunk, queue.handle(), call)?;
        // This also gathers whatever the user queued for the chunk on other streams.
        let computed = queue.submit(&whole, |_, _| Ok(()))?;

        let downloaded = self.queue_direct(chunk, Direction::Download)?;
        let active = self.active(chunk);
        (active.computed, active.downloaded) = (Some(computed), downloaded);
        self.start_staged(chunk, Direction::Download);
        self.launched += 1;
        Ok(true)
    }

    /// Empties the oldest device slot, once its results have arrived.
    fn complete(&mut self) -> Result<bool> {
        let Some(oldest) = self.active.front().filter(|_| self.completed < self.launched) else {
            return Ok(false);
        };
        if !(oldest.staging_has_ended()?
            && is_complete(&oldest.computed)?
            && is_complete(&oldest.downloaded)?)
        {
            return Ok(false);
        }
        for refused in oldest.jobs.iter().filter_map(|job| job.outcome()?.ok()) {
            self.summary.pinning_refused |= refused.pinning;
            self.summary.threads_refused |= refused.threads;
        }
        self.active.pop_front();
        self.completed += 1;
        self.source.deliver(self.completed - 1).map(|()| true)
    }

    fn active(&mut self, chunk: usize) -> &mut ActiveChunk {
        &mut self.active[chunk - self.completed]
    }

    /// Downloads follow the chunk's kernel.
    fn start_staged(&mut self, chunk: usize, direction: Direction) {
        let ActiveChunk { layout, jobs, computed, .. } = &mut self.active[chunk - self.completed];
        let mut copies = layout.copies(direction).filter(|(part, _)| part.is_staged()).peekable();
        if copies.peek().is_none() {
            return;
        }
        let (engine, queue) = (&self.stream.device().shared.engine, &self.stream.queue);
        // A device with one worker has no core for the progress thread.
        let background =
            (engine.workers() > 1).then(|| JobBuilder::background(engine, queue.key()));
        self.summary.threads_refused |= matches!(background, Some(Err(_)));
        let mut job =
            background.and_then(Result::ok).unwrap_or_else(|| JobBuilder::blocking(engine));
        let (workload, urgency) = (layout.workload(), queue.urgency());
        for (_, copy) in copies {
            let label = self.tracer.label(chunk, &copy, Route::Staged);
            job.add(StagedCopy { copy, workload, urgency, workers: engine.workers(), label });
        }
        // SAFETY: the host memory is ours while the chunk holds the job. The device slot is idle by
        // then: its last chunk is complete, or this chunk's work on it ends with the fence.
        let job = ScopedJob(unsafe { job.submit(computed.clone(), None) });
        job.unpark_at_end();
        jobs.push(job);
    }

    fn queue_direct(&self, chunk: usize, direction: Direction) -> Result<Option<Fence>> {
        let copies = self.active[chunk - self.completed].layout.copies(direction);
        let copies: Vec<_> = copies.filter(|(part, _)| !part.is_staged()).collect();
        if copies.is_empty() {
            return Ok(None);
        }
        let (queue, access) = if direction == Direction::Upload {
            (&self.uploads, Access::Write)
        } else {
            (&self.downloads, Access::Read)
        };
        let slot = self.source.slot(chunk);
        let uses: Vec<_> = copies.iter().map(|(part, _)| part.region(slot).used(access)).collect();
        let queued = queue.submit(&uses, |_, stream| {
            copies.iter().try_for_each(|(part, copy)| {
                let route = part.operand.route;
                let _timer =
                    self.tracer.label(chunk, copy, route).map(|label| label.time_following(stream));
                // SAFETY: the host memory is ours until the chunk is complete or the lease has drained
                // this queue, and the tracker orders the device's side.
                unsafe { transfer::enqueue(queue, copy, route, queue.urgency()) }
            })
        });
        queued.map(Some)
    }
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        // A closure that failed may have left work on its chunk on other streams.
        for chunk in self.completed..self.completed + self.active.len() {
            let _ = self
                .stream
                .queue
                .run(&[self.source.slot(chunk).used(Access::Write)], |_, _| Ok(()));
        }
    }
}

impl ActiveChunk {
    fn staging_has_ended(&self) -> Result<bool> {
        self.jobs.iter().try_fold(true, |all, job| Ok(all && job.outcome().transpose()?.is_some()))
    }
}

fn is_complete(fence: &Option<Fence>) -> Result<bool> {
    fence.as_ref().map_or(Ok(true), Fence::query)
}
