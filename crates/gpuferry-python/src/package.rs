//! What the extension needs from the Python package, which hands it over when it is imported.

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

pub(crate) struct Package {
    /// Has the exception classes as its attributes.
    pub(crate) errors: Py<PyAny>,
    /// Gives a type in native byte order, and raises for one that can't be moved.
    pub(crate) native_dtype: Py<PyAny>,
    /// Gives the type for DLPack's code, bits and lanes.
    pub(crate) dlpack_dtype: Py<PyAny>,
}

static PACKAGE: PyOnceLock<Package> = PyOnceLock::new();

#[pyfunction]
pub(crate) fn configure(
    py: Python<'_>,
    errors: Py<PyAny>,
    native_dtype: Py<PyAny>,
    dlpack_dtype: Py<PyAny>,
) {
    PACKAGE.get_or_init(py, || Package { errors, native_dtype, dlpack_dtype });
}

pub(crate) fn package(py: Python<'_>) -> PyResult<&Package> {
    PACKAGE.get(py).ok_or_else(|| PyImportError::new_err("import gpuferry, not its extension"))
}
