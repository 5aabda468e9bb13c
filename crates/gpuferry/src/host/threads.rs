//! Starts threads within a program that doesn't expect them.

use std::cell::Cell;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use super::backoff;
use super::fork_guard::ForkGuard;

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
    let started = spawn_with_signals(name, run);
    // SAFETY: it only reads the set.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut()) };
    started
}

/// For a thread that runs the program's code.
///
/// A fork waits while the thread starts or ends. The standard library holds a lock at those times,
/// and no new thread would ever run in a child that found it held.
pub(crate) fn spawn_with_signals(
    name: String,
    run: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    // It is dropped after the standard library's last step.
    thread_local!(static ENDING: Cell<Option<ForkGuard>> = const { Cell::new(None) });
    let starting = ForkGuard::without_waiting();
    std::thread::Builder::new().name(name).spawn(move || {
        drop(starting);
        run();
        ENDING.set(Some(ForkGuard::new()));
    })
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
