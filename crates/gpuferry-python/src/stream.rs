//! Streams.

use gpuferry::{Priority, StreamBuilder};
use pyo3::prelude::*;

use crate::device::Device;
use crate::error::Result;
use crate::event::Event;
use crate::interpreter::call;
use crate::process::Local;

/// The base of `gpuferry.Stream`, and by itself another library's stream.
#[pyclass(frozen, subclass, module = "gpuferry._native")]
pub(crate) struct Stream {
    inner: Local<gpuferry::Stream>,
    /// The device that it runs on.
    #[pyo3(get)]
    pub(crate) device: Py<Device>,
    /// What keeps another library's stream live. It is dropped after `inner`.
    _owner: Option<Py<PyAny>>,
}

impl Stream {
    pub(crate) fn inner(&self) -> Result<&gpuferry::Stream> {
        self.inner.get()
    }
}

#[pymethods]
impl Stream {
    /// Without a level it has the highest priority.
    #[new]
    #[pyo3(signature = (device, level, name = None))]
    fn new(device: Py<Device>, level: Option<i32>, name: Option<String>) -> Result<Self> {
        let builder =
            name.into_iter().fold(device.get().inner()?.stream_builder(), StreamBuilder::name);
        let inner = builder.priority(level.map_or(Priority::High, Priority::Level)).build()?;
        Ok(Self { inner: Local::new(inner), device, _owner: None })
    }

    /// The handle is live for as long as `owner` is, or else as the caller uses the result.
    #[staticmethod]
    #[pyo3(signature = (device, handle, owner = None))]
    fn _borrow(device: Py<Device>, handle: usize, owner: Option<Py<PyAny>>) -> Result<Self> {
        let raw = std::ptr::with_exposed_provenance_mut(handle);
        // SAFETY: the package gives the owner of a stream that a user's code could free meanwhile. Any
        // other it borrows only for a call that was given it, or in which it is a library's current one.
        let inner = unsafe { device.get().inner()?.foreign_stream(raw) }?;
        Ok(Self { inner: Local::new(inner), device, _owner: owner })
    }

    /// The `cudaStream_t`, as an integer. It is valid while this object lives.
    #[getter]
    fn handle(&self) -> Result<usize> {
        Ok(self.inner()?.as_raw().expose_provenance())
    }

    /// The priority of its kernels, where lower is more urgent. None if the device has none.
    #[getter]
    fn priority(&self) -> Result<Option<i32>> {
        Ok(self.inner()?.priority())
    }

    #[getter]
    fn _is_urgent(&self) -> Result<bool> {
        Ok(self.inner()?.is_urgent())
    }

    /// Whether all its work has ended. It doesn't wait.
    pub(crate) fn is_idle(&self) -> Result<bool> {
        Ok(self.inner()?.is_idle()?)
    }

    /// Waits for its work so far.
    fn synchronize(&self, py: Python<'_>) -> Result<()> {
        self.record()?.synchronize(py)
    }

    /// Like `synchronize`, but it may leave a blocking stream's turn with the legacy one to the next copy.
    #[pyo3(name = "_catch_up")]
    pub(crate) fn catch_up(&self, py: Python<'_>) -> Result<()> {
        if self.is_idle()? { Ok(()) } else { self.synchronize(py) }
    }

    /// Calls `body`, and has a trace count what it queues here as a kernel.
    fn _run<'py>(&self, body: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
        Ok(self.inner()?.with_raw(|_| Ok(call(body, ())))??)
    }

    /// Marks the point after its work so far.
    fn record(&self) -> Result<Event> {
        Ok(self.inner()?.record()?.into())
    }

    /// Holds its later work back until `event` is complete. The caller doesn't wait.
    fn wait_event(&self, event: &Event) -> Result<()> {
        Ok(self.inner()?.wait_event(event.0.get()?)?)
    }
}
