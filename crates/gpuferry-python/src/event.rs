//! Events, and waits that Ctrl-C can end.

use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::error::Result;
use crate::process::Local;

const BETWEEN_SIGNAL_CHECKS: Duration = Duration::from_millis(50);

/// A point in a stream's work, from `Stream.record`.
#[pyclass(frozen, module = "gpuferry")]
pub(crate) struct Event(pub(crate) Local<gpuferry::Event>);

impl From<gpuferry::Event> for Event {
    fn from(event: gpuferry::Event) -> Self {
        Self(Local::new(event))
    }
}

#[pymethods]
impl Event {
    /// The `cudaEvent_t`, as an integer. It is valid while this object lives.
    #[getter]
    fn handle(&self) -> Result<usize> {
        Ok(self.0.get()?.as_raw().expose_provenance())
    }

    /// Whether the work before it has ended. It doesn't wait.
    fn is_complete(&self) -> Result<bool> {
        Ok(self.0.get()?.is_complete()?)
    }

    /// Waits for the work before it.
    pub(crate) fn synchronize(&self, py: Python<'_>) -> Result<()> {
        wait_for(py, self.0.get()?)
    }

    /// Waits for both events, and returns the device's time from `earlier` to this one in seconds.
    /// It is 0 if this one came first.
    fn elapsed_since(&self, py: Python<'_>, earlier: &Self) -> Result<f64> {
        earlier.synchronize(py)?;
        self.synchronize(py)?;
        Ok(self.0.get()?.elapsed_since(earlier.0.get()?)?.as_secs_f64())
    }
}

pub(crate) fn wait_for(py: Python<'_>, event: &gpuferry::Event) -> Result<()> {
    wait_in_steps(py, Duration::MAX, |step| event.synchronize_timeout(step)).map(drop)
}

/// Repeats a short wait until it says yes or `limit` has passed, and looks for signals in between.
/// Returns its last answer.
pub(crate) fn wait_in_steps(
    py: Python<'_>,
    limit: Duration,
    wait: impl Fn(Duration) -> gpuferry::Result<bool> + Sync,
) -> Result<bool> {
    let started = Instant::now();
    loop {
        let left = limit.saturating_sub(started.elapsed());
        let has_ended = py.detach(|| wait(left.min(BETWEEN_SIGNAL_CHECKS)))?;
        if has_ended || left <= BETWEEN_SIGNAL_CHECKS {
            return Ok(has_ended);
        }
        py.check_signals()?;
    }
}
