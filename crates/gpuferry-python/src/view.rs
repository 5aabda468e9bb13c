//! Arrays that the package describes by their numbers.

use gpuferry::RawArray;
use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::error::{Result, bad_argument};

/// Another library's device memory, any array that is converted or indexed, or a tensor in a file.
/// `owner` keeps it alive.
#[pyclass(frozen, module = "gpuferry._native")]
pub(crate) struct View {
    pub(crate) elements: RawArray,
    #[pyo3(get)]
    pub(crate) dtype: Py<PyArrayDescr>,
    #[pyo3(get)]
    pub(crate) writable: bool,
    pub(crate) _owner: Py<PyAny>,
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
        let mut elements =
            in_byte_order(RawArray::on_device(address, &shape, dtype.itemsize()), &dtype)?;
        if let Some(strides) = strides {
            elements = elements.with_byte_strides(&strides).map_err(|_| {
                bad_argument(format!(
                    "an array has shape {shape:?} but strides {strides:?}; mend the library that made it"
                ))
            })?;
        }
        Ok(Self { elements, dtype: dtype.unbind(), writable, _owner: owner })
    }

    /// Many contiguous ones, from lists of their fields, in a fraction of the time.
    #[staticmethod]
    fn contiguous<'py>(
        owners: &Bound<'py, PyList>,
        addresses: Vec<usize>,
        shapes: Vec<Bound<'py, PyTuple>>,
        dtypes: Vec<Bound<'py, PyArrayDescr>>,
    ) -> Result<Vec<Self>> {
        let fields = owners.iter().zip(addresses).zip(shapes.iter().zip(dtypes));
        let view = |((owner, address), (shape, dtype)): (
            (Bound<'py, PyAny>, _),
            (&Bound<'py, PyTuple>, _),
        )| {
            let shape =
                shape.iter_borrowed().map(|extent| extent.extract()).collect::<PyResult<_>>()?;
            Self::new(owner.unbind(), address, shape, None, dtype, true)
        };
        fields.map(view).collect()
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.elements.shape())
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.elements.bytes()
    }
}

/// The same elements, with the byte order of their type.
pub(crate) fn in_byte_order(array: RawArray, dtype: &Bound<'_, PyArrayDescr>) -> Result<RawArray> {
    if dtype.is_native_byteorder() != Some(false) {
        return Ok(array);
    }
    let numbers = if dtype.kind() == b'c' { 2 } else { 1 };
    Ok(array.byte_swapped(dtype.itemsize() / numbers)?)
}
