//! Turns the library's errors into the package's exceptions, and carries Python's through it.

use gpuferry::Error;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

pub(crate) mod exceptions {
    use pyo3::import_exception;

    import_exception!(gpuferry._errors, ArgumentError);
    import_exception!(gpuferry._errors, DeviceError);
    import_exception!(gpuferry._errors, DeviceLostError);
    import_exception!(gpuferry._errors, ExportError);
    import_exception!(gpuferry._errors, ForkError);
    import_exception!(gpuferry._errors, NoDeviceError);
    import_exception!(gpuferry._errors, OutOfMemoryError);
    import_exception!(gpuferry._errors, StreamCapturedError);
}
use exceptions::*;

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// Lets `?` take both kinds of error.
pub(crate) struct Failure(PyErr);

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

/// Where the library's remedy names a Rust call, this gives Python's.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        Self(match error {
            Error::NoGpu { .. } | Error::NoSuchDevice { .. } => NoDeviceError::new_err(message),
            Error::InvalidArgument { .. }
            | Error::InvalidLayout { .. }
            | Error::ChunkTooLarge { .. }
            | Error::WrongDevice { .. } => ArgumentError::new_err(message),
            Error::OutOfDeviceMemory { requested, free, .. } => OutOfMemoryError::new_err(format!(
                "the device can't allocate {requested} bytes, with {free} free; delete other arrays, empty other libraries' caches, or work in parts with map_chunks"
            )),
            Error::OutOfHostMemory { .. }
            | Error::PinnedBudgetExceeded { .. }
            | Error::PinningRefused { .. } => OutOfMemoryError::new_err(message),
            Error::StreamCaptured { .. } => StreamCapturedError::new_err(
                "a graph capture involves this stream; make the call before or after the capture",
            ),
            Error::Io { error, .. } => PyOSError::new_err((error.raw_os_error(), message)),
            Error::Forked { .. } => return forked(),
            Error::DeviceLost { .. } | Error::Race(_) => DeviceLostError::new_err(message),
            _ => DeviceError::new_err(message),
        })
    }
}

pub(crate) fn bad_argument(message: String) -> Failure {
    ArgumentError::new_err(message).into()
}

pub(crate) fn forked() -> Failure {
    let message = "the device was opened before this process was forked; start processes with the `spawn` method, or move the data in the parent";
    ForkError::new_err(message).into()
}
