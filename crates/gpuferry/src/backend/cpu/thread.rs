//! The thread behind a stream, which runs its tasks in order.
#![forbid(unsafe_code)]

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::clock::{Clock, Step};
use super::history::Actor;
use super::monitor::Monitor;
use super::shuffle::Turn;
use crate::backend::{Declare, callback};
use crate::error::{Error, Result};
use crate::host::threads;

/// The end of one task.
pub(super) struct Mark {
    pub(super) step: Step,
    /// What the task comes after, itself included. It is empty if there are no checks.
    pub(super) clock: Clock,
    pub(super) passed: OnceLock<Instant>,
}

pub(super) type Work = Box<dyn FnOnce(Declare<'_>) -> Result<()> + Send>;

pub(super) struct Task {
    pub(super) after: Vec<Arc<Mark>>,
    pub(super) turn: Option<Turn>,
    /// Skipped after a fault. Waits and marks are not, so every waiter wakes, and only once the
    /// work before its mark can no longer run.
    pub(super) work: Option<Work>,
    /// `None` unless races are checked.
    pub(super) actor: Option<Arc<Actor>>,
    pub(super) mark: Arc<Mark>,
}

/// Dropping the sender lets the thread finish what is queued, then end.
pub(super) fn start(monitor: Arc<Monitor>) -> Result<Sender<Task>> {
    let (tasks, queued) = channel::<Task>();
    let run = move || queued.into_iter().for_each(|task| callback::run(|| task.perform(&monitor)));
    match threads::spawn_with_signals("gpuferry-stream".into(), run) {
        Ok(_) => Ok(tasks),
        Err(error) => Err(Error::NoThread { reason: error.to_string() }),
    }
}

impl Task {
    fn perform(self, monitor: &Monitor) {
        let Self { after, turn, work, actor, mark } = self;
        for earlier in after {
            earlier.passed.wait();
        }
        turn.iter().for_each(Turn::wait);
        let declare = |range, access| {
            actor
                .as_ref()
                .map_or(Ok(()), |actor| monitor.record_access(actor, &mark.clock, range, access))
        };
        // Showing the user's error and dropping their closure run their code too.
        let run = || Some(work.filter(|_| !monitor.has_fault())?(&declare).err()?.to_string());
        let panicked = |message| Some(format!("a kernel panicked ({message})"));
        if let Some(cause) = callback::contain(run).unwrap_or_else(panicked) {
            monitor.fail(cause);
        }
        let _ = mark.passed.set(Instant::now());
    }
}
