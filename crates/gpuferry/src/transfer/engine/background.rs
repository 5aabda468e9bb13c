//! The jobs of one device that the progress thread has to see through.
#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::Waker;
use std::thread::Thread;

use parking_lot::Mutex;

#[derive(Default)]
pub(super) struct BackgroundJobs(Mutex<State>);

#[derive(Default)]
struct State {
    begun: u64,
    unfinished: BTreeSet<u64>,
    /// A waker is a user's code, so only the progress thread calls it, and under no lock.
    due_wakers: Vec<Waker>,
}

/// One job's entry.
pub(super) struct BackgroundJob {
    jobs: Arc<BackgroundJobs>,
    number: u64,
    progress_thread: Thread,
}

impl BackgroundJobs {
    pub(super) fn begin(self: &Arc<Self>, progress_thread: Thread) -> BackgroundJob {
        let mut state = self.0.lock();
        let number = state.begun;
        state.begun += 1;
        state.unfinished.insert(number);
        BackgroundJob { jobs: self.clone(), number, progress_thread }
    }

    pub(super) fn begun(&self) -> u64 {
        self.0.lock().begun
    }

    /// Whether the first `count` jobs have all ended.
    pub(super) fn have_ended(&self, count: u64) -> bool {
        self.0.lock().unfinished.first().is_none_or(|&oldest| oldest >= count)
    }

    pub(super) fn take_due_wakers(&self) -> Vec<Waker> {
        std::mem::take(&mut self.0.lock().due_wakers)
    }
}

impl BackgroundJob {
    pub(super) fn end(self, waker: Option<Waker>) {
        let (mut state, has_waker) = (self.jobs.0.lock(), waker.is_some());
        state.unfinished.remove(&self.number);
        state.due_wakers.extend(waker);
        drop(state);
        if has_waker {
            self.progress_thread.unpark();
        }
    }
}
