//! New NumPy arrays for the small results of a download, which may be thousands.

use std::ffi::c_int;
use std::ptr::null_mut;

use numpy::npyffi::{NpyTypes, get_type_object};
use numpy::{PY_ARRAY_API, PyArrayDescr, PyArrayDescrMethods};
use pyo3::prelude::*;

use crate::error::Result;
use crate::operand::{Operand, elements_of, native_dtype_of};

/// An unwritten array for each source's elements, or None if they take `limit` bytes or more.
#[pyfunction]
pub(crate) fn small_results<'py>(
    sources: Vec<Operand<'py>>,
    limit: usize,
) -> Result<Vec<Option<Operand<'py>>>> {
    let result_for = |source| {
        let elements = elements_of(source)?;
        let is_small = elements.bytes() < limit;
        is_small.then(|| Ok(new_array(elements.shape(), native_dtype_of(source)?)?)).transpose()
    };
    sources.iter().map(result_for).collect()
}

/// As `numpy.empty` makes it.
fn new_array<'py>(shape: &[usize], dtype: Bound<'py, PyArrayDescr>) -> PyResult<Operand<'py>> {
    let (py, rank) = (dtype.py(), shape.len().try_into().unwrap_or(c_int::MAX));
    // SAFETY: NumPy only reads the extents, which have the size of its own, and checks them. It takes
    // over the reference to the type, after a failure too.
    unsafe {
        let (kind, extents) =
            (get_type_object(py, NpyTypes::PyArray_Type), shape.as_ptr().cast_mut());
        let (dtype, extents) = (dtype.into_dtype_ptr(), extents.cast());
        let (strides, data, flags, parent) = (null_mut(), null_mut(), 0, null_mut());
        let array = PY_ARRAY_API
            .PyArray_NewFromDescr(py, kind, dtype, rank, extents, strides, data, flags, parent);
        Bound::from_owned_ptr_or_err(py, array)
    }
}
