//! Views of an array as another type, or of some of its rows, which a copy then converts or gathers.

use gpuferry::{ElementType, RawArray};
use numpy::{
    PyArray1, PyArrayDescr, PyArrayDescrMethods, PyArrayDyn, PyArrayMethods, PyUntypedArrayMethods,
};
use pyo3::prelude::*;

use crate::error::{Failure, Result};
use crate::operand::{Operand, dtype_of, elements_of};
use crate::view::View;

/// The array as one of type `dtype`, which is in native byte order.
#[pyfunction]
pub(crate) fn converted(array: &Operand<'_>, dtype: Bound<'_, PyArrayDescr>) -> Result<View> {
    let elements = convert(elements_of(array)?.into_owned(), &dtype_of(array)?, &dtype)?;
    Ok(View { elements, dtype: dtype.unbind(), writable: false, _owner: array.clone().unbind() })
}

/// The rows of a host array with these indices, which are an aligned, contiguous array of `int64`
/// or `uint64`. The package has checked that a destination may be written.
#[pyfunction]
pub(crate) fn taken_rows(table: &Operand<'_>, indices: &Operand<'_>) -> Result<View> {
    fn take<I: numpy::Element + Copy + Into<i128>>(
        table: RawArray,
        indices: &Bound<'_, PyArrayDyn<I>>,
    ) -> Result<RawArray> {
        let indices = indices.try_readonly().map_err(PyErr::from)?;
        Ok(table.take_rows(indices.as_slice().map_err(PyErr::from)?, indices.shape())?)
    }
    let whole = elements_of(table)?.into_owned();
    let elements = match indices.cast::<PyArrayDyn<u64>>() {
        Ok(unsigned) => take(whole, unsigned),
        Err(_) => take::<i64>(whole, indices.cast().map_err(PyErr::from)?),
    }?;
    let (dtype, _owner) = (dtype_of(table)?.unbind(), table.clone().unbind());
    Ok(View { elements, dtype, writable: true, _owner })
}

/// The bytes of elements of one type, as those of another. It serves arrays that stay on the host.
#[pyfunction]
pub(crate) fn convert_bytes<'py>(
    source: Bound<'py, PyArray1<u8>>,
    old: Bound<'py, PyArrayDescr>,
    destination: Bound<'py, PyArray1<u8>>,
    new: Bound<'py, PyArrayDescr>,
) -> Result<()> {
    let source = source.try_readonly().map_err(PyErr::from)?;
    let mut destination = destination.try_readwrite().map_err(PyErr::from)?;
    let memory = source.as_slice().map_err(PyErr::from)?;
    let (address, bytes) = (memory.as_ptr().expose_provenance(), old.itemsize());
    let elements = convert(RawArray::on_host(address, &[memory.len() / bytes], bytes), &old, &new)?;
    Ok(elements.pack(memory, destination.as_slice_mut().map_err(PyErr::from)?)?)
}

fn convert(
    elements: RawArray,
    from: &Bound<'_, PyArrayDescr>,
    to: &Bound<'_, PyArrayDescr>,
) -> Result<RawArray> {
    let Some((stored, copied)) = element_type(from)?.zip(element_type(to)?) else {
        let message = format!(
            "can't convert {from} to {to}, only between booleans, integers, float16, bfloat16, float32 and float64; use astype, or give dtype as a mapping that leaves {from} out"
        );
        return Err(Failure::Named("ArrayTypeError", message));
    };
    Ok(elements.converted(stored, copied)?)
}

fn element_type(dtype: &Bound<'_, PyArrayDescr>) -> PyResult<Option<ElementType>> {
    Ok(Some(match (dtype.kind(), dtype.itemsize()) {
        (b'b', 1) => ElementType::Bool,
        (b'u', 1) => ElementType::U8,
        (b'u', 2) => ElementType::U16,
        (b'u', 4) => ElementType::U32,
        (b'u', 8) => ElementType::U64,
        (b'i', 1) => ElementType::I8,
        (b'i', 2) => ElementType::I16,
        (b'i', 4) => ElementType::I32,
        (b'i', 8) => ElementType::I64,
        (_, 2) if dtype.typeobj().name()? == "bfloat16" => ElementType::Bf16,
        (b'f', 2) => ElementType::F16,
        (b'f', 4) => ElementType::F32,
        (b'f', 8) => ElementType::F64,
        _ => return Ok(None),
    }))
}
