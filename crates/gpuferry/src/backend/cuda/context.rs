//! The context that a backend works in. That is a GPU's primary one, which every CUDA library in the
//! process shares, or else one that is borrowed from the program.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::driver::call;
use super::table::{self, Driver, Handle};
use crate::backend::{StreamHandle, callback};
use crate::error::{Error, Result};
use crate::host::process::ProcessId;

pub(crate) fn device_count() -> Result<usize> {
    let driver = Driver::get()?;
    let mut count = 0;
    // SAFETY: writes one integer.
    unsafe { call!(driver, cuDeviceGetCount(&mut count)) }?;
    Ok(count as usize)
}

pub(super) struct Context {
    pub(super) driver: &'static Driver,
    pub(super) device: c_int,
    pub(super) handle: Handle,
    process: ProcessId,
    /// For a borrowed context, whether its owner has destroyed it, and with it all of our handles.
    is_destroyed: Option<Arc<AtomicBool>>,
}

/// Keeps a context current on this thread, then restores what was current before.
pub(super) struct Current {
    driver: &'static Driver,
    pushed: bool,
    /// The mode to restore, if it was changed.
    capture_mode: Option<c_int>,
    _this_thread: PhantomData<*const ()>,
}

impl Context {
    pub(super) fn retain(ordinal: usize) -> Result<Self> {
        let driver = Driver::get()?;
        let count = device_count()?;
        if ordinal >= count {
            return Err(Error::NoSuchDevice { ordinal, count });
        }
        let (mut device, mut handle) = (0, 0);
        // SAFETY: each call writes one value.
        unsafe {
            call!(driver, cuDeviceGet(&mut device, ordinal as c_int))?;
            call!(driver, cuDevicePrimaryCtxRetain(&mut handle, device))?;
        }
        Ok(Self { driver, device, handle, process: ProcessId::default(), is_destroyed: None })
    }

    /// It keeps no reference, so the program's context ends when it would have.
    pub(super) fn borrow(
        driver: &'static Driver,
        device: c_int,
        handle: Handle,
        is_destroyed: Arc<AtomicBool>,
    ) -> Self {
        Self {
            driver,
            device,
            handle,
            process: ProcessId::default(),
            is_destroyed: Some(is_destroyed),
        }
    }

    /// It also exempts the thread from graph captures. By default, one library's capture makes every
    /// thread's waits fail, and they spoil the capture, even on streams that have no part in it.
    pub(super) fn enter(&self) -> Result<Current> {
        self.enter_for(StreamHandle::LEGACY)
    }

    /// The same for the context in which the stream's raw handle means that stream.
    pub(super) fn enter_for(&self, stream: StreamHandle) -> Result<Current> {
        let mut current = self.enter_to_queue(stream)?;
        let mode = current.capture_mode.insert(table::CAPTURE_MODE_RELAXED);
        // SAFETY: reads and writes one integer.
        unsafe { (self.driver.cuThreadExchangeStreamCaptureMode)(mode) };
        Ok(current)
    }

    /// For a call that no capture elsewhere forbids. It starts half a microsecond sooner.
    pub(super) fn enter_to_queue(&self, stream: StreamHandle) -> Result<Current> {
        let wanted = stream.green_context().unwrap_or(self.handle);
        let pushed = self.current()? != wanted;
        if pushed {
            // SAFETY: our context has not been destroyed, and a green one lives as long as its stream.
            unsafe { call!(self.driver, cuCtxPushCurrent_v2(wanted)) }?;
        }
        Ok(Current { driver: self.driver, pushed, capture_mode: None, _this_thread: PhantomData })
    }

    fn current(&self) -> Result<Handle> {
        callback::forbid()?;
        self.process.check()?;
        if self.is_destroyed.as_ref().is_some_and(|flag| flag.load(Ordering::Acquire)) {
            return Err(destroyed());
        }
        let mut current = 0;
        // SAFETY: writes one handle.
        unsafe { call!(self.driver, cuCtxGetCurrent(&mut current)) }.map(|()| current)
    }

    /// This thread's context, if that is a green one on our GPU. Such a one shares our memory, events
    /// and modules, but has streams of its own.
    pub(super) fn current_green(&self) -> Option<Handle> {
        let current = self.current().ok().filter(|current| ![0, self.handle].contains(current))?;
        let (green_context_of, mut green, mut device) = (self.driver.cuStreamGetGreenCtx?, 0, 0);
        // SAFETY: each call writes one value, and every context has a legacy stream.
        unsafe {
            call!(self.driver, cuCtxGetDevice(&mut device)).ok()?;
            (device == self.device).then(|| green_context_of(StreamHandle::LEGACY.0, &mut green));
        }
        (green != 0).then_some(current)
    }

    pub(super) fn attribute(&self, attribute: c_int) -> Result<u32> {
        self.driver.attribute(self.device, attribute)
    }
}

#[cold]
fn destroyed() -> Error {
    Error::DeviceLost { cause: "its context was destroyed".into(), remedy: "use a live context" }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.is_destroyed.is_none() {
            // SAFETY: balances `retain`; other users of the context hold references of their own.
            unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device) };
        }
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.capture_mode {
            // SAFETY: reads and writes one integer.
            unsafe { (self.driver.cuThreadExchangeStreamCaptureMode)(mode) };
        }
        if self.pushed {
            // SAFETY: pops what `enter` pushed on this thread, and writes one handle.
            unsafe { (self.driver.cuCtxPopCurrent_v2)(&mut 0) };
        }
    }
}
