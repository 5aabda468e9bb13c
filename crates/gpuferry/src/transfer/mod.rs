//! Moves bytes: chooses a route, and takes it.

mod endpoint;
mod fill;
mod route;
pub(crate) mod staging;

pub(crate) use self::endpoint::Endpoint;
pub use self::endpoint::{Destination, Source};
pub(crate) use self::fill::fill;
pub use self::route::{CopyReport, Route, RouteChoice};
use self::route::{Waiting, choose_route};
use self::staging::{Pace, Stager};
use crate::backend::{Access, Backend, Direction, RawCopy, StreamHandle};
use crate::error::{Error, Result, check_lengths};
use crate::order::{Queue, Use};

/// A checked copy.
pub(crate) struct Transfer<'a> {
    copy: RawCopy,
    choice: RouteChoice,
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
        stager: &'a Stager,
    ) -> Result<Self> {
        check_lengths(source.len, destination.len)?;
        let (direction, uses, tracked) =
            match (source.used(Access::Read), destination.used(Access::Write)) {
                (Some(read), Some(write)) => (Direction::OnDevice, [read, write], 2),
                (Some(read), None) => (Direction::Download, [read; 2], 1),
                (None, Some(write)) => (Direction::Upload, [write; 2], 1),
                (None, None) => {
                    return Err(Error::invalid(
                        "copy",
                        "both sides are host memory; use copy_from_slice",
                    ));
                }
            };
        let copy = RawCopy {
            direction,
            source: source.address,
            destination: destination.address,
            bytes: source.bytes,
        };
        Ok(Self { copy, choice, pace: Pace::Alone, uses, tracked, stager })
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

    /// Queues the copy and returns, or runs it to its end if it involves ordinary memory.
    ///
    /// # Safety
    /// Host memory stays borrowed as it is now until `queue` has been drained.
    pub(crate) unsafe fn start(self, queue: &Queue) -> Result<CopyReport> {
        let route = self.route(queue, Waiting::OnlyIfNeeded);
        if !matches!(route, Route::Pinned | Route::OnDevice) {
            return self.run_by(route, queue);
        }
        // SAFETY: the caller answers for host memory, and the tracker for device memory.
        queue.submit(&self.uses[..self.tracked], |backend, stream| unsafe {
            self.enqueue(backend, stream)
        })?;
        Ok(CopyReport { route, bytes: self.copy.bytes, pinning_refused: false })
    }

    fn route(&self, queue: &Queue, waiting: Waiting) -> Route {
        choose_route(queue.backend().as_ref(), self.copy, self.choice, waiting)
    }

    fn run_by(&self, route: Route, queue: &Queue) -> Result<CopyReport> {
        let uses = &self.uses[..self.tracked];
        let mut pinning_refused = false;
        if route == Route::Staged {
            // Slots and workers are shared, so they are taken only once nothing can hold them up.
            queue.run(uses, |_, _| Ok(()))?;
            // SAFETY: the endpoints borrow both sides until the wait is over, and earlier work has ended.
            pinning_refused = unsafe { self.stager.post(self.copy, self.pace) }.wait()?;
        } else {
            // SAFETY: the endpoints borrow both sides for the call, and `run` waits for the copy.
            queue.run(uses, |backend, stream| unsafe { self.enqueue(backend, stream) })?;
        }
        Ok(CopyReport { route, bytes: self.copy.bytes, pinning_refused })
    }

    /// # Safety
    /// As for [`Backend::copy`].
    unsafe fn enqueue(&self, backend: &dyn Backend, stream: StreamHandle) -> Result<()> {
        if self.copy.bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise. The sides are disjoint, as one is borrowed exclusively.
        unsafe { backend.copy(self.copy, stream) }
    }
}
