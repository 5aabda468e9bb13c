//! The jobs of one device that the progress thread has to see through.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::thread::Thread;

use parking_lot::Mutex;

#[derive(Default)]
pub(super) struct BackgroundJobs(Mutex<State>);

#[derive(Default)]
struct State {
    begun: u64,
    /// By number. One that keeps operands has its [`Owners`].
    unfinished: BTreeMap<u64, Option<Owners>>,
    /// A waker is a user's code, so only the progress thread calls it, and under no lock.
    due_wakers: Vec<Waker>,
}

/// It counts the job itself, and its handle unless that has been dropped.
type Owners = Weak<dyn Send + Sync>;

/// One job's entry.
pub(super) struct BackgroundJob {
    jobs: Arc<BackgroundJobs>,
    number: u64,
    progress_thread: Thread,
}

impl BackgroundJobs {
    pub(super) fn begin(
        self: &Arc<Self>,
        progress_thread: Thread,
        owners: Option<Owners>,
    ) -> BackgroundJob {
        let mut state = self.0.lock();
        let number = state.begun;
        state.begun += 1;
        state.unfinished.insert(number, owners);
        BackgroundJob { jobs: self.clone(), number, progress_thread }
    }

    pub(super) fn begun(&self) -> u64 {
        self.0.lock().begun
    }

    /// Whether the first `count` jobs have all ended.
    pub(super) fn have_ended(&self, count: u64) -> bool {
        self.0.lock().unfinished.keys().next().is_none_or(|&oldest| oldest >= count)
    }

    /// The numbers of the jobs whose operands will be released at their end.
    pub(super) fn abandoned(&self) -> Vec<u64> {
        let state = self.0.lock();
        let is_abandoned = |owners: &Owners| owners.strong_count() <= 1;
        let jobs = state.unfinished.iter().filter(|(_, owners)| owners.iter().any(is_abandoned));
        jobs.map(|(&number, _)| number).collect()
    }

    pub(super) fn has_ended(&self, number: u64) -> bool {
        !self.0.lock().unfinished.contains_key(&number)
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
