//! Moves bytes: chooses a route, and takes it.
//!
//! A small copy often runs on cold caches, where each line of code on its way costs some 35 ns. The
//! `inline` and `cold` marks here and in `layout` keep that way short and in one piece.

mod bands;
mod choice;
mod describe;
mod endpoint;
mod fill;
mod lent;
#[cfg(feature = "ndarray")]
mod ndarray;
mod raw_copy;
mod scattered;
pub(crate) mod staging;
mod strided;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use self::bands::Bands;
pub(crate) use self::choice::choose_pipelined_route;
use self::choice::{RouteInputs, Strategy, Waiting, choose_strategy};
pub(crate) use self::endpoint::Endpoint;
pub use self::endpoint::{Destination, Source};
pub(crate) use self::fill::fill;
pub use self::lent::Lent;
pub(crate) use self::raw_copy::RawCopy;
pub use self::scattered::{Gather, Scatter};
use self::staging::{Stager, Workload};
pub use self::strided::Strided;
use crate::backend::{Access, Direction};
use crate::error::{Error, Result};
use crate::layout::Block;
use crate::memory::DevicePool;
use crate::order::{Fence, Queue, Urgency, Use};
use crate::route::{CopyReport, Refusals, Route, RouteChoice};
use crate::trace::SpanKind;
use crate::trace::record::{Label, StreamTag, ThreadTimer};

/// What a device lends to its transfers.
#[derive(Clone, Copy)]
pub(crate) struct Resources<'a> {
    pub(crate) stager: &'a Stager,
    pub(crate) memory: &'a Arc<DevicePool>,
    /// For short work that depends on nothing pending.
    pub(crate) high_priority: &'a Queue,
    /// The user's stream, which may not be the one that does the work.
    pub(crate) tag: &'a StreamTag,
}

/// A checked copy.
pub(crate) struct Transfer<'a> {
    copy: RawCopy,
    choice: RouteChoice,
    urgency: Urgency,
    workload: Workload,
    /// Its one or two tracked sides, at the front.
    uses: [Use<'a>; 2],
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
        let (uses, tracked) = ([first, second.unwrap_or(first)], 1 + usize::from(second.is_some()));
        let copy = RawCopy::between(direction, source, destination)?;
        Ok(Self { copy, choice, urgency, workload: Workload::Single, uses, tracked, resources })
    }

    /// Says that the destination's pages have never been touched.
    pub(crate) fn into_fresh_pages(self) -> Self {
        Self { workload: Workload::FreshPages, ..self }
    }

    /// Copies after the queue's earlier work. The copy has ended on return, with an error too.
    pub(crate) fn run(&self, queue: &Queue) -> Result<CopyReport> {
        let ended = match self.way(queue, Waiting::Always) {
            Strategy::Queued(route) => self.run_queued(route, queue),
            way => return self.run_staged(way, queue),
        };
        match ended {
            // The driver refuses a range that another library has pinned in part.
            Err(Error::Driver { .. })
                if self.way(queue, Waiting::OnlyIfNeeded) == Strategy::Staged =>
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
        let route = match self.way(queue, Waiting::OnlyIfNeeded) {
            Strategy::Queued(Route::Driver) => {
                return Ok((self.run_queued(Route::Driver, queue)?, None));
            }
            Strategy::Queued(route) => route,
            way => return Ok((self.run_staged(way, queue)?, None)),
        };
        let fence = queue.submit(&self.uses[..self.tracked], |_, stream| {
            let _timer = self.label(route, queue).map(|label| label.time_stream(stream));
            // SAFETY: the caller answers for host memory, and the tracker for device memory.
            unsafe { enqueue(queue, &self.copy, route, self.urgency) }
        })?;
        Ok((CopyReport::new(route, self.copy.bytes(), Refusals::default()), Some(fence)))
    }

    fn way(&self, queue: &Queue, waiting: Waiting) -> Strategy {
        let (choice, urgency, workers) =
            (self.choice, self.urgency, self.resources.stager.workers());
        choose_strategy(
            queue.backend().as_ref(),
            &self.copy,
            RouteInputs { choice, urgency, waiting, workers },
        )
    }

    #[inline]
    fn label(&self, route: Route, queue: &Queue) -> Option<Box<Label>> {
        let mut label = self.copy.label(self.resources.tag, route, queue.backend().as_ref())?;
        if let Some(&rows) = self.uses[0].region.tracker.rows.get() {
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
        let first_byte = 0..usize::from(queue.traits().blocking);
        queue.run(&self.uses[..self.tracked], |backend, stream| {
            // SAFETY: it is a part of the copy, as in `run_queued`. The driver reads a byte early only if
            // it is pageable memory, on which nothing is pending.
            self.copy.for_each_block(first_byte, &mut |byte| unsafe {
                backend.copy(self.copy.direction, byte, stream)
            })
        })
    }

    #[inline]
    fn run_queued(&self, route: Route, queue: &Queue) -> Result<CopyReport> {
        let (label, _waiting) = self.blocking_label(route, queue);
        if route == Route::Driver && self.tracked == 2 {
            // The driver may read pageable memory at once, and a part of lent memory may be pinned and pending.
            self.wait_for_turn(queue)?;
        }
        queue.run(&self.uses[..self.tracked], |_, stream| {
            let _timer = label.map(|label| label.time_stream(stream));
            // SAFETY: the endpoints borrow both sides for the call, and `run` waits for the copy.
            unsafe { enqueue(queue, &self.copy, route, self.urgency) }
        })?;
        Ok(CopyReport::new(route, self.copy.bytes(), Refusals::default()))
    }

    #[inline(never)]
    fn run_staged(&self, way: Strategy, queue: &Queue) -> Result<CopyReport> {
        let planned =
            if way == Strategy::StagedAndRepacked { Route::Repacked } else { Route::Staged };
        let (label, _waiting) = self.blocking_label(planned, queue);
        // Slots and workers are shared, so they are taken only once nothing can hold them up.
        self.wait_for_turn(queue)?;
        let bands = (way == Strategy::StagedAndRepacked).then(|| Bands::new(self, label.clone()));
        // SAFETY: the endpoints borrow both sides until the wait is over, and earlier work has ended.
        let (route, refused) = unsafe {
            match bands {
                None | Some(Err(Error::OutOfDeviceMemory { .. })) => {
                    let ticket = self.resources.stager.post(
                        self.copy.clone(),
                        self.workload,
                        self.urgency,
                        label,
                    );
                    (Route::Staged, ticket.wait()?)
                }
                Some(bands) => (Route::Repacked, bands?.run()?),
            }
        };
        Ok(CopyReport::new(route, self.copy.bytes(), refused))
    }
}

/// Hands a copy to the device, within an operation of `queue`.
///
/// # Safety
/// As for [`Backend::copy`](crate::backend::Backend::copy).
#[inline]
pub(crate) unsafe fn enqueue(
    queue: &Queue,
    copy: &RawCopy,
    route: Route,
    urgency: Urgency,
) -> Result<()> {
    // The driver's route leaves gaps of its own, and the others don't hold the link's engines.
    let is_preemptible =
        matches!(route, Route::Pinned | Route::Staged) && queue.is_preemptible(urgency);
    // SAFETY: the caller's promise.
    unsafe {
        match copy.as_one_call().filter(|_| !is_preemptible && route != Route::Repacked) {
            _ if copy.bytes() == 0 => Ok(()),
            Some(block) => queue.backend().copy(copy.direction, block, queue.handle()),
            None => enqueue_in_parts(queue, copy, route, is_preemptible),
        }
    }
}

/// # Safety
/// As for [`enqueue`]; the copy is not empty.
#[inline(never)]
unsafe fn enqueue_in_parts(
    queue: &Queue,
    copy: &RawCopy,
    route: Route,
    is_preemptible: bool,
) -> Result<()> {
    let (backend, direction) = (queue.backend(), copy.direction);
    let queue_part = |part: Range<usize>, stream| {
        // SAFETY: the caller's promise, and later work on `queue` comes after every part.
        copy.for_each_block(part, &mut |block: &Block| unsafe {
            if route == Route::Repacked {
                // Neighbouring threads have to share the link's packets; the GPU's memory matters less.
                let ordered = direction.host_side().map_or(*block, |host| block.in_order_of(host));
                // Memory that was unpinned since the choice is left to the driver.
                if backend.repack(direction, &ordered, stream)? {
                    return Ok(());
                }
            }
            block.for_each_inner(block.pitched_axes(), &mut |call| {
                backend.copy(direction, call, stream)
            })
        })
    };
    if is_preemptible {
        queue.queue_preemptible(copy.bytes(), queue_part)
    } else {
        queue_part(0..copy.bytes(), queue.handle())
    }
}
