//! What a job's owner and the scheduler share: its completion, and the memory that it keeps alive.
#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;
use std::thread::{Thread, ThreadId};

use parking_lot::Mutex;

use super::background::{BackgroundJob, BackgroundJobs};
use super::protocol::Completion;
use crate::backend::StreamKey;
use crate::backend::origin::Origin;
use crate::error::{Error, Result};
use crate::route::Refusals;

/// Clients share the link evenly, and each one's copies begin in order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Client {
    Thread(ThreadId),
    Stream(StreamKey),
}

pub(super) struct JobStatus {
    /// Once it has an outcome, nothing touches the job's memory any more.
    pub(super) completion: Completion<Result<Refusals>, Waiters>,
    is_stopped: AtomicBool,
}

#[derive(Default)]
pub(super) struct Waiters {
    pub(super) threads: Vec<Thread>,
    pub(super) waker: Option<Waker>,
}

/// Whatever has work left for a job holds this, so its drop completes the job. That has to happen
/// outside the scheduler's lock.
pub(super) struct RunningJob {
    pub(super) status: Arc<JobStatus>,
    pub(super) client: Client,
    pub(super) origin: Origin,
    outcome: Mutex<Result<Refusals>>,
    operands: Mutex<Option<Box<dyn Send>>>,
    background: OnceLock<BackgroundJob>,
}

impl JobStatus {
    /// No further slice begins.
    pub(super) fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.is_stopped.load(Ordering::Relaxed)
    }
}

impl RunningJob {
    pub(super) fn new(client: Client) -> Arc<Self> {
        let status = JobStatus { completion: Completion::new(), is_stopped: false.into() };
        Arc::new(Self {
            status: Arc::new(status),
            client,
            origin: Origin::current(),
            outcome: Mutex::new(Ok(Refusals::default())),
            operands: Mutex::new(None),
            background: OnceLock::new(),
        })
    }

    /// Puts it among the jobs that the progress thread sees through.
    pub(super) fn enter(&self, jobs: &Arc<BackgroundJobs>, progress_thread: Thread) {
        let status: Weak<dyn Send + Sync> = Arc::<JobStatus>::downgrade(&self.status);
        let owners = self.operands.lock().is_some().then_some(status);
        self.background.get_or_init(|| jobs.begin(progress_thread, owners));
    }

    pub(super) fn keep(&self, operands: Box<dyn Send>) {
        *self.operands.lock() = Some(operands);
    }

    /// The first error counts.
    pub(super) fn fail(&self, error: Error) {
        self.status.stop();
        let mut outcome = self.outcome.lock();
        if outcome.is_ok() {
            *outcome = Err(error);
        }
    }

    pub(super) fn note_refusal(&self, note: impl FnOnce(&mut Refusals)) {
        if let Ok(refused) = &mut *self.outcome.lock() {
            note(refused);
        }
    }
}

impl Drop for RunningJob {
    fn drop(&mut self) {
        drop(self.operands.get_mut().take());
        if self.status.is_stopped() {
            self.fail(Error::invalid("copy", "it was cancelled before its end; start it again"));
        }
        let Waiters { threads, waker } =
            self.status.completion.complete(self.outcome.get_mut().clone());
        threads.iter().for_each(Thread::unpark);
        if let Some(background) = self.background.take() {
            background.end(waker);
        }
    }
}
