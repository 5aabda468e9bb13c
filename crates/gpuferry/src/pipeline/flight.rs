//! Steers the chunks in flight. The calling thread advances whichever of them can go on, and never
//! blocks on one while another has work to hand out.
//!
//! Copies that the driver takes directly are queued ahead and ordered on the device. Staged ones
//! are posted only when they can run at once: an upload when its berth is empty, a download when
//! the kernel has ended.

use std::collections::VecDeque;

use super::chunk::Chunk;
use super::operand::Operand;
use super::plan::Plan;
use crate::backend::{Access, Direction, Pattern, RawCopy};
use crate::device::Device;
use crate::error::Result;
use crate::host::backoff::Backoff;
use crate::memory::DeviceViewMut;
use crate::order::{Fence, Lease, Region, Urgency};
use crate::stream::Stream;
use crate::transfer::staging::{Pace, Stager, Ticket};
use crate::transfer::{self, Route, RouteChoice};

/// Dropping it waits for everything that it started, through its tickets and its leases.
pub(super) struct Flights<'a> {
    /// The oldest first.
    flights: VecDeque<Flight<'a>>,
    /// How many chunks have passed each stage.
    admitted: usize,
    launched: usize,
    released: usize,
    landed: usize,
    pinning_refused: bool,
    operands: &'a [Operand],
    routes: &'a [Route],
    plan: &'a Plan,
    memory: Region<'a>,
    stager: &'a Stager,
    stream: Stream,
    uploads: Lease<'a>,
    downloads: Lease<'a>,
    _compute: Lease<'a>,
}

#[derive(Default)]
struct Flight<'a> {
    /// Its staged uploads, and later its staged downloads too.
    tickets: Vec<Ticket<'a>>,
    computed: Option<Fence>,
    /// The end of its direct downloads.
    downloaded: Option<Fence>,
}

impl<'a> Flights<'a> {
    /// # Safety
    /// The operands stay borrowed until the result is dropped, and it is not leaked.
    pub(super) unsafe fn new(
        device: &'a Device,
        operands: &'a [Operand],
        routes: &'a [Route],
        plan: &'a Plan,
        memory: DeviceViewMut<'a, u8>,
    ) -> Result<Self> {
        let lease = || device.shared.spare_queues.lease();
        let compute = lease()?;
        Ok(Self {
            flights: VecDeque::new(),
            admitted: 0,
            launched: 0,
            released: 0,
            landed: 0,
            pinning_refused: false,
            operands,
            routes,
            plan,
            memory: memory.0.region,
            stager: &device.shared.stager,
            stream: Stream::on(device, (*compute).clone(), "pipeline".into(), RouteChoice::Auto),
            downloads: lease()?,
            uploads: lease()?,
            _compute: compute,
        })
    }

    /// Returns whether staging was refused pinned memory.
    pub(super) fn run(mut self, mut compute: impl FnMut(&Chunk<'_>) -> Result<()>) -> Result<bool> {
        let stages = self.routes.contains(&Route::Staged);
        let mut backoff = Backoff::new();
        while self.landed < self.plan.chunks() {
            let advanced =
                self.admit()? | self.launch(&mut compute)? | self.release()? | self.land()?;
            if advanced | (stages && self.stager.assist(!advanced)) {
                backoff = Backoff::new();
            } else {
                backoff.pause();
            }
        }
        self.stream.report_callback_panic().map(|()| self.pinning_refused)
    }

    /// Starts the next chunk's uploads, if a berth is empty.
    fn admit(&mut self) -> Result<bool> {
        let chunk = self.admitted;
        if chunk == self.plan.chunks() || self.flights.len() == self.plan.depth {
            return Ok(false);
        }
        self.flights.push_back(Flight::default());
        self.post_staged(chunk, Direction::Upload);
        self.queue_direct(chunk, Direction::Upload)?;
        self.admitted += 1;
        Ok(true)
    }

    /// Calls the user for the next chunk, once its staged uploads have ended.
    fn launch(&mut self, compute: &mut impl FnMut(&Chunk<'_>) -> Result<()>) -> Result<bool> {
        let chunk = self.launched;
        let Some(flight) = self.flights.get(chunk - self.landed) else { return Ok(false) };
        if !flight.staging_has_ended()? {
            return Ok(false);
        }
        let (queue, berth) = (&self.stream.queue, self.berth(chunk));
        let whole = [berth.used(Access::Write)];

        // Outputs are zeroed so that no kernel can pass on another chunk's bytes.
        let outputs = berth.part(0, self.plan.output_bytes);
        queue.submit(&whole, |backend, stream| {
            if outputs.bytes == 0 {
                return Ok(());
            }
            // SAFETY: the range is this chunk's own, and the tracker orders the fill.
            unsafe { backend.fill(outputs.address, outputs.bytes, Pattern::Byte(0), stream) }
        })?;
        compute(&Chunk::new(chunk, &self.stream, berth, self.operands, self.plan))?;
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

    /// Empties the oldest berth, once its results have arrived.
    fn land(&mut self) -> Result<bool> {
        let Some(oldest) = self.flights.front().filter(|_| self.landed < self.released) else {
            return Ok(false);
        };
        if !oldest.staging_has_ended()? || !is_complete(&oldest.downloaded)? {
            return Ok(false);
        }
        self.pinning_refused |= oldest.tickets.iter().any(Ticket::pinning_refused);
        self.flights.pop_front();
        self.landed += 1;
        Ok(true)
    }

    fn flight(&mut self, chunk: usize) -> &mut Flight<'a> {
        &mut self.flights[chunk - self.landed]
    }

    fn berth(&self, chunk: usize) -> Region<'a> {
        self.memory.part(chunk % self.plan.depth * self.plan.berth_bytes, self.plan.berth_bytes)
    }

    /// A chunk's copies in one direction: either the staged ones, or the others.
    fn copies(
        &self,
        chunk: usize,
        direction: Direction,
        staged: bool,
    ) -> Vec<(RawCopy, Route, Region<'a>)> {
        let (rows, upload) = (self.plan.rows_of(chunk), direction == Direction::Upload);
        let mut copies = Vec::new();
        for ((operand, &route), place) in
            self.operands.iter().zip(self.routes).zip(&self.plan.places)
        {
            let moves =
                if upload { operand.role.is_uploaded() } else { operand.role.is_downloaded() };
            if moves && place.row_bytes > 0 && (route == Route::Staged) == staged {
                let host = operand.address + rows.start * place.row_bytes;
                let region = self.berth(chunk).part(place.offset, rows.len() * place.row_bytes);
                let (source, destination) =
                    if upload { (host, region.address) } else { (region.address, host) };
                copies.push((
                    RawCopy { direction, source, destination, bytes: region.bytes },
                    route,
                    region,
                ));
            }
        }
        copies
    }

    fn post_staged(&mut self, chunk: usize, direction: Direction) {
        for (copy, ..) in self.copies(chunk, direction, true) {
            // SAFETY: the operand stays borrowed while `self` holds the ticket. The berth is idle:
            // its last chunk has landed, or this chunk's work on it has ended.
            let ticket = unsafe { self.stager.post(copy, Pace::Pipelined, Urgency::Bulk) };
            self.flight(chunk).tickets.push(ticket);
        }
    }

    fn queue_direct(&self, chunk: usize, direction: Direction) -> Result<Option<Fence>> {
        let copies = self.copies(chunk, direction, false);
        if copies.is_empty() {
            return Ok(None);
        }
        let (queue, access) = if direction == Direction::Upload {
            (&self.uploads, Access::Write)
        } else {
            (&self.downloads, Access::Read)
        };
        let uses: Vec<_> = copies.iter().map(|(.., region)| region.used(access)).collect();
        let queued = queue.submit(&uses, |_, _| {
            // SAFETY: the operands stay borrowed until the lease has drained this queue, and the
            // tracker orders the device's side.
            copies.iter().try_for_each(|&(copy, route, _)| unsafe {
                transfer::enqueue(queue, copy, route, Urgency::Bulk)
            })
        });
        queued.map(Some)
    }
}

impl Drop for Flights<'_> {
    fn drop(&mut self) {
        if self.landed < self.plan.chunks() {
            // A closure that failed may have left work on its chunk on other streams.
            let _ = self.stream.queue.run(&[self.memory.used(Access::Write)], |_, _| Ok(()));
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
