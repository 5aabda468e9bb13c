//! Calls into Python that a daemon thread may be in when the interpreter exits.

use std::hint::black_box;

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

unsafe extern "C-unwind" {
    fn PyObject_CallObject(function: *mut PyObject, arguments: *mut PyObject) -> *mut PyObject;
}

struct HangOnUnwind;

impl Drop for HangOnUnwind {
    fn drop(&mut self) {
        loop {
            std::thread::park();
        }
    }
}

/// Before 3.14, Python ends such a thread with `pthread_exit`, whose unwinding through our frames would
/// abort the process. Here it hangs until the process is gone, as it does in later versions.
pub(crate) fn call<'py>(
    function: &Bound<'py, PyAny>,
    arguments: impl IntoPyObject<
        'py,
        Target = PyTuple,
        Output = Bound<'py, PyTuple>,
        Error: Into<PyErr>,
    >,
) -> PyResult<Bound<'py, PyAny>> {
    let py = function.py();
    let arguments = arguments.into_pyobject(py).map_err(Into::into)?;
    // PyO3 declares the same symbol as never unwinding, which the optimiser must not learn.
    let call_object = black_box(PyObject_CallObject as unsafe extern "C-unwind" fn(_, _) -> _);
    let guard = HangOnUnwind;
    // SAFETY: this thread is attached, both objects are live, and the second is a tuple.
    let returned = unsafe { call_object(function.as_ptr(), arguments.as_ptr()) };
    std::mem::forget(guard);
    // SAFETY: it is a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(py, returned) }
}
