//! Takes spans down while a recording runs.
//!
//! A [`Label`] describes a call, and times its parts. The [`Recorder`] turns their events into times
//! a few at a time, and puts each span on the [`SpanBuffer`] of every recording that is running. Nothing
//! here fails or holds up the work that it times: a span that can't be had is counted as dropped.

mod clock;
mod label;
mod recorder;
mod span_buffer;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::label::{Label, StreamTag, StreamTimer, ThreadTimer};
pub(crate) use self::recorder::Recorder;
#[cfg(doc)]
use self::span_buffer::SpanBuffer;
use super::{Machine, Trace};
use crate::backend::callback;
use crate::error::Result;
use crate::host::backoff;

const MOST_SPANS: usize = 250_000;

/// A trace in the making, from [`Device::start_trace`](crate::Device::start_trace). Dropping it
/// discards the spans.
#[must_use = "`finish` gives the trace"]
pub struct Recording {
    recorder: Arc<Recorder>,
    buffer: u64,
    name: String,
    machine: Machine,
}

impl Recording {
    pub(crate) fn start(recorder: &Arc<Recorder>, name: String, machine: Machine) -> Result<Self> {
        Ok(Self {
            buffer: recorder.add_buffer(MOST_SPANS)?,
            recorder: recorder.clone(),
            name,
            machine,
        })
    }

    /// Keeps only the latest `count` spans; by default 250,000, which take about 100 MB.
    pub fn max_spans(self, count: usize) -> Self {
        let (recorder, buffer) = (self.recorder.clone(), self.buffer);
        callback::release(move || recorder.limit_buffer(buffer, count));
        self
    }

    /// The trace of the work that has ended so far. It doesn't wait, and the recording goes on.
    pub fn snapshot(&self) -> Result<Trace> {
        callback::forbid()?;
        let buffer = self.recorder.copy_buffer(self.buffer);
        Ok(buffer.into_trace(self.name.clone(), self.machine.clone()))
    }

    /// Waits for at most `timeout` for the recorded work that is still queued, and returns whether
    /// it has ended. With a snapshot after it, this is a `finish` that can be given up.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<bool> {
        callback::forbid()?;
        let mut ends = self.recorder.pending_ends(self.buffer);
        Ok(backoff::poll(timeout, || {
            while ends.pop_if(|end| end.query().unwrap_or(true)).is_some() {}
            ends.is_empty()
        }))
    }

    /// Turns the events that have passed within `timeout` into spans, so that they are no longer needed.
    pub(crate) fn read_ended_spans(&self, timeout: Duration) {
        let _ = self.synchronize_timeout(timeout);
        self.recorder.read_pending();
    }

    /// Waits for the recorded work that is still queued, and ends the recording. If the device was
    /// lost, the trace has what was known by then.
    pub fn finish(self) -> Result<Trace> {
        callback::forbid()?;
        let _ = self.recorder.pending_ends(self.buffer).iter().try_for_each(|end| end.wait());
        self.snapshot()
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        let (recorder, buffer) = (self.recorder.clone(), self.buffer);
        callback::release(move || recorder.remove_buffer(buffer));
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Recording").field(&self.name).finish()
    }
}
