//! The thread that advances the jobs that nobody waits for. A process has one, from its first such
//! job on. It sleeps while there are none.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::task::Waker;
use std::thread::Thread;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::scheduler::{Activity, LONGEST_UNPOLLED, Scheduler};
use crate::backend::callback;
use crate::error::{Error, Result};
use crate::host::backoff::Backoff;
use crate::host::{numa, threads};

/// While jobs only wait for fences, it sleeps for this share of its wait so far, within these limits.
/// So a copy behind a 200 ms kernel starts some 50 µs late.
const SLEEP_SHARE: u32 = 4096;
const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);
/// An exit or a fork waits at most this long for a poll to end.
const LONGEST_POLL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct ProgressThread {
    thread: Mutex<Option<Thread>>,
    /// Held while polling, so that a scheduler that has been removed is no longer in use here.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    schedulers: Vec<Arc<Scheduler>>,
    /// Those that were due on a scheduler when it was removed.
    wakers: Vec<Waker>,
    is_stopped: bool,
}

/// While this exists, the thread is between two polls, and holds no lock.
pub(super) struct Pause(MutexGuard<'static, State>);

impl ProgressThread {
    /// Has the thread poll this scheduler, and gives the thread, to unpark for each new job.
    pub(super) fn watch(&'static self, scheduler: &Arc<Scheduler>) -> Result<Thread> {
        let mut thread = self.thread.lock();
        let thread = match &*thread {
            Some(running) => running.clone(),
            None => {
                let started = threads::spawn("gpuferry-progress".into(), || self.run());
                let started =
                    started.map_err(|error| Error::NoThread { reason: error.to_string() })?;
                thread.insert(started.thread().clone()).clone()
            }
        };
        self.state.lock().schedulers.push(scheduler.clone());
        Ok(thread)
    }

    pub(super) fn unwatch(&self, scheduler: &Arc<Scheduler>) {
        // Their jobs have unparked the thread.
        let mut state = self.state.lock();
        state.wakers.append(&mut scheduler.background.take_due_wakers());
        state.schedulers.retain(|other| !Arc::ptr_eq(other, scheduler));
    }

    /// After this it makes no driver call. Waiting threads still advance their jobs.
    pub(super) fn stop(&'static self) {
        if let Some(Pause(mut state)) = self.pause() {
            state.is_stopped = true;
        }
    }

    pub(super) fn pause(&'static self) -> Option<Pause> {
        self.state.try_lock_for(LONGEST_POLL).map(Pause)
    }

    fn run(&self) {
        numa::settle_thread(None, 1);
        let (mut progressed_at, mut backoff) = (Instant::now(), Backoff::new());
        while let Some(activity) = self.poll() {
            match activity {
                Activity::Idle => std::thread::park(),
                Activity::WaitingForFences => std::thread::park_timeout(
                    (progressed_at.elapsed() / SLEEP_SHARE).clamp(SHORTEST_SLEEP, LONGEST_SLEEP),
                ),
                Activity::PolledByOthers => std::thread::park_timeout(LONGEST_UNPOLLED),
                Activity::Copying => backoff.pause(),
                Activity::Progressed => {}
            }
            if matches!(activity, Activity::Idle | Activity::Progressed) {
                progressed_at = Instant::now();
            }
            if activity != Activity::Copying {
                backoff = Backoff::new();
            }
        }
    }

    /// `None` once it is stopped.
    fn poll(&self) -> Option<Activity> {
        let mut state = Some(self.state.lock()).filter(|state| !state.is_stopped)?;
        let (mut activity, mut wakers) = (Activity::Idle, std::mem::take(&mut state.wakers));
        for scheduler in &state.schedulers {
            activity = activity.max(callback::unheard(|| scheduler.assist_in_background()));
            wakers.append(&mut scheduler.background.take_due_wakers());
        }
        drop(state);
        // A waker may start a job and wait for it, which would use up this thread's unparking.
        let activity = if wakers.is_empty() { activity } else { Activity::Progressed };
        wakers.into_iter().for_each(|waker| drop(callback::contain(|| waker.wake())));
        Some(activity)
    }
}
