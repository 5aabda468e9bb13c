//! This process's settings and counts, and what it reports at its exit.

use std::cell::Cell;
use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{LazyLock, OnceLock};

use gpuferry::interposition::{self, Settings, Summary, Tally};

static SETTINGS: LazyLock<Settings> = LazyLock::new(Settings::from_env);
static PROCESS: OnceLock<Process> = OnceLock::new();

thread_local!(static MAY_HOLD_LOCKS: Cell<bool> = const { Cell::new(false) });

pub(crate) struct Process {
    pub(crate) settings: &'static Settings,
    pub(crate) tally: &'static Tally,
    prints_counts: bool,
    recordings: AtomicI64,
}

#[inline]
pub(crate) fn is_tracing() -> bool {
    SETTINGS.trace.is_some()
}

/// A signal's handler may call `exit` in the middle of `body`. A report would then wait forever, for a lock
/// of ours or of malloc's.
pub(crate) fn holding_locks<R>(body: impl FnOnce() -> R) -> R {
    let before = MAY_HOLD_LOCKS.replace(true);
    let value = body();
    MAY_HOLD_LOCKS.set(before);
    value
}

pub(crate) fn has_used_cuda() -> bool {
    PROCESS.get().is_some()
}

/// It is first called within a copy or a launch. The driver has added its exit handlers by then, so
/// ours runs before those.
#[inline]
pub(crate) fn current() -> &'static Process {
    PROCESS.get_or_init(|| {
        // The standard library is this library's own, so the program's panics are not affected.
        std::panic::set_hook(Box::new(|_| {}));
        // SAFETY: the calls only note the functions. A preloaded library is never unloaded.
        unsafe {
            libc::atexit(at_exit);
            libc::pthread_atfork(None, None, Some(in_forked_child));
        }
        // A process may outlive the command, or run as another user. It then speaks for itself.
        let shared = match &SETTINGS.summary {
            Summary::Shared(path) => File::options().read(true).write(true).open(path).ok(),
            _ => None,
        };
        let shared = shared.and_then(|file| Tally::shared(&file).ok());
        let prints_counts = shared.is_none() && SETTINGS.summary != Summary::Dropped;
        let tally = shared.unwrap_or_else(|| Box::leak(Box::default()));
        Process { settings: &SETTINGS, tally, prints_counts, recordings: AtomicI64::new(0) }
    })
}

impl Process {
    pub(crate) fn note_recording(&self) {
        self.recordings.fetch_add(1, Ordering::Relaxed);
        self.tally.add_recordings(1);
    }

    fn report(&self) {
        let recordings = self.recordings.load(Ordering::Relaxed);
        if let Some(path) = self.settings.own_trace().filter(|_| recordings > 0) {
            // SAFETY: each of the driver's functions that destroy a context has a wrapper.
            match unsafe { interposition::finish_traces() }.save(path) {
                Ok(()) => self.tally.add_recordings(-recordings),
                // The command says so itself.
                Err(_) if !self.prints_counts && self.settings.summary != Summary::Dropped => {}
                Err(error) => print(format!("gpuferry: no trace was saved: {error}\n")),
            }
        }
        let counts = self.tally.counts();
        if self.prints_counts && !counts.is_empty() {
            print(format!("{counts}\n"));
        }
    }
}

/// A closed pipe must not change how the process ends, so this takes the signal that it causes.
fn print(text: String) {
    // SAFETY: zeros are an empty set and no time, and the calls only read and write those.
    unsafe {
        let (mut pipe, mut before, at_once) = std::mem::zeroed();
        libc::sigaddset(&mut pipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &pipe, &mut before);
        if std::io::stderr().write_all(text.as_bytes()).is_err() {
            libc::sigtimedwait(&pipe, std::ptr::null_mut(), &at_once);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
    }
}

extern "C" fn at_exit() {
    if !MAY_HOLD_LOCKS.get() {
        let _ = std::panic::catch_unwind(|| PROCESS.get().map(Process::report));
    }
}

/// The child reports only what it does itself.
extern "C" fn in_forked_child() {
    let Some(process) = PROCESS.get() else { return };
    process.recordings.store(0, Ordering::Relaxed);
    if process.prints_counts {
        process.tally.clear();
    }
}
