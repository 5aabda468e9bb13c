//! Pinned memory for NumPy arrays.

use std::sync::Arc;

use gpuferry::PinnedBuffer;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::device::Device;
use crate::error::Result;
use crate::process::Local;
use crate::quarantine::Quarantine;

/// The bytes behind an array. Other libraries copy pinned memory asynchronously, and may still be
/// doing so when the array is dropped.
#[pyclass(frozen, module = "gpuferry._native")]
pub(crate) struct PinnedMemory {
    buffer: Local<PinnedBuffer<u8>>,
    address: usize,
    bytes: usize,
    quarantine: Arc<Quarantine>,
}

#[pymethods]
impl PinnedMemory {
    #[new]
    fn new(py: Python<'_>, device: &Device, bytes: usize, zeroed: bool) -> Result<Self> {
        let inner = device.inner()?;
        let mut buffer: PinnedBuffer<u8> = py.detach(|| match zeroed {
            true => inner.pinned_zeros(bytes),
            // SAFETY: the package hands such an array out only once it has filled it.
            false => unsafe { inner.pinned_unwritten(bytes) },
        })?;
        let (address, quarantine) =
            (buffer.as_mut_ptr().expose_provenance(), device.quarantine.clone());
        Ok(Self { buffer: Local::new(buffer), address, bytes, quarantine })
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
        if let Some(buffer) = self.buffer.take() {
            self.quarantine.hold(buffer, self.bytes);
        }
    }
}
