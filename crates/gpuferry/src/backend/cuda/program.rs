//! A context that the program has made for itself. No call here initialises the driver.

use std::ffi::{CStr, c_int};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::context::Context;
use super::driver::call;
use super::memcpy::Memcpy;
use super::pointers::{self, Memory};
use super::table::{self, Driver, Handle};
use crate::backend::{Access, StreamHandle};
use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub(crate) struct ProgramContext {
    driver: &'static Driver,
    /// A later context may get the same one, and a primary context keeps it through a reset.
    pub(crate) handle: Handle,
    /// No other context of the process has it.
    pub(crate) id: usize,
    pub(crate) ordinal: usize,
}

impl ProgramContext {
    /// This thread's.
    pub(crate) fn current() -> Result<Self> {
        let (driver, mut handle, mut id, mut device) = (Driver::loaded()?, 0, 0, 0);
        // SAFETY: each call writes one value, and the driver has just named the handle.
        unsafe {
            let status = (driver.cuCtxGetCurrent)(&mut handle);
            if status == table::NOT_INITIALIZED || (status == table::SUCCESS && handle == 0) {
                let problem = "none is current on this thread; call cudaSetDevice or cuCtxSetCurrent first, and not in a process that was forked after CUDA started";
                return Err(Error::invalid("CUDA context", problem));
            }
            driver.check("cuCtxGetCurrent", status)?;
            call!(driver, cuCtxGetId(handle, &mut id))?;
            call!(driver, cuCtxGetDevice(&mut device))?;
        }
        Ok(Self { driver, handle, id, ordinal: device as usize })
    }

    /// Whether a release or a reset has left it as it was.
    ///
    /// # Safety
    /// It has not been destroyed, by `cuCtxDestroy` or `cuGreenCtxDestroy`.
    pub(crate) unsafe fn is_alive(&self) -> bool {
        let mut id = 0;
        // SAFETY: the caller's promise, as a reset leaves the handle valid. And the call writes one value.
        unsafe { (self.driver.cuCtxGetId)(self.handle, &mut id) == table::SUCCESS && id == self.id }
    }

    /// It is current.
    pub(super) fn borrow(&self, is_destroyed: Arc<AtomicBool>) -> Result<Context> {
        let mut green = 0;
        if let Some(green_context_of) = self.driver.cuStreamGetGreenCtx {
            // SAFETY: writes one handle, and every context has a legacy stream.
            unsafe { green_context_of(StreamHandle::LEGACY.0, &mut green) };
        }
        if green != 0 {
            // What is made in one outlives it.
            let remedy = "use the primary context";
            return Err(Error::Unsupported { what: "staging in a green context", remedy });
        }
        Ok(Context::borrow(self.driver, self.ordinal as c_int, self.handle, is_destroyed))
    }

    /// Refuses a stream that is part of a graph capture, or is none. Asking spoils no capture.
    ///
    /// # Safety
    /// The driver may be asked about the handle.
    pub(crate) unsafe fn check_stream(&self, stream: StreamHandle) -> Result<()> {
        let mut capturing = 0;
        // SAFETY: the caller's promise, and the call writes one integer.
        match unsafe { (self.driver.cuStreamIsCapturing)(stream.0, &mut capturing) } {
            table::CAPTURE_IMPLICIT => Err(Error::StreamCaptured {}),
            table::SUCCESS if capturing != 0 => Err(Error::StreamCaptured {}),
            status => self.driver.check("cuStreamIsCapturing", status),
        }
    }

    /// What a range is to this context. It is not empty.
    pub(crate) fn memory(&self, range: Range<usize>, access: Access) -> Memory {
        pointers::classify(self.driver, range, access, (self.handle, self.ordinal))
    }

    /// Has the driver do a copy, and waits for it.
    ///
    /// # Safety
    /// As for `cuMemcpy3DAsync`.
    pub(crate) unsafe fn copy(&self, memcpy: &Memcpy, stream: StreamHandle) -> Result<()> {
        let mut mode = table::CAPTURE_MODE_RELAXED;
        // SAFETY: the caller's promise. Each exchange reads and writes one integer.
        unsafe {
            (self.driver.cuThreadExchangeStreamCaptureMode)(&mut mode);
            let copied = memcpy
                .queue(self.driver, stream.0)
                .and_then(|()| call!(self.driver, cuStreamSynchronize(stream.0)));
            (self.driver.cuThreadExchangeStreamCaptureMode)(&mut mode);
            copied
        }
    }

    /// The symbol of a `CUfunction` or a `CUkernel`, since a launch takes either.
    ///
    /// # Safety
    /// The driver has accepted the handle for a launch.
    pub(crate) unsafe fn kernel_symbol(&self, function: Handle) -> Option<String> {
        let mut name = std::ptr::null();
        let mut calls =
            [self.driver.cuFuncGetName, self.driver.cuKernelGetName].into_iter().flatten();
        // SAFETY: each call refuses the other kind of handle, or writes a pointer to a C string that
        // lasts as long as the module.
        unsafe {
            let is_named = calls.any(|ask| ask(&mut name, function) == table::SUCCESS);
            (is_named && !name.is_null())
                .then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
        }
    }
}
