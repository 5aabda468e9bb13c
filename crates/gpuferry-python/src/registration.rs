//! A user's array, pinned where it is.

use gpuferry::RawRegistration;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::device::Device;
use crate::error::Result;
use crate::operand::{Operand, elements_of};
use crate::process::Local;

/// Dropping it leaves the array with the pinned pool, which unpins it when it needs the room.
#[pyclass(frozen, module = "gpuferry._native")]
pub(crate) struct Registration(Mutex<Local<RawRegistration>>);

#[pymethods]
impl Registration {
    #[new]
    fn new(device: &Device, array: &Operand<'_>, is_writable: bool) -> Result<Self> {
        let (device, elements) = (device.inner()?, elements_of(array)?);
        let owner = array.clone().unbind();
        // SAFETY: the array keeps its memory valid, and the package has read its flags. The library
        // drops it without the interpreter's lock, which only queues that for later.
        let register = || unsafe { device.register_raw(&elements, is_writable, owner) };
        Ok(Self(Mutex::new(Local::new(array.py().detach(register)?))))
    }

    /// Unpins it, which waits for the whole GPU.
    fn unregister(&self, py: Python<'_>) {
        let registration = self.0.lock().take();
        py.detach(|| registration.map(RawRegistration::unregister));
    }
}
