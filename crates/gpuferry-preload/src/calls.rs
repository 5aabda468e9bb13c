//! What the wrappers do. Each gets the driver's own call, and makes that at most once.

use std::cell::Cell;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use gpuferry::interposition::{self, ContextEnd, Memcpy, MemoryType, Reason, Work};

use crate::names::demangle;
use crate::process::{self, Process};

pub(crate) type Status = c_int;
pub(crate) const SUCCESS: Status = 0;

/// A handle in which null has given way to the default stream that it meant.
#[derive(Clone, Copy)]
pub(crate) struct Stream(pub(crate) usize);

/// `memcpy` is `None` if a side is no linear memory.
///
/// # Safety
/// The arguments are those of `call`, which is safe to make.
#[inline]
pub(crate) unsafe fn copy(
    memcpy: Option<Memcpy>,
    stream: Stream,
    is_async: bool,
    call: impl Fn() -> Status,
) -> Status {
    let process = process::current();
    let Some(memcpy) = &memcpy else { return counted(process, Reason::Array, 0, call()) };
    let [source, destination] = memcpy.sides.map(|side| side.memory_type);
    let is_on_one_side = source == destination && source != MemoryType::Unified;
    // SAFETY: the caller's promise.
    unsafe {
        let reason = match process.settings.observe {
            _ if is_on_one_side => None,
            true => Some(Reason::Observed),
            false if !interposition::may_stage(memcpy) => Some(Reason::Small),
            false => match stage(process, memcpy, stream) {
                Ok(()) => return SUCCESS,
                Err(reason) => Some(reason),
            },
        };
        let work = Work::Copy { memcpy, is_async };
        let status = if process::is_tracing() { queue(work, stream, call) } else { call() };
        reason.map_or(status, |reason| counted(process, reason, memcpy.bytes(), status))
    }
}

/// A refused call has moved nothing, whatever its numbers say.
#[inline]
fn counted(process: &Process, reason: Reason, bytes: usize, status: Status) -> Status {
    process.tally.add_passed(reason, if status == SUCCESS { bytes } else { 0 });
    status
}

/// # Safety
/// As for the driver's call.
#[inline(never)]
unsafe fn stage(process: &Process, memcpy: &Memcpy, stream: Stream) -> Result<(), Reason> {
    // SAFETY: the caller's promise.
    let staged = contain(|| unsafe {
        start_tracing(stream);
        let started = Instant::now();
        interposition::try_stage(memcpy, stream.0).map(|()| started.elapsed())
    });
    process.tally.add_taken(memcpy.bytes(), staged.ok_or(Reason::StagingFailed)??);
    Ok(())
}

/// # Safety
/// The driver may be asked about the stream.
unsafe fn start_tracing(stream: Stream) {
    // SAFETY: the caller's promise.
    if process::is_tracing() && unsafe { interposition::start_tracing(stream.0) } {
        process::current().note_recording();
    }
}

/// # Safety
/// As for [`copy`].
pub(crate) unsafe fn queue(work: Work<'_>, stream: Stream, call: impl Fn() -> Status) -> Status {
    // SAFETY: the caller's promise.
    around(&call, |call| unsafe {
        start_tracing(stream);
        interposition::trace_work(work, stream.0, call);
    })
}

/// # Safety
/// As for [`copy`].
pub(crate) unsafe fn launch(function: usize, stream: Stream, call: impl Fn() -> Status) -> Status {
    // SAFETY: the caller's promise.
    unsafe { queue(Work::Kernel { function, demangle }, stream, call) }
}

pub(crate) fn wait(name: &str, call: impl Fn() -> Status) -> Status {
    around(&call, |call| interposition::trace_wait(name, || _ = call()))
}

pub(crate) fn end_context(end: ContextEnd, call: impl Fn() -> Status) -> Status {
    // SAFETY: each of the driver's functions that destroy a context has a wrapper.
    around(&call, |call| unsafe { interposition::around_context_end(end, || _ = call()) })
}

/// Lets `body` make the call and learn whether it succeeded. It is made even if `body` panics first.
fn around(call: &dyn Fn() -> Status, body: impl FnOnce(&dyn Fn() -> bool)) -> Status {
    let status = Cell::new(None);
    contain(|| {
        body(&|| {
            status.set(Some(call()));
            status.get() == Some(SUCCESS)
        })
    });
    status.get().unwrap_or_else(call)
}

/// Keeps a panic from reaching the program, and the program from cancelling the thread meanwhile.
fn contain<R>(body: impl FnOnce() -> R) -> Option<R> {
    unsafe extern "C" {
        fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
    }
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    let mut state = 0;
    // SAFETY: it writes one integer.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state) };
    let outcome = process::holding_locks(|| catch_unwind(AssertUnwindSafe(body)));
    // SAFETY: likewise.
    unsafe { pthread_setcancelstate(state, &mut 0) };
    outcome.ok()
}
