//! Copies that run while Python goes on. Their end is told without the interpreter's lock, so the
//! progress thread never waits for that.

use std::io::{PipeReader, PipeWriter, Write};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use gpuferry::{Batch, CopyFuture, Error, SaveFuture};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::device::Device;
use crate::error::{Result, carrying_exceptions};
use crate::event::wait_in_steps;
use crate::process::Local;
use crate::stream::Stream;

/// Runs a batch, which Ctrl-C ends between its parts. The caller has given up the interpreter's lock.
pub(crate) fn run(batch: Batch<'_>) -> Result<()> {
    let check_signals = || Python::attach(|py| py.check_signals());
    carrying_exceptions(|carry| batch.run(|| check_signals().map_err(&mut *carry)))
}

/// A running batch or save. A batch references its arrays until it has ended and is dropped.
#[pyclass(frozen, module = "gpuferry._native")]
pub(crate) struct Job {
    future: Local<Future>,
    /// `None` for a save.
    #[pyo3(get)]
    device: Option<Py<Device>>,
}

enum Future {
    Copy(CopyFuture<Py<PyAny>>),
    Save(SaveFuture),
}

impl Future {
    fn is_complete(&self) -> gpuferry::Result<bool> {
        match self {
            Self::Copy(copy) => copy.is_complete(),
            Self::Save(save) => save.is_complete(),
        }
    }

    fn wait_timeout(&self, timeout: Duration) -> gpuferry::Result<bool> {
        match self {
            Self::Copy(copy) => copy.wait_timeout(timeout),
            Self::Save(save) => save.wait_timeout(timeout),
        }
    }

    fn wake_at_end(&self, waker: &Waker) {
        match self {
            Self::Copy(copy) => copy.wake_at_end(waker),
            Self::Save(save) => save.wake_at_end(waker),
        }
    }
}

impl Job {
    /// The caller has given up the interpreter's lock.
    pub(crate) fn start(batch: Batch<'_>, device: Py<Device>, operands: Py<PyAny>) -> Result<Self> {
        let future = Future::Copy(batch.run_async(operands).map_err(Error::from)?);
        Ok(Self { future: Local::new(future), device: Some(device) })
    }

    pub(crate) fn of_save(save: SaveFuture) -> Self {
        Self { future: Local::new(Future::Save(save)), device: None }
    }
}

#[pymethods]
impl Job {
    /// Whether it has ended, in success or not.
    fn has_ended(&self) -> Result<bool> {
        Ok(self.future.get()?.is_complete().unwrap_or(true))
    }

    /// The same after a wait of at most `seconds`.
    #[pyo3(signature = (seconds = f64::INFINITY))]
    fn wait(&self, py: Python<'_>, seconds: f64) -> Result<bool> {
        let limit = Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
        let future = self.future.get()?;
        let wait = |step| {
            future.wait_timeout(step).or_else(|error| match error {
                Error::InCallback { .. } => Err(error),
                _ => Ok(true),
            })
        };
        Ok(self.has_ended()? || wait_in_steps(py, limit, wait)?)
    }

    /// Raises its error, if it has failed.
    fn check(&self) -> Result<()> {
        Ok(self.future.get()?.is_complete().map(drop)?)
    }

    /// Holds the stream's later work back until its end, if that takes no wait on the host.
    fn order_before(&self, stream: &Stream) -> Result<bool> {
        match self.future.get()? {
            Future::Copy(copy) => Ok(copy.order_before(stream.inner()?)?),
            Future::Save(_) => Ok(false),
        }
    }

    /// Puts `entry` into `entries` under `token`, and has its end put the token on the queue.
    fn report_to(
        &self,
        queue: &CompletionQueue,
        token: u64,
        entries: &Bound<'_, PyDict>,
        entry: &Bound<'_, PyAny>,
    ) -> Result<()> {
        let (future, report) = (self.future.get()?, Report { queue: queue.0.clone(), token });
        entries.set_item(token, entry)?;
        future.wake_at_end(&Waker::from(Arc::new(report)));
        Ok(())
    }
}

/// The tokens of jobs that have ended. Its pipe gets one byte whenever it ceases to be empty.
#[pyclass(frozen, module = "gpuferry._native")]
pub(crate) struct CompletionQueue(Arc<Tokens>);

struct Tokens {
    ended: Mutex<Vec<u64>>,
    pipe: (PipeReader, PipeWriter),
}

#[pymethods]
impl CompletionQueue {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(Arc::new(Tokens { ended: Mutex::default(), pipe: std::io::pipe()? })))
    }

    /// The end of the pipe to read from.
    fn fileno(&self) -> i32 {
        self.0.pipe.0.as_raw_fd()
    }

    fn take(&self) -> Vec<u64> {
        std::mem::take(&mut self.0.ended.lock())
    }
}

struct Report {
    queue: Arc<Tokens>,
    token: u64,
}

impl Wake for Report {
    fn wake(self: Arc<Self>) {
        let mut ended = self.queue.ended.lock();
        ended.push(self.token);
        if ended.len() == 1 {
            // The pipe has its reader and is nearly empty, so this neither fails nor blocks.
            let _ = (&self.queue.pipe.1).write_all(&[0]);
        }
    }
}
