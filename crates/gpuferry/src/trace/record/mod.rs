//! Takes spans down while a recording runs.
//!
//! A [`Label`] describes a call, and times its parts. The [`Recorder`] turns their events into times
//! a few at a time, and puts each span on the [`Tape`] of every recording that is running. Nothing
//! here fails or holds up the work that it times: a span that can't be had is counted as dropped.

mod clock;
mod label;
mod recorder;
mod tape;

use std::fmt;
use std::sync::Arc;

pub(crate) use self::label::{Label, Lane, StreamTimer, ThreadTimer};
pub(crate) use self::recorder::Recorder;
#[cfg(doc)]
use self::tape::Tape;
use super::{Machine, Trace};
use crate::backend::callback;
use crate::error::Result;

/// A trace in the making, from [`Device::start_trace`](crate::Device::start_trace). Dropping it
/// discards the spans.
#[must_use = "`finish` gives the trace"]
pub struct Recording {
    recorder: Arc<Recorder>,
    tape: u64,
    name: String,
    machine: Machine,
}

impl Recording {
    /// How many spans a recording keeps by default. They take under 100 MB.
    pub const MOST_SPANS: usize = 250_000;

    pub(crate) fn start(recorder: &Arc<Recorder>, name: String, machine: Machine) -> Result<Self> {
        Ok(Self {
            tape: recorder.add_tape(Self::MOST_SPANS)?,
            recorder: recorder.clone(),
            name,
            machine,
        })
    }

    /// Keeps only the latest `count` spans.
    pub fn most_spans(self, count: usize) -> Self {
        self.recorder.limit_tape(self.tape, count);
        self
    }

    /// The trace of the work that has ended so far. It doesn't wait, and the recording goes on.
    pub fn snapshot(&self) -> Result<Trace> {
        callback::forbid()?;
        let tape = self.recorder.copy_tape(self.tape);
        Ok(tape.into_trace(self.name.clone(), self.machine.clone()))
    }

    /// Waits for the recorded work that is still queued, and ends the recording. If the device was
    /// lost, the trace has what was known by then.
    pub fn finish(self) -> Result<Trace> {
        callback::forbid()?;
        self.recorder.wait_for_tape(self.tape);
        self.snapshot()
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        let (recorder, tape) = (self.recorder.clone(), self.tape);
        callback::release(move || recorder.remove_tape(tape));
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Recording").field(&self.name).finish()
    }
}
