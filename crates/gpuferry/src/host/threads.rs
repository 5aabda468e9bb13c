//! Starts threads within a program that doesn't expect them.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use super::backoff;

/// A thread gets these for what it does itself.
const OWN_SIGNALS: [i32; 7] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGSYS,
    libc::SIGPROF,
];

/// The thread takes none of the process's signals. Otherwise one that the program blocks later, to
/// wait for it, would arrive here and end the process.
pub(crate) fn spawn(
    name: String,
    run: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    // SAFETY: zeros are a valid set, and the calls only read and write the two sets.
    let before = unsafe {
        let (mut blocked, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut blocked);
        OWN_SIGNALS.into_iter().for_each(|signal| _ = libc::sigdelset(&mut blocked, signal));
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
        before
    };
    let started = std::thread::Builder::new().name(name).spawn(run);
    // SAFETY: it only reads the set.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut()) };
    started
}

/// Runs `work` on each part, on as many of `threads` as can be started. This one is among them.
pub(crate) fn share_out<T>(
    parts: impl Iterator<Item = T> + Send,
    threads: usize,
    work: impl Fn(T) + Sync,
) {
    let parts = parking_lot::Mutex::new(parts);
    let next_part = || parts.lock().next();
    let work_through = || std::iter::from_fn(next_part).for_each(&work);
    std::thread::scope(|scope| {
        for _ in 1..threads {
            // The others take over the share of a thread that fails to start.
            let _ = std::thread::Builder::new().spawn_scoped(scope, work_through);
        }
        work_through();
    });
}

/// Whether a new thread can be waited for. While a library's constructor runs, a new one waits for
/// the dynamic loader's lock. Only the first call in that time takes long.
pub(crate) fn new_ones_run() -> bool {
    static IS_AWAITED: AtomicBool = AtomicBool::new(false);
    if IS_AWAITED.swap(true, Ordering::Relaxed) {
        return false;
    }
    let arrive = || IS_AWAITED.store(false, Ordering::Relaxed);
    spawn("gpuferry-probe".into(), arrive).inspect_err(|_| arrive()).is_ok()
        && backoff::poll(Duration::from_secs(1), || !IS_AWAITED.load(Ordering::Relaxed))
}
