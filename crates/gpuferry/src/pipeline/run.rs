//! Steers the chunks in flight. The calling thread advances whichever of them can go on, and never
//! blocks on one while another has work to hand out.
//!
//! Copies that the driver takes directly are queued ahead and ordered on the device. Staged ones
//! are posted only when they can run at once: an upload when its device slot is empty, a download when
//! the kernel has ended.

use std::collections::VecDeque;

use super::PipelineSummary;
use super::chunk::Chunk;
use super::chunk_layout::{ChunkLayout, ChunkSource};
use super::tracer::Tracer;
use crate::backend::{Access, Direction, Pattern};
use crate::device::Device;
use crate::error::Result;
use crate::host::backoff::Backoff;
use crate::order::{Fence, Lease, Urgency};
use crate::route::{Route, RouteChoice};
use crate::stream::Stream;
use crate::transfer;
use crate::transfer::staging::{Stager, Ticket};

/// Dropping it waits for everything that it started, through its tickets and its leases.
pub(super) struct Run<'a> {
    /// The oldest first.
    flights: VecDeque<Flight<'a>>,
    depth: usize,
    /// Why the source gives no more chunks. An error waits until the earlier ones are delivered.
    end: Option<Result<()>>,
    /// How many chunks have passed each stage.
    launched: usize,
    released: usize,
    landed: usize,
    summary: PipelineSummary,
    source: &'a mut dyn ChunkSource,
    stager: &'a Stager,
    stream: Stream,
    uploads: Lease<'a>,
    downloads: Lease<'a>,
    _compute: Lease<'a>,
    tracer: Tracer,
}

struct Flight<'a> {
    layout: ChunkLayout,
    /// Its staged uploads, and later its staged downloads too.
    tickets: Vec<Ticket<'a>>,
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
    ) -> Result<Self> {
        let lease = || device.shared.spare_queues.lease();
        let compute = lease()?;
        let stream = Stream::on(device, (*compute).clone(), "pipeline", RouteChoice::Auto);
        Ok(Self {
            flights: VecDeque::new(),
            depth,
            end: None,
            launched: 0,
            released: 0,
            landed: 0,
            summary: PipelineSummary::empty(),
            source,
            stager: &device.shared.stager,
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
        while self.end.is_none() || !self.flights.is_empty() {
            let advanced =
                self.admit()? | self.launch(&mut compute)? | self.release()? | self.land()?;
            let stages = self.flights.iter().any(|flight| !flight.tickets.is_empty());
            if advanced | (stages && self.stager.assist(!advanced)) {
                backoff = Backoff::new();
            } else {
                backoff.pause();
            }
        }
        self.end.take().transpose()?;
        self.stream.report_callback_panic().map(|()| self.summary.clone())
    }

    /// Starts the next chunk's uploads, if a device slot is empty.
    fn admit(&mut self) -> Result<bool> {
        if self.end.is_some() || self.flights.len() >= self.depth {
            return Ok(false);
        }
        let chunk = self.landed + self.flights.len();
        let layout = match self.source.load(chunk) {
            Ok(Some(layout)) => layout,
            end => {
                self.end = Some(end.map(drop));
                return Ok(true);
            }
        };
        self.summary.count(&layout, self.flights.len() + 1);
        let flight = Flight { layout, tickets: Vec::new(), computed: None, downloaded: None };
        self.flights.push_back(flight);
        self.post_staged(chunk, Direction::Upload);
        self.queue_direct(chunk, Direction::Upload).map(|_| true)
    }

    /// Calls the user for the next chunk, once its staged uploads have ended.
    fn launch(&mut self, compute: &mut impl FnMut(&Chunk<'_>) -> Result<()>) -> Result<bool> {
        let chunk = self.launched;
        let Some(flight) = self.flights.get(chunk - self.landed) else { return Ok(false) };
        if !flight.staging_has_ended()? {
            return Ok(false);
        }
        let (queue, slot) = (&self.stream.queue, self.source.slot(chunk));
        let whole = [slot.used(Access::Write)];

        // Outputs are zeroed so that no kernel can pass on another chunk's bytes.
        let outputs = slot.part(0, flight.layout.output_bytes);
        queue.submit(&whole, |backend, stream| {
            if outputs.bytes == 0 {
                return Ok(());
            }
            let _timer = self.tracer.time_fill(chunk, outputs.bytes, stream);
            // SAFETY: the range is this chunk's own, and the tracker orders the fill.
            unsafe { backend.fill(outputs.address, outputs.bytes, Pattern::Byte(0), stream) }
        })?;
        let call = || compute(&Chunk::new(chunk, &self.stream, slot, &flight.layout));
        self.tracer.time_closure(chunk, queue.handle(), call)?;
        // This also gathers whatever the user queued for the chunk on other streams.
        let computed = queue.submit(&whole, |_, _| Ok(()))?;

        let downloaded = self.queue_direct(chunk, Direction::Download)?;
        let flight = self.flight(chunk);
        (flight.computed, flight.downloaded) = (Some(computed), downloaded);
        self.launched += 1;
        Ok(true)
    }

    /// Posts the next chunk's staged downloads, once its kernel has ended.
    fn release(&mut self) -> Result<bool> {
        let chunk = self.released;
        if chunk == self.launched || !is_complete(&self.flight(chunk).computed)? {
            return Ok(false);
        }
        self.post_staged(chunk, Direction::Download);
        self.released += 1;
        Ok(true)
    }

    /// Empties the oldest device slot, once its results have arrived.
    fn land(&mut self) -> Result<bool> {
        let Some(oldest) = self.flights.front().filter(|_| self.landed < self.released) else {
            return Ok(false);
        };
        if !oldest.staging_has_ended()? || !is_complete(&oldest.downloaded)? {
            return Ok(false);
        }
        for refused in oldest.tickets.iter().map(Ticket::refusals) {
            self.summary.pinning_refused |= refused.pinning;
            self.summary.threads_refused |= refused.threads;
        }
        self.flights.pop_front();
        self.landed += 1;
        self.source.deliver(self.landed - 1).map(|()| true)
    }

    fn flight(&mut self, chunk: usize) -> &mut Flight<'a> {
        &mut self.flights[chunk - self.landed]
    }

    fn post_staged(&mut self, chunk: usize, direction: Direction) {
        let Flight { layout, tickets, .. } = &mut self.flights[chunk - self.landed];
        for (_, copy) in layout.copies(direction).filter(|(part, _)| part.is_staged()) {
            let label = self.tracer.label(chunk, &copy, Route::Staged);
            // SAFETY: the host memory is ours while the flight holds the ticket. The device slot is idle:
            // its last chunk has landed, or this chunk's work on it has ended.
            tickets.push(unsafe { self.stager.post(copy, layout.pace(), Urgency::Bulk, label) });
        }
    }

    fn queue_direct(&self, chunk: usize, direction: Direction) -> Result<Option<Fence>> {
        let copies = self.flights[chunk - self.landed].layout.copies(direction);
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
                // SAFETY: the host memory is ours until the chunk has landed or the lease has drained
                // this queue, and the tracker orders the device's side.
                unsafe { transfer::enqueue(queue, copy, route, Urgency::Bulk) }
            })
        });
        queued.map(Some)
    }
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        // A closure that failed may have left work on its chunk on other streams.
        for chunk in self.landed..self.landed + self.flights.len() {
            let _ = self
                .stream
                .queue
                .run(&[self.source.slot(chunk).used(Access::Write)], |_, _| Ok(()));
        }
    }
}

impl Flight<'_> {
    fn staging_has_ended(&self) -> Result<bool> {
        self.tickets.iter().try_fold(true, |all, ticket| Ok(all && ticket.has_ended()?))
    }
}

fn is_complete(fence: &Option<Fence>) -> Result<bool> {
    fence.as_ref().map_or(Ok(true), Fence::query)
}
