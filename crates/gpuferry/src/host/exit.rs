//! Work at the process's exit.

/// Handlers run in the reverse order of these calls, unless the process is killed or aborts.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: it only notes the function, which is part of this program.
    unsafe { libc::atexit(handler) };
}
