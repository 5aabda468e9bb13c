//! `DeviceArray`, and the memory behind it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gpuferry::{DeviceBuffer, RawArray};
use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::exceptions::{PyAttributeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::device::Device;
use crate::dlpack;
use crate::error::Result;
use crate::process::Local;

const CUDA_INTERFACE: &str = "__cuda_array_interface__";
/// NumPy numbers other packages' types from here.
const FIRST_USER_TYPE: i32 = 256;

/// An allocation that one array or several lie in. Its drop needs no interpreter.
pub(crate) struct Storage {
    memory: Local<(Arc<DeviceBuffer<u8>>, gpuferry::Device)>,
    address: usize,
    /// Whether work on it may be pending on streams that we don't know.
    exported: AtomicBool,
}

impl Storage {
    pub(crate) fn new(device: &gpuferry::Device, buffer: Arc<DeviceBuffer<u8>>) -> Arc<Self> {
        let (address, memory) =
            (buffer.device_ptr() as usize, Local::new((buffer, device.clone())));
        Arc::new(Self { memory, address, exported: AtomicBool::new(false) })
    }

    pub(crate) fn buffer(&self) -> Result<&DeviceBuffer<u8>> {
        Ok(&self.memory.get()?.0)
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if let Some((buffer, device)) = self.memory.take().filter(|_| *self.exported.get_mut()) {
            let bytes = buffer.len();
            device.defer_drop(buffer, bytes);
        }
    }
}

/// An array on a device, from `to_device`, whose bytes have arrived. It has no gaps, and is in row-major
/// order unless you asked for `order="K"`.
///
/// Other libraries share its memory through DLPack or `__cuda_array_interface__`, as in
/// `torch.from_dlpack(array)` or `cupy.asarray(array)`. It has no arithmetic of its own.
// The class is Rust's, so that thousands are made quickly. The package adds what needs `to_host`.
#[pyclass(frozen, weakref, module = "gpuferry")]
pub(crate) struct DeviceArray {
    pub(crate) storage: Arc<Storage>,
    pub(crate) elements: RawArray,
    /// The NumPy type of its elements, in native byte order.
    #[pyo3(get)]
    pub(crate) dtype: Py<PyArrayDescr>,
    /// The device that holds it.
    #[pyo3(get)]
    device: Py<Device>,
}

impl DeviceArray {
    /// The array `like`, packed at `offset` in the storage.
    pub(crate) fn new(
        device: &Py<Device>,
        storage: Arc<Storage>,
        offset: usize,
        like: &RawArray,
        dtype: Bound<'_, PyArrayDescr>,
    ) -> Self {
        let (elements, device) =
            (like.packed_on_device(storage.address + offset), device.clone_ref(dtype.py()));
        Self { storage, elements, dtype: dtype.unbind(), device }
    }

    /// The same memory in another order.
    pub(crate) fn with_elements(&self, py: Python<'_>, elements: RawArray) -> Self {
        let (dtype, device) = (self.dtype.clone_ref(py), self.device.clone_ref(py));
        Self { storage: self.storage.clone(), elements, dtype, device }
    }

    /// Why it has no `__cuda_array_interface__`, which could only call an unknown type raw bytes.
    fn lack_of_interface(&self, py: Python<'_>) -> Option<PyErr> {
        let dtype = self.dtype.bind(py);
        let which = match self.device.get().ordinal {
            None => "on the CPU device".into(),
            Some(_) if dtype.num() >= FIRST_USER_TYPE => format!("of {dtype}"),
            Some(_) => return None,
        };
        Some(PyAttributeError::new_err(format!(
            "an array {which} has no {CUDA_INTERFACE}; use DLPack"
        )))
    }
}

#[pymethods]
impl DeviceArray {
    /// The number of elements along each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.elements.shape())
    }

    /// The distance in bytes between neighbours along each axis.
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.elements.byte_strides())
    }

    /// The number of axes.
    #[getter]
    fn ndim(&self) -> usize {
        self.elements.shape().len()
    }

    /// The number of elements.
    #[getter]
    fn size(&self) -> usize {
        self.elements.shape().iter().product()
    }

    /// The number of bytes.
    #[getter]
    fn nbytes(&self) -> usize {
        self.elements.bytes()
    }

    /// Its address, for another library.
    fn _export(&self) -> Result<usize> {
        self.storage.buffer()?;
        self.storage.exported.store(true, Ordering::Relaxed);
        Ok(self.elements.address())
    }

    #[getter]
    fn _exported(&self) -> bool {
        self.storage.exported.load(Ordering::Relaxed)
    }

    /// The address of its allocation, its offset in that, and its type, in one call.
    #[getter]
    fn _place<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let start = self.storage.address;
        (start, self.elements.address() - start, &self.dtype).into_pyobject(py)
    }

    /// A range of its allocation's bytes.
    fn _allocation(&self, py: Python<'_>, start: usize, end: usize) -> Result<Self> {
        let end = end.min(self.storage.buffer()?.len());
        let (start, bytes) =
            (start.min(end), RawArray::on_device(0, &[end.saturating_sub(start)], 1));
        Ok(Self::new(&self.device, self.storage.clone(), start, &bytes, numpy::dtype::<u8>(py)))
    }

    fn __len__(&self) -> PyResult<usize> {
        let rows = self.elements.shape().first().copied();
        rows.ok_or_else(|| PyTypeError::new_err("an array with no axes has no length"))
    }

    fn __bool__(&self) -> PyResult<bool> {
        Err(PyTypeError::new_err("a DeviceArray has no truth value; test to_host(array)"))
    }

    /// Otherwise `host + array` would download it unasked.
    #[classattr]
    fn __array_ufunc__(py: Python<'_>) -> Py<PyAny> {
        py.None()
    }

    fn __getattr__(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        (name == CUDA_INTERFACE)
            .then(|| self.lack_of_interface(py))
            .flatten()
            .map_or(Ok(()), Err)?;
        Err(PyAttributeError::new_err(format!(
            "a DeviceArray has no attribute '{name}'; ask for your library's arrays, as with using=\"torch\""
        )))
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let (shape, dtype, device) = (self.shape(py)?, self.dtype.bind(py), self.device.bind(py));
        Ok(format!("DeviceArray(shape={shape}, dtype={dtype}, device={device})"))
    }

    /// DLPack's type and number of its device.
    pub(crate) fn __dlpack_device__(&self) -> (i32, i32) {
        self.device.get().ordinal.map_or((dlpack::CPU, 0), |ordinal| (dlpack::CUDA, ordinal as i32))
    }

    fn _capsule<'py>(
        &self,
        py: Python<'py>,
        element: (u8, u8),
        versioned: bool,
        copied: bool,
    ) -> Result<Bound<'py, PyAny>> {
        self._export()?;
        let device = self.__dlpack_device__();
        dlpack::export(
            py,
            &self.elements,
            element,
            device,
            self.storage.clone(),
            versioned.then_some(copied),
        )
    }

    /// Version 3 of Numba's protocol. An array on the CPU device lacks it, as does one of a type that
    /// NumPy lacks.
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        self.lack_of_interface(py).map_or(Ok(()), Err)?;
        let is_row_major = self.elements == self.elements.packed_on_device(self.elements.address());
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("typestr", self.dtype.getattr(py, "str")?)?;
        interface.set_item("shape", self.shape(py)?)?;
        interface.set_item("strides", (!is_row_major).then(|| self.strides(py)).transpose()?)?;
        interface.set_item("stream", py.None())?;
        interface
            .set_item("data", (if self.nbytes() == 0 { 0 } else { self._export()? }, false))?;
        Ok(interface)
    }
}
