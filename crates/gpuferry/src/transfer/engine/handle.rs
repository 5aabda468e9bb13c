//! The owner's side of a job that has been submitted.
#![forbid(unsafe_code)]

use std::ops::Deref;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::device_engine::Engine;
use super::job::{JobStatus, Waiters};
use crate::error::{Error, Result};
use crate::host::backoff::Backoff;
use crate::route::Refusals;

/// Dropping it leaves the job running.
pub(crate) struct Job {
    pub(super) status: Arc<JobStatus>,
    pub(super) engine: Arc<Engine>,
}

impl Job {
    /// `None` while it runs. After that its memory is free, even if the outcome is an error.
    pub(crate) fn outcome(&self) -> Option<Result<Refusals>> {
        match self.engine.check_process() {
            Ok(()) => self.reported(self.status.completion.outcome()),
            Err(forked) => Some(Err(forked)),
        }
    }

    fn reported(&self, outcome: Option<Result<Refusals>>) -> Option<Result<Refusals>> {
        if let Some(Err(Error::Race(_))) = outcome {
            self.engine.note_reported_error();
        }
        outcome
    }

    /// The outcome. Without one, `waker` is woken at the end, in place of any earlier one. It is
    /// for jobs in the background.
    pub(crate) fn outcome_or_wake(&self, waker: &Waker) -> Option<Result<Refusals>> {
        self.outcome().or_else(|| {
            // Cloning and dropping a waker run a user's code, so neither happens under the lock.
            let mut waker = Some(waker.clone());
            let swap = |waiters: &mut Waiters| std::mem::swap(&mut waiters.waker, &mut waker);
            self.reported(self.status.completion.subscribe(swap))
        })
    }

    /// Has the job's end unpark this thread.
    pub(crate) fn unpark_at_end(&self) {
        let this = std::thread::current();
        self.status.completion.subscribe(|waiters| {
            if waiters.threads.iter().all(|known| known.id() != this.id()) {
                waiters.threads.push(this);
            }
        });
    }

    /// Works until the job has ended.
    pub(crate) fn wait(&self) -> Result<Refusals> {
        self.wait_timeout(Duration::MAX).expect("the wait has no limit")
    }

    /// The same for at most about `timeout`.
    pub(crate) fn wait_timeout(&self, timeout: Duration) -> Option<Result<Refusals>> {
        let (started, mut backoff, mut is_subscribed) = (Instant::now(), Backoff::new(), false);
        loop {
            if let Some(outcome) = self.outcome() {
                return Some(outcome);
            }
            if timeout != Duration::MAX && started.elapsed() >= timeout {
                return None;
            }
            if self.engine.assist(true) {
                backoff = Backoff::new();
            } else if !is_subscribed && backoff.sleeps() {
                self.unpark_at_end();
                is_subscribed = true;
            } else {
                backoff.pause();
            }
        }
    }
}

/// A job on borrowed memory. Dropping it cancels what has not begun, and waits for the rest.
pub(crate) struct ScopedJob(pub(crate) Job);

impl Deref for ScopedJob {
    type Target = Job;

    fn deref(&self) -> &Job {
        &self.0
    }
}

impl Drop for ScopedJob {
    fn drop(&mut self) {
        self.0.status.stop();
        let _ = self.0.wait();
    }
}
