//! Any array that a copy can take.

use std::sync::Arc;

use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::{DeviceArray, Storage};
use crate::error::{Result, bad_argument};
use crate::pairing::Elements;

pub(crate) type HostArray<'py> = Bound<'py, PyUntypedArray>;

/// Another library's device memory, which `owner` keeps alive.
#[pyclass(frozen, module = "gpuferry._native")]
pub(crate) struct View {
    elements: Elements,
    #[pyo3(get)]
    dtype: Py<PyArrayDescr>,
    #[pyo3(get)]
    writable: bool,
    _owner: Py<PyAny>,
}

#[pymethods]
impl View {
    /// The strides are in bytes; without them it is contiguous.
    #[new]
    #[pyo3(signature = (owner, address, shape, strides, dtype, writable = true))]
    pub(crate) fn new(
        owner: Py<PyAny>,
        address: usize,
        shape: Vec<usize>,
        strides: Option<Vec<isize>>,
        dtype: Bound<'_, PyArrayDescr>,
        writable: bool,
    ) -> Result<Self> {
        let mut elements = Elements::packed(address, &shape, dtype.itemsize());
        elements.swapped = swapped(&dtype);
        if let Some(strides) = strides {
            if strides.len() != shape.len() {
                return Err(bad_argument(format!(
                    "an array has shape {shape:?} but strides {strides:?}; mend the library that made it"
                )));
            }
            elements.strides = strides[..].into();
        }
        Ok(Self { elements, dtype: dtype.unbind(), writable, _owner: owner })
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.elements.shape[..])
    }

    /// `count` rows from `first` on.
    #[staticmethod]
    fn rows_of(array: &Bound<'_, PyAny>, first: usize, count: usize) -> Result<Self> {
        let Side { mut elements, memory } = Side::of(array)?;
        let (Memory::Device(_), Some(rows)) = (memory, elements.shape.first_mut()) else {
            return Err(bad_argument(format!("{array} has no rows on the device")));
        };
        *rows = count.min(rows.saturating_sub(first));
        let skipped = elements.strides[0].wrapping_mul(first as isize);
        elements.address = elements.address.wrapping_add_signed(skipped);
        let dtype = array.getattr("dtype")?.cast_into().map_err(PyErr::from)?.unbind();
        Ok(Self { elements, dtype, writable: false, _owner: array.clone().unbind() })
    }
}

/// One side of a copy. It is valid while the array that it describes is referenced.
pub(crate) struct Side {
    pub(crate) elements: Elements,
    pub(crate) memory: Memory,
}

pub(crate) enum Memory {
    Host,
    /// With its buffer, if that is ours.
    Device(Option<Arc<Storage>>),
}

impl Side {
    /// Takes a NumPy array, a `DeviceArray` or a `View`.
    pub(crate) fn of(array: &Bound<'_, PyAny>) -> Result<Self> {
        let (elements, memory) = if let Ok(ours) = array.cast::<DeviceArray>() {
            (ours.get().elements.clone(), Memory::Device(Some(ours.get().storage.clone())))
        } else if let Ok(view) = array.cast::<View>() {
            (view.get().elements.clone(), Memory::Device(None))
        } else {
            (host_elements(array.cast().map_err(PyErr::from)?), Memory::Host)
        };
        Ok(Self { elements, memory })
    }
}

pub(crate) fn host_elements(array: &HostArray<'_>) -> Elements {
    let dtype = array.dtype();
    Elements {
        // SAFETY: the object is an array, and only its pointer is read.
        address: unsafe { (*array.as_array_ptr()).fields.data }.expose_provenance(),
        shape: array.shape().into(),
        strides: array.strides().into(),
        item_bytes: dtype.itemsize(),
        swapped: swapped(&dtype),
    }
}

fn swapped(dtype: &Bound<'_, PyArrayDescr>) -> Option<usize> {
    let parts = if dtype.kind() == b'c' { 2 } else { 1 };
    (dtype.is_native_byteorder() == Some(false)).then(|| dtype.itemsize() / parts)
}

/// Memory that only the library touches, which takes addresses from it and never reads a gap.
///
/// # Safety
/// It is host memory, and stays mapped for `'a`.
pub(crate) unsafe fn host_bytes<'a>(address: usize, len: usize) -> &'a [u8] {
    if len == 0 {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), len) }
}

/// # Safety
/// As for [`host_bytes`], and it is writable.
pub(crate) unsafe fn host_bytes_mut<'a>(address: usize, len: usize) -> &'a mut [u8] {
    if len == 0 {
        return &mut [];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(address), len) }
}
