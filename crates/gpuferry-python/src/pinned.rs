//! Pinned memory for NumPy arrays.

use gpuferry::PinnedBuffer;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::device::Device;
use crate::error::Result;
use crate::process::Local;

/// The bytes behind an array.
#[pyclass(frozen, module = "gpuferry._native")]
pub(crate) struct PinnedMemory {
    /// With its device, if other libraries may see it. They copy pinned memory asynchronously, and may
    /// still be doing so when the array is dropped.
    buffer: Local<(PinnedBuffer<u8>, Option<gpuferry::Device>)>,
    address: usize,
    bytes: usize,
}

impl PinnedMemory {
    fn of(mut buffer: PinnedBuffer<u8>, shared_on: Option<&gpuferry::Device>) -> Self {
        let (address, bytes) = (buffer.as_mut_ptr().expose_provenance(), buffer.len());
        Self { buffer: Local::new((buffer, shared_on.cloned())), address, bytes }
    }
}

#[pymethods]
impl PinnedMemory {
    /// Unless it is `shared`, only gpuferry's copies may use it, and it is reused at once.
    #[new]
    #[pyo3(signature = (device, bytes, zeroed, shared = true))]
    fn new(
        py: Python<'_>,
        device: &Device,
        bytes: usize,
        zeroed: bool,
        shared: bool,
    ) -> Result<Self> {
        let device = device.inner()?;
        let mut buffer = py.detach(|| match zeroed {
            true => device.pinned_zeros(bytes),
            // SAFETY: the package hands such an array out only once it has filled it.
            false => unsafe { device.pinned_unwritten(bytes) },
        })?;
        if !shared {
            buffer.skip_at_fork();
        }
        Ok(Self::of(buffer, shared.then_some(device)))
    }

    /// Memory that is not zeroed, if some is pinned already and idle.
    #[staticmethod]
    fn reused(device: &Device, bytes: usize) -> Result<Option<Self>> {
        let device = device.inner()?;
        // SAFETY: as in `new`.
        Ok(unsafe { device.pinned_reused(bytes) }.map(|buffer| Self::of(buffer, Some(device))))
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("shape", (self.bytes,))?;
        interface.set_item("data", (self.address, false))?;
        Ok(interface)
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        if let Some((mut buffer, Some(device))) = self.buffer.take() {
            buffer.skip_at_fork();
            device.defer_drop(buffer, self.bytes);
        }
    }
}
