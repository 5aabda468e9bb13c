//! An open device.

use std::time::Duration;

use gpuferry::{DeviceSelector, Error};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyString};

use crate::error::Result;
use crate::event::{Event, wait_for};
use crate::interpreter::call;
use crate::process::Local;

/// The base of `gpuferry.Device`.
#[pyclass(frozen, subclass, module = "gpuferry._native")]
pub(crate) struct Device {
    inner: Local<gpuferry::Device>,
    /// The GPU's number, or None for the CPU device.
    #[pyo3(get)]
    pub(crate) ordinal: Option<usize>,
    /// The device's name, such as "NVIDIA H100 80GB HBM3".
    #[pyo3(get)]
    name: String,
}

impl Device {
    pub(crate) fn inner(&self) -> Result<&gpuferry::Device> {
        self.inner.get()
    }
}

#[pymethods]
impl Device {
    #[new]
    fn new(
        py: Python<'_>,
        ordinal: Option<usize>,
        workers: Option<usize>,
        pinned_budget: Option<usize>,
    ) -> Result<Self> {
        let mut builder = gpuferry::Device::builder();
        if let Some(workers) = workers {
            builder = builder.workers(workers);
        }
        if let Some(bytes) = pinned_budget {
            builder = builder.pinned_budget(bytes);
        }
        let selector = ordinal.map_or(DeviceSelector::Cpu, DeviceSelector::Cuda);
        let device = py.detach(|| builder.open(selector))?;
        let name = device.info().name.clone();
        Ok(Self { inner: Local::new(device), ordinal, name })
    }

    /// Releases the memory that is known to be unused, and returns whether enough of the rest is
    /// waiting for an event.
    fn _release_deferred(&self) -> Result<bool> {
        Ok(self.inner()?.release_deferred())
    }

    /// Records that event, gives it `seconds` to pass, and waits until at most `most_bytes` are held.
    fn _record_deferred(&self, py: Python<'_>, seconds: f64, most_bytes: usize) -> Result<()> {
        let (device, timeout) = (self.inner()?, Duration::from_secs_f64(seconds));
        while let Some(oldest) = py.detach(|| device.record_deferred(timeout, most_bytes))? {
            wait_for(py, &oldest)?;
        }
        Ok(())
    }

    fn _record(&self, py: Python<'_>) -> Result<Event> {
        let device = self.inner()?;
        Ok(py.detach(|| device.record())?.into())
    }

    fn _trace_call<'py>(&self, name: &str, body: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
        Ok(self.inner()?.trace_call(name, || call(body, ()))?)
    }

    /// In a forked child it is False.
    fn _is_in_green_context(&self) -> bool {
        self.inner().is_ok_and(gpuferry::Device::is_in_green_context)
    }

    fn _trim(&self, py: Python<'_>) -> Result<()> {
        let device = self.inner()?;
        Ok(py.detach(|| device.trim())?)
    }

    fn _memory_stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        let stats = self.inner()?.memory_stats();
        let fields = [
            ("device_in_use", stats.device_in_use),
            ("pinned_budget", stats.pinned_budget),
            ("pinned_in_use", stats.pinned_in_use),
            ("pinned_idle", stats.pinned_idle),
            ("staging_reserved", stats.staging_reserved),
            ("staging_pinned", stats.staging_pinned),
            ("staging_refusals", stats.staging_refusals),
        ];
        Ok(fields.into_py_dict(py)?)
    }
}

/// The number of GPUs, and why there is none.
#[pyfunction]
pub(crate) fn gpu_count(py: Python<'_>) -> Result<(usize, Option<String>)> {
    match py.detach(gpuferry::Device::count) {
        Err(reason @ Error::NoGpu { .. }) => Ok((0, Some(reason.to_string()))),
        count => Ok((count?, None)),
    }
}

/// A device as `Device` takes it.
#[derive(IntoPyObject)]
pub(crate) enum Named {
    Gpu(usize),
    Cpu(&'static str),
}

impl Named {
    fn by(selector: DeviceSelector) -> Option<Self> {
        match selector {
            DeviceSelector::Cuda(ordinal) => Some(Self::Gpu(ordinal)),
            DeviceSelector::Cpu => Some(Self::Cpu("cpu")),
            _ => None,
        }
    }
}

/// What `GPUFERRY_DEVICE` names; None if it leaves the choice open.
#[pyfunction]
pub(crate) fn device_from_environment() -> Result<Option<Named>> {
    Ok(Named::by(DeviceSelector::from_env()?))
}

/// What `text` names; None if it leaves the choice open.
#[pyfunction]
pub(crate) fn parse_device(text: &Bound<'_, PyString>) -> Result<Option<Named>> {
    Ok(Named::by(text.to_string_lossy().parse()?))
}
