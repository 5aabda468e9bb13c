//! The futures of copies and of events. They need no particular runtime.
#![forbid(unsafe_code)]

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::Stream;
use crate::backend::{StreamHandle, callback, check_same_device};
use crate::error::{Error, HandoverError, Result};
use crate::memory::StableBox;
use crate::order::Fence;
use crate::route::{CopyReport, Refusals};
use crate::trace::record::StreamTag;
use crate::transfer::engine::{Engine, Job, JobBuilder};

/// A running copy that owns its operands, and gives them back when it is awaited. It comes from
/// [`Stream::copy_async`] and its relatives.
///
/// The copy goes on whether or not this is polled. Dropping this doesn't wait and doesn't cancel:
/// once the copy has ended, the operands are dropped by the next such call, `synchronize`, scope,
/// `trim` or pinned allocation. Forgetting this leaks them.
#[must_use = "awaiting it gives the operands back"]
pub struct CopyFuture<B> {
    /// `None` once they have been given back.
    pub(super) operands: Option<StableBox<B>>,
    /// An error if nothing could be set to watch a copy that is running.
    pub(super) job: Result<Job>,
    /// The end of the copy, if the device needs no help with it.
    pub(super) fence: Option<Fence>,
    pub(super) report: CopyReport,
    pub(super) tag: StreamTag,
    /// Makes the operands fit to be seen, given whether the copy succeeded.
    pub(super) finish: Option<Finish<B>>,
}

type Finish<B> = Box<dyn FnOnce(&mut B, bool) + Send + Sync>;

impl<B> CopyFuture<B> {
    /// Whether the copy has ended, or its error. It doesn't wait.
    pub fn is_complete(&self) -> Result<bool> {
        self.job()?.outcome().transpose().map(|ended| ended.is_some())
    }

    /// Blocks until the copy has ended, and gives the operands back. This thread helps to copy.
    pub fn wait(mut self) -> Result<B, HandoverError<B>> {
        let _waiting = self.tag.time_wait("copy future");
        match callback::forbid().and(self.job()) {
            Ok(job) => {
                let outcome = job.wait();
                self.give_back(outcome)
            }
            Err(error) => Err(HandoverError { error, buffer: None }),
        }
    }

    /// Blocks for at most `timeout`, and then answers as [`is_complete`](Self::is_complete) does.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        callback::forbid()?;
        let _waiting = self.tag.time_wait("copy future");
        self.job()?.wait_timeout(timeout).transpose().map(|ended| ended.is_some())
    }

    /// Has `waker` woken once the copy has ended, or wakes it now. It replaces the waker of any
    /// earlier call or poll. Wakers run on gpuferry's progress thread, so they should be brief.
    #[doc(hidden)]
    pub fn wake_at_end(&self, waker: &Waker) {
        if self.job.as_ref().map_or(true, |job| job.outcome_or_wake(waker).is_some()) {
            waker.wake_by_ref();
        }
    }

    /// Holds the later work of `stream` back until the copy has ended, with no wait on the host.
    ///
    /// That is possible for pinned memory and device memory. It returns false, and does nothing, if
    /// workers have a part in the copy: then await it first.
    pub fn order_before(&self, stream: &Stream) -> Result<bool> {
        let Some(fence) = &self.fence else { return self.is_complete() };
        check_same_device(stream.queue.backend(), fence.backend(), "copy")?;
        fence.backend().wait_event(stream.queue.enter()?, fence.event()).map(|()| true)
    }

    /// The route that the copy takes. What staging had to do without is known once it has ended.
    pub fn report(&self) -> CopyReport {
        match self.job.as_ref().ok().and_then(Job::outcome) {
            Some(Ok(refused)) if refused.pinning || refused.threads => {
                CopyReport::new(self.report.route, self.report.bytes, refused)
            }
            _ => self.report,
        }
    }

    fn job(&self) -> Result<&Job> {
        self.job.as_ref().map_err(Error::clone)
    }

    fn give_back(&mut self, outcome: Result<Refusals>) -> Result<B, HandoverError<B>> {
        let Some(mut operands) = self.operands.take().map(StableBox::take) else {
            let problem = "it was polled again after its end; await it once";
            return Err(HandoverError { error: Error::invalid("future", problem), buffer: None });
        };
        if let Some(finish) = self.finish.take() {
            finish(&mut operands, outcome.is_ok());
        }
        match outcome {
            Ok(_) => Ok(operands),
            Err(error) => Err(HandoverError { error, buffer: Some(operands) }),
        }
    }
}

impl<B> Future for CopyFuture<B> {
    type Output = Result<B, HandoverError<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match self.job().map(|job| job.outcome_or_wake(context.waker())) {
            Ok(Some(outcome)) => Poll::Ready(self.give_back(outcome)),
            Ok(None) => Poll::Pending,
            Err(error) => Poll::Ready(Err(HandoverError { error, buffer: None })),
        }
    }
}

impl<B> fmt::Debug for CopyFuture<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CopyFuture").field(&self.report()).finish()
    }
}

/// What awaiting an [`Event`](crate::Event) polls. It is ready once the event is complete.
#[must_use = "it does nothing unless it is awaited"]
pub struct EventFuture(pub(super) Result<Job>);

impl Future for EventFuture {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let outcome = self.0.as_ref().map_err(Error::clone)?.outcome_or_wake(context.waker());
        outcome.map_or(Poll::Pending, |outcome| Poll::Ready(outcome.map(drop)))
    }
}

impl fmt::Debug for EventFuture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("EventFuture")
    }
}

/// A job that ends with `fence`, or at once without one.
pub(super) fn watch(engine: &Arc<Engine>, fence: Option<&Fence>) -> Result<Job> {
    callback::forbid()?;
    Ok(match fence {
        Some(fence) if !fence.query().unwrap_or(false) => {
            JobBuilder::background(engine, (StreamHandle::LEGACY, None))?.watch(Some(fence.clone()))
        }
        _ => JobBuilder::blocking(engine).watch(None),
    })
}
