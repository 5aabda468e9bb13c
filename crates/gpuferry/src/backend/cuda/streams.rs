//! The stream calls that take more than one step. The caller makes the context current.

use std::ffi::c_void;

use super::context::Context;
use super::driver::call;
use super::table::{self, Driver, Handle, Status};
use crate::backend::{Callback, StreamHandle, StreamTraits, callback};
use crate::error::{Error, Result};

/// # Safety
/// The handle is live.
pub(super) unsafe fn inspect(context: &Context, stream: Handle) -> Result<StreamTraits> {
    let (mut owner, mut flags, mut priority) = (0, 0, 0);
    // SAFETY: the caller's promise, and each call writes one value.
    unsafe {
        call!(context.driver, cuStreamGetCtx(stream, &mut owner))?;
        if owner != context.handle && !is_green(context, owner) {
            return Err(Error::WrongDevice { what: "stream" });
        }
        call!(context.driver, cuStreamGetFlags(stream, &mut flags))?;
        call!(context.driver, cuStreamGetPriority(stream, &mut priority))?;
    }
    Ok(StreamTraits { blocking: flags & table::STREAM_NON_BLOCKING == 0, priority })
}

fn is_green(context: &Context, owner: Handle) -> bool {
    let current = context.enter_to_queue(StreamHandle::legacy_of(owner));
    current.is_ok_and(|_current| context.current_green().is_some())
}

/// Unlike `cuLaunchHostFunc`, this call comes back after a fault too, so the callback is always
/// dropped, and whoever waits on a channel that it holds wakes.
pub(super) fn add_callback(driver: &Driver, stream: Handle, body: Callback) -> Result<()> {
    let data = Box::into_raw(Box::new(body));
    // SAFETY: the handle is live, and `data` is what `run` expects. A refused callback never runs,
    // so then the box is still ours.
    unsafe {
        call!(driver, cuStreamAddCallback(stream, run, data.cast(), 0))
            .inspect_err(|_| drop(Box::from_raw(data)))
    }
}

/// # Safety
/// `data` is a leaked `Box<Callback>`, which this call takes over.
unsafe extern "C" fn run(_stream: Handle, status: Status, data: *mut c_void) {
    // SAFETY: the caller's promise.
    let body = unsafe { Box::from_raw(data.cast::<Callback>()) };
    callback::run(move || {
        if status == table::SUCCESS {
            body();
        }
    });
}
