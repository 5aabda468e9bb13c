//! Marks user code that a stream runs. It may not call the device, which would wait for itself.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use parking_lot::Mutex;

use crate::error::{Error, Result};

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

static POSTPONED: Mutex<Vec<Box<dyn FnOnce() + Send>>> = Mutex::new(Vec::new());

/// `body` must not unwind.
pub(super) fn run<R>(body: impl FnOnce() -> R) -> R {
    let before = INSIDE.replace(true);
    let result = body();
    INSIDE.set(before);
    result
}

pub(crate) fn forbid() -> Result<()> {
    if INSIDE.get() {
        return Err(Error::Unsupported {
            what: "calling gpuferry from code that a stream runs",
            remedy: "make the call before or after",
        });
    }
    Ok(())
}

/// Runs the part of a drop that calls the device: now if that is allowed, or else in `catch_up`.
pub(crate) fn release(release: impl FnOnce() + Send + 'static) {
    if INSIDE.get() { POSTPONED.lock().push(Box::new(release)) } else { release() }
}

/// Runs the releases that had to wait, unless they still have to.
pub(crate) fn catch_up() {
    if !INSIDE.get() {
        let postponed = std::mem::take(&mut *POSTPONED.lock());
        postponed.into_iter().for_each(|release| release());
    }
}

/// Runs user code, and turns a panic into its message.
pub(crate) fn contain<R>(body: impl FnOnce() -> R) -> Result<R, String> {
    catch_unwind(AssertUnwindSafe(body)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let message = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message").into();
        // Its drop could panic again.
        std::mem::forget(panic);
        message
    })
}
