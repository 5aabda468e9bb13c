//! Marks user code that a stream runs. It may not call the device, which would wait for itself, so
//! what it drops is released elsewhere.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::LocalKey;

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::host::threads;

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
    static CATCHING_UP: Cell<bool> = const { Cell::new(false) };
    static OBSERVING: Cell<bool> = const { Cell::new(false) };
    static UNHEARD: Cell<bool> = const { Cell::new(false) };
}

static POSTPONED: Mutex<Vec<Box<dyn FnOnce() + Send>>> = Mutex::new(Vec::new());

fn with_flag<R>(flag: &'static LocalKey<Cell<bool>>, body: impl FnOnce() -> R) -> R {
    struct Restore(&'static LocalKey<Cell<bool>>, bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }
    let _restore = Restore(flag, flag.replace(true));
    body()
}

pub(super) fn run<R>(body: impl FnOnce() -> R) -> R {
    with_flag(&INSIDE, body)
}

pub(crate) fn forbid() -> Result<()> {
    if INSIDE.get() {
        return Err(Error::InCallback {});
    }
    Ok(())
}

/// Runs the part of a drop that calls the device: now if that is allowed, or else in `catch_up`.
/// It doesn't wait for the device, except through `tear_down`.
pub(crate) fn release(release: impl FnOnce() + Send + 'static) {
    if INSIDE.get() { POSTPONED.lock().push(Box::new(release)) } else { release() }
}

/// Runs the releases that had to wait, unless they still have to.
pub(crate) fn catch_up() {
    // One at a time: dropping a release without running it would skip its fences.
    let next = || POSTPONED.lock().pop();
    if !INSIDE.get() {
        with_flag(&CATCHING_UP, || std::iter::from_fn(next).for_each(|release| release()));
    }
}

/// Runs the part of a drop that may wait for the device. If the drop began in a callback, no call
/// of the user's is there to pay for that, so it gets a thread, or else leaks.
pub(crate) fn tear_down(work: impl FnOnce() + Send + 'static) {
    let work = ManuallyDrop::new(work);
    let run = move || unheard(ManuallyDrop::into_inner(work));
    if INSIDE.get() || CATCHING_UP.get() {
        let _ = threads::spawn_with_signals("gpuferry-drop".into(), run);
    } else {
        run();
    }
}

/// Runs calls that only look on, as a recording's do. The program learns nothing from them, so to the
/// race checker they are no waits, and no race that they return has been told.
pub(crate) fn observe<R>(calls: impl FnOnce() -> R) -> R {
    with_flag(&OBSERVING, calls)
}

pub(super) fn is_observing() -> bool {
    OBSERVING.get()
}

/// Runs calls whose errors may never reach the program.
pub(crate) fn unheard<R>(calls: impl FnOnce() -> R) -> R {
    with_flag(&UNHEARD, calls)
}

/// Whether an error would go unseen by the program.
pub(super) fn is_unheard() -> bool {
    UNHEARD.get() || OBSERVING.get()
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
