//! Any array that a copy can take: a NumPy array, a `DeviceArray` or a `View`.

use std::borrow::Cow;

use gpuferry::{DeviceBuffer, RawArray};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::DeviceArray;
use crate::error::{Result, bad_argument};
use crate::interpreter::call;
use crate::package::package;
use crate::view::{View, in_byte_order};

pub(crate) type Operand<'py> = Bound<'py, PyAny>;

/// They are valid while the array is referenced.
pub(crate) fn elements_of<'a>(array: &'a Operand<'_>) -> Result<Cow<'a, RawArray>> {
    if let Ok(ours) = array.cast_exact::<DeviceArray>() {
        ours.get().storage.buffer()?;
        return Ok(Cow::Borrowed(&ours.get().elements));
    }
    if let Ok(view) = array.cast_exact::<View>() {
        return Ok(Cow::Borrowed(&view.get().elements));
    }
    let array = array.cast::<PyUntypedArray>().map_err(PyErr::from)?;
    let dtype = array.dtype();
    let elements = RawArray::on_host(data_of(array), array.shape(), dtype.itemsize());
    in_byte_order(elements.with_byte_strides(array.strides())?, &dtype).map(Cow::Owned)
}

/// The address of its first element.
fn data_of(array: &Bound<'_, PyUntypedArray>) -> usize {
    // SAFETY: the object is an array, and only its pointer is read.
    unsafe { (*array.as_array_ptr()).fields.data }.expose_provenance()
}

pub(crate) fn dtype_of<'py>(array: &Operand<'py>) -> Result<Bound<'py, PyArrayDescr>> {
    Ok(if let Ok(ours) = array.cast_exact::<DeviceArray>() {
        ours.get().dtype.bind(array.py()).clone()
    } else if let Ok(view) = array.cast_exact::<View>() {
        view.get().dtype.bind(array.py()).clone()
    } else {
        array.cast::<PyUntypedArray>().map_err(PyErr::from)?.dtype()
    })
}

/// Its type in native byte order. It refuses any type but booleans and numbers.
pub(crate) fn native_dtype_of<'py>(array: &Operand<'py>) -> Result<Bound<'py, PyArrayDescr>> {
    let (py, dtype) = (array.py(), dtype_of(array)?);
    if b"biufc".contains(&dtype.kind()) && dtype.is_native_byteorder() != Some(false) {
        return Ok(dtype);
    }
    Ok(call(package(py)?.native_dtype.bind(py), (dtype,))?.cast_into().map_err(PyErr::from)?)
}

/// The buffers of those that are `DeviceArray`s.
pub(crate) fn buffers_of<'a>(arrays: &'a [Operand<'_>]) -> Result<Vec<&'a DeviceBuffer<u8>>> {
    let ours = arrays.iter().filter_map(|array| array.cast_exact::<DeviceArray>().ok());
    let mut buffers = ours.map(|ours| ours.get().storage.buffer()).collect::<Result<Vec<_>>>()?;
    buffers.dedup_by_key(|buffer| buffer.device_ptr());
    Ok(buffers)
}

/// The address of its first element, and its strides in bytes.
#[pyfunction]
pub(crate) fn place_of<'py>(array: &Operand<'py>) -> Result<(usize, Bound<'py, PyTuple>)> {
    let elements = elements_of(array)?;
    Ok((elements.address(), PyTuple::new(array.py(), elements.byte_strides())?))
}

/// A `DeviceArray` or a `View` of the same memory, with its axes in this order.
#[pyfunction]
pub(crate) fn transposed<'py>(array: &Operand<'py>, axes: Vec<usize>) -> Result<Operand<'py>> {
    let (py, old, dtype) = (array.py(), elements_of(array)?, dtype_of(array)?);
    let rank = old.shape().len();
    if !old.is_on_device() || axes.len() != rank || !(0..rank).all(|axis| axes.contains(&axis)) {
        return Err(bad_argument(format!("{array} has no axes {axes:?} on the device")));
    }
    let (shape, strides) = axes.iter().map(|&at| (old.shape()[at], old.byte_strides()[at])).unzip();
    let view =
        View::new(array.clone().unbind(), old.address(), shape, Some(strides), dtype, false)?;
    Ok(match array.cast_exact::<DeviceArray>() {
        Ok(ours) => Bound::new(py, ours.get().with_elements(py, view.elements))?.into_any(),
        Err(_) => Bound::new(py, view)?.into_any(),
    })
}
