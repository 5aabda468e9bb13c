//! Moves bytes: chooses a route, and takes it.

mod endpoint;
mod fill;
mod lent;
mod route;
pub(crate) mod staging;

pub(crate) use self::endpoint::Endpoint;
pub use self::endpoint::{Destination, Source};
pub(crate) use self::fill::fill;
pub use self::lent::Lent;
pub use self::route::{CopyReport, Route, RouteChoice};
use self::route::{Waiting, choose_route};
use self::staging::{Pace, Stager};
use crate::backend::{Access, Direction, RawCopy};
use crate::error::{Error, Result, check_lengths};
use crate::order::{Fence, Queue, Urgency, Use};

/// A checked copy.
pub(crate) struct Transfer<'a> {
    copy: RawCopy,
    choice: RouteChoice,
    urgency: Urgency,
    pace: Pace,
    /// Its one or two tracked sides, at the front.
    uses: [Use<'a>; 2],
    tracked: usize,
    stager: &'a Stager,
}

impl<'a> Transfer<'a> {
    pub(crate) fn plan(
        source: Endpoint<'a>,
        destination: Endpoint<'a>,
        choice: RouteChoice,
        urgency: Urgency,
        stager: &'a Stager,
    ) -> Result<Self> {
        check_lengths(source.len, destination.len)?;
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
        let copy = RawCopy {
            direction,
            source: source.address,
            destination: destination.address,
            bytes: source.bytes,
        };
        Ok(Self { copy, choice, urgency, pace: Pace::Alone, uses, tracked, stager })
    }

    /// Says that the destination's pages have never been touched.
    pub(crate) fn into_fresh_pages(self) -> Self {
        Self { pace: Pace::FreshPages, ..self }
    }

    /// Copies after the queue's earlier work. The copy has ended on return, with an error too.
    pub(crate) fn run(self, queue: &Queue) -> Result<CopyReport> {
        match self.run_by(self.route(queue, Waiting::Always), queue) {
            // The driver refuses a range that another library has pinned in part.
            Err(Error::Driver { .. })
                if self.route(queue, Waiting::OnlyIfNeeded) == Route::Staged =>
            {
                self.run_by(Route::Staged, queue)
            }
            ended => ended,
        }
    }

    /// Queues the copy and returns its fence, or runs it to its end if it involves ordinary memory.
    ///
    /// # Safety
    /// Host memory stays borrowed as it is now until the fence has ended.
    pub(crate) unsafe fn start(self, queue: &Queue) -> Result<(CopyReport, Option<Fence>)> {
        let route = self.route(queue, Waiting::OnlyIfNeeded);
        if !matches!(route, Route::Pinned | Route::OnDevice) {
            return Ok((self.run_by(route, queue)?, None));
        }
        // SAFETY: the caller answers for host memory, and the tracker for device memory.
        let fence = queue.submit(&self.uses[..self.tracked], |_, _| unsafe {
            enqueue(queue, self.copy, route, self.urgency)
        })?;
        Ok((CopyReport { route, bytes: self.copy.bytes, pinning_refused: false }, Some(fence)))
    }

    fn route(&self, queue: &Queue, waiting: Waiting) -> Route {
        choose_route(queue.backend().as_ref(), self.copy, self.choice, self.urgency, waiting)
    }

    /// Waits for everything that the copy comes after.
    fn wait_for_turn(&self, queue: &Queue) -> Result<()> {
        // Only real work makes a blocking stream wait for the legacy one, so one byte goes ahead.
        let first_byte = RawCopy { bytes: usize::from(queue.traits().blocking), ..self.copy };
        // SAFETY: it is a part of the copy, as in `run_by`. The driver reads a byte early only if it is
        // ordinary memory, on which nothing is pending.
        queue.run(&self.uses[..self.tracked], |_, _| unsafe {
            enqueue(queue, first_byte, Route::Driver, self.urgency)
        })
    }

    fn run_by(&self, route: Route, queue: &Queue) -> Result<CopyReport> {
        let uses = &self.uses[..self.tracked];
        let mut pinning_refused = false;
        if route == Route::Staged {
            // Slots and workers are shared, so they are taken only once nothing can hold them up.
            self.wait_for_turn(queue)?;
            // SAFETY: the endpoints borrow both sides until the wait is over, and earlier work has ended.
            pinning_refused =
                unsafe { self.stager.post(self.copy, self.pace, self.urgency) }.wait()?;
        } else {
            if route == Route::Driver && self.tracked == 2 {
                // The driver may read ordinary memory at once, and a part of lent memory may be pinned and pending.
                self.wait_for_turn(queue)?;
            }
            // SAFETY: the endpoints borrow both sides for the call, and `run` waits for the copy.
            queue.run(uses, |_, _| unsafe { enqueue(queue, self.copy, route, self.urgency) })?;
        }
        Ok(CopyReport { route, bytes: self.copy.bytes, pinning_refused })
    }
}

/// Hands a copy to the device, within an operation of `queue`.
///
/// # Safety
/// As for [`Backend::copy`](crate::backend::Backend::copy).
pub(crate) unsafe fn enqueue(
    queue: &Queue,
    copy: RawCopy,
    route: Route,
    urgency: Urgency,
) -> Result<()> {
    let queue_part = |part: std::ops::Range<usize>, stream| {
        let (source, destination) = (copy.source + part.start, copy.destination + part.start);
        // SAFETY: the caller's promise, and later work on `queue` comes after every part.
        unsafe {
            queue.backend().copy(RawCopy { source, destination, bytes: part.len(), ..copy }, stream)
        }
    };
    match route {
        _ if copy.bytes == 0 => Ok(()),
        Route::Pinned | Route::Staged => queue.share_link(copy.bytes, urgency, queue_part),
        // The driver's route leaves gaps of its own, and a copy on the device doesn't use the link.
        Route::Driver | Route::OnDevice => queue_part(0..copy.bytes, queue.handle()),
    }
}
