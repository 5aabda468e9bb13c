//! Turns the library's errors into the package's exceptions, and carries Python's through it.

use std::io::ErrorKind;

use gpuferry::Error;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

use crate::package::package;

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// Lets `?` take both kinds of error.
pub(crate) enum Failure {
    Raised(PyErr),
    /// The name of one of the package's exceptions, and its message.
    Named(&'static str, String),
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Raised(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Raised(error) => error,
            Failure::Named(class, message) => Python::attach(|py| {
                let make = || package(py)?.errors.bind(py).call_method1(class, (message,));
                make().map_or_else(|error| error, Self::from_value)
            }),
        }
    }
}

/// Where the library's remedy names a Rust call, this gives Python's.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::NoGpu { .. } | Error::NoSuchDevice { .. } => {
                Self::Named("NoDeviceError", message)
            }
            Error::InvalidArgument { what: "stream", .. }
            | Error::WrongDevice { what: "stream", .. } => bad_argument(
                "this is no stream of the device that the copy is for; give a gpuferry, PyTorch or CuPy stream of that device".into(),
            ),
            Error::InvalidArgument { what: "device pointer", .. } => bad_argument(
                "an array is not in the memory of the device that the copy is for; choose its GPU, and check that its storage has not been freed".into(),
            ),
            Error::WrongThread { .. } => Self::Named(
                "DeviceError",
                "this per-thread default stream belongs to another thread; use a gpuferry.Stream".into(),
            ),
            Error::InvalidArgument { .. }
            | Error::InvalidLayout { .. }
            | Error::ShapeMismatch { .. }
            | Error::ChunkTooLarge { .. }
            | Error::WrongDevice { .. } => bad_argument(message),
            Error::PinnedOverlap { .. } => bad_argument(
                "a part of this array is pinned already; pin one array that holds them both".into(),
            ),
            Error::RowIndexOutOfRange { .. } => Self::Named("RowIndexError", message),
            Error::OutOfDeviceMemory { requested, free, .. } => Self::Named(
                "OutOfMemoryError",
                format!(
                    "the device can't allocate {requested} bytes, with {free} free; delete other arrays, empty other libraries' caches, or work in parts with map_chunks"
                ),
            ),
            Error::OutOfHostMemory { .. }
            | Error::PinnedBudgetExceeded { .. }
            | Error::PinningRefused { .. } => Self::Named("OutOfMemoryError", message),
            Error::StreamCaptured { .. } => Self::Named(
                "StreamCapturedError",
                "a graph capture involves this stream; make the call before or after the capture"
                    .into(),
            ),
            Error::InvalidModelFile { .. } => Self::Named("ModelFileError", message),
            Error::MissingTensor { .. } => Self::Named("MissingTensorError", message),
            Error::Io { error, .. } | Error::Unreadable { error, .. } => {
                // Python chooses the class by the number, which our own refusals lack.
                let number = error.raw_os_error().unwrap_or(match error.kind() {
                    ErrorKind::NotFound => libc::ENOENT,
                    ErrorKind::PermissionDenied => libc::EACCES,
                    _ => libc::EINVAL,
                });
                PyOSError::new_err((number, message)).into()
            }
            Error::Forked { .. } => forked(),
            Error::DeviceLost { .. } | Error::Race(_) => Self::Named("DeviceLostError", message),
            _ => Self::Named("DeviceError", message),
        }
    }
}

pub(crate) fn bad_argument(message: String) -> Failure {
    Failure::Named("ArgumentError", message)
}

/// An error about one of several arrays, which the package names by its path.
#[cold]
pub(crate) fn at_index(py: Python<'_>, error: Error, index: usize) -> Failure {
    let error = PyErr::from(Failure::from(error));
    error.value(py).setattr("_index", index).err().unwrap_or(error).into()
}

pub(crate) fn forked() -> Failure {
    let message = "the device was in use before this process was forked; start processes with the `spawn` method, or move the data in the parent";
    Failure::Named("ForkError", message.into())
}

/// Runs a library call whose closure calls Python. An exception there ends it, and is what it gives.
pub(crate) fn carrying_exceptions<R>(
    call: impl FnOnce(&mut dyn FnMut(PyErr) -> Error) -> gpuferry::Result<R>,
) -> Result<R> {
    let mut raised = None;
    let ended = call(&mut |error| {
        raised = Some(error);
        Error::user("an exception")
    });
    raised.map_or(Ok(()), Err)?;
    Ok(ended?)
}
