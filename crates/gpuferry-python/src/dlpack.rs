//! DLPack's capsules, in both directions. The structs follow `dlpack.h`, with plain integers for its
//! enums, since newer producers send values that we don't know.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use gpuferry::RawArray;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::{Failure, Result};
use crate::interpreter::call;
use crate::package::package;
use crate::view::View;

pub(crate) const CPU: i32 = 1;
pub(crate) const CUDA: i32 = 2;
const VERSION: [u32; 2] = [1, 1];
const READ_ONLY: u64 = 1;
const COPIED: u64 = 2;

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements; null if it is contiguous.
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Legacy {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Tensor,
}

trait Managed: Sized + 'static {
    const NAME: &CStr;
    const USED_NAME: &CStr;

    /// # Safety
    /// It is live, and nobody uses it afterwards.
    unsafe fn delete(this: *mut Self);
}

macro_rules! managed {
    ($($kind:ty: $name:literal $used_name:literal),*) => {$(
        impl Managed for $kind {
            const NAME: &CStr = $name;
            const USED_NAME: &CStr = $used_name;

            unsafe fn delete(this: *mut Self) {
                // SAFETY: the caller's promise. Every version has the deleter in this place.
                unsafe { (*this).deleter.inspect(|deleter| deleter(this)) };
            }
        }
    )*};
}
managed!(Legacy: c"dltensor" c"used_dltensor", Versioned: c"dltensor_versioned" c"used_dltensor_versioned");

/// What an exported tensor points into. The tensor comes first, so both have one address.
#[repr(C)]
struct Export<M> {
    managed: M,
    _numbers: Vec<i64>,
    _owner: Box<dyn Send>,
}

/// A capsule that keeps `owner` until any thread deletes it. `copied` is `None` for the legacy kind.
pub(crate) fn export<'py>(
    py: Python<'py>,
    elements: &RawArray,
    (code, bits): (u8, u8),
    device: (i32, i32),
    owner: impl Send + 'static,
    copied: Option<bool>,
) -> Result<Bound<'py, PyAny>> {
    let (shape, element_bytes) = (elements.shape(), elements.element_bytes() as i64);
    let strides = elements.byte_strides().iter().map(|&stride| stride as i64 / element_bytes);
    let numbers: Vec<_> = shape.iter().map(|&extent| extent as i64).chain(strides).collect();
    let tensor = Tensor {
        data: std::ptr::with_exposed_provenance_mut(if elements.bytes() == 0 {
            0
        } else {
            elements.address()
        }),
        device: device.into(),
        ndim: shape.len() as i32,
        code,
        bits,
        lanes: 1,
        shape: numbers.as_ptr(),
        strides: numbers[shape.len()..].as_ptr(),
        byte_offset: 0,
    };
    let (context, owner) = (std::ptr::null_mut(), Box::new(owner));
    let Some(copied) = copied else {
        return enclose(
            py,
            Legacy { tensor, context, deleter: Some(delete_export) },
            numbers,
            owner,
        );
    };
    let flags = if copied { COPIED } else { 0 };
    let managed =
        Versioned { version: VERSION, context, deleter: Some(delete_export), flags, tensor };
    enclose(py, managed, numbers, owner)
}

fn enclose<M: Managed>(
    py: Python<'_>,
    managed: M,
    _numbers: Vec<i64>,
    _owner: Box<dyn Send>,
) -> Result<Bound<'_, PyAny>> {
    let export = Box::into_raw(Box::new(Export { managed, _numbers, _owner }));
    // SAFETY: the name is static, and the capsule takes the box over unless it can't be made.
    unsafe {
        let capsule = ffi::PyCapsule_New(export.cast(), M::NAME.as_ptr(), Some(drop_unused::<M>));
        Ok(Bound::from_owned_ptr_or_err(py, capsule)
            .inspect_err(|_| drop(Box::from_raw(export)))?)
    }
}

/// # Safety
/// It is the front of an `Export` from `enclose`, and is deleted once.
unsafe extern "C" fn delete_export<M>(managed: *mut M) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
}

/// # Safety
/// It is a capsule from `enclose` that is being destroyed.
unsafe extern "C" fn drop_unused<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: the caller's promise. A consumer that took the tensor has renamed the capsule.
    unsafe { peek::<M>(capsule).inspect(|unused| M::delete(unused.as_ptr())) };
}

/// # Safety
/// The object is live, and this thread is attached to the interpreter.
unsafe fn peek<M: Managed>(object: *mut ffi::PyObject) -> Option<NonNull<M>> {
    // SAFETY: the caller's promise. Neither call raises for a capsule of this name.
    unsafe {
        let is_unused = ffi::PyCapsule_IsValid(object, M::NAME.as_ptr()) == 1;
        NonNull::new(is_unused.then(|| ffi::PyCapsule_GetPointer(object, M::NAME.as_ptr()))?.cast())
    }
}

/// Another library's tensor. Its deleter runs with the interpreter's lock, which some need.
#[pyclass(frozen, module = "gpuferry._native")]
struct Imported {
    address: usize,
    delete: fn(usize),
}

impl Imported {
    fn take<M: Managed>(capsule: &Bound<'_, PyAny>) -> Option<(Self, *const M)> {
        // SAFETY: the object is live. The new name makes the tensor ours, to delete once, in `drop`.
        unsafe {
            let managed = peek::<M>(capsule.as_ptr())?.as_ptr();
            ffi::PyCapsule_SetName(capsule.as_ptr(), M::USED_NAME.as_ptr());
            let delete = |address| M::delete(std::ptr::with_exposed_provenance_mut(address));
            Some((Self { address: managed.expose_provenance(), delete }, managed))
        }
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        (self.delete)(self.address);
    }
}

/// Takes over a capsule of device memory.
#[pyfunction]
pub(crate) fn import_dlpack(capsule: &Bound<'_, PyAny>) -> Result<View> {
    let refuse = |problem: String| Err(Failure::Named("ExportError", problem));
    // SAFETY: by the protocol, a capsule of each name holds that struct, which `owner` keeps. Only a
    // version that we know is read any further.
    let (owner, tensor, flags) = unsafe {
        if let Some((owner, managed)) = Imported::take::<Versioned>(capsule) {
            let [major, minor] = (*managed).version;
            if major != VERSION[0] {
                return refuse(format!(
                    "an array came as DLPack {major}.{minor}, and gpuferry reads 1.x; upgrade gpuferry"
                ));
            }
            (owner, &(*managed).tensor, (*managed).flags)
        } else if let Some((owner, managed)) = Imported::take::<Legacy>(capsule) {
            (owner, &(*managed).tensor, 0)
        } else {
            return refuse(format!(
                "__dlpack__ returned {capsule}, and no unused DLPack capsule; mend its library"
            ));
        }
    };
    let per_axis = |numbers: *const i64| {
        // SAFETY: by the protocol, each array that is not null has a number for each axis.
        (0..tensor.ndim as isize).map(move |axis| unsafe { numbers.offset(axis).read() })
    };
    let (py, element) = (capsule.py(), (tensor.code, tensor.bits, tensor.lanes));
    let dtype = call(package(py)?.dlpack_dtype.bind(py), element)?;
    let in_bytes = |stride: i64| stride.saturating_mul(i64::from(tensor.bits / 8)) as isize;
    let strides =
        (!tensor.strides.is_null()).then(|| per_axis(tensor.strides).map(in_bytes).collect());
    let shape = per_axis(tensor.shape).map(|extent| extent as usize).collect();
    let address = tensor.data.expose_provenance().wrapping_add(tensor.byte_offset as usize);
    let (dtype, writable) =
        (dtype.cast_into().map_err(PyErr::from)?, flags & (READ_ONLY | COPIED) == 0);
    View::new(Py::new(py, owner)?.into_any(), address, shape, strides, dtype, writable)
}
