//! The process's forks and its exit.

use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::{Error, Result};

/// The number of forks that led to this process.
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// The process in which something was made. A forked child has none of its threads, nor its driver.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ProcessId(usize);

impl Default for ProcessId {
    fn default() -> Self {
        static WATCH: Once = Once::new();
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        // SAFETY: the handler only counts, which is safe after a fork.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(FORKS.load(Ordering::Relaxed))
    }
}

impl ProcessId {
    #[inline]
    pub(crate) fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        if self.is_current() { Ok(()) } else { Err(Error::Forked {}) }
    }
}

pub(crate) fn is_main_thread() -> bool {
    // SAFETY: it takes nothing, and only returns a number.
    u32::try_from(unsafe { libc::gettid() }) == Ok(std::process::id())
}

/// The forking thread calls the first before each fork, and then one of the others in each process.
/// The last may do only what is safe after a fork.
pub(crate) fn around_fork([before, in_parent, in_child]: [extern "C" fn(); 3]) {
    // SAFETY: it only notes the functions, which are part of this program.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

/// Handlers run in the reverse order of these calls, unless the process is killed or aborts.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: it only notes the function, which is part of this program.
    unsafe { libc::atexit(handler) };
}
