//! Marks user code that a stream runs. It may not call the device, which would wait for itself.
#![forbid(unsafe_code)]

use std::cell::Cell;

use crate::error::{Error, Result};

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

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
