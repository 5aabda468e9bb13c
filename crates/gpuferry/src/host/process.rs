//! The process's forks and its exit.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Once};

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

/// The last part of the name that the program was started by.
pub(crate) fn program_name() -> String {
    let program = std::env::args_os().next().map(PathBuf::from).unwrap_or_default();
    program.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

pub(crate) fn is_main_thread() -> bool {
    // SAFETY: it takes nothing, and only returns a number. glibc has no `gettid` before 2.30.
    u32::try_from(unsafe { libc::syscall(libc::SYS_gettid) }) == Ok(std::process::id())
}

/// The forking thread calls the first before each fork, and then one of the others in each process.
/// The last may do only what is safe after a fork.
pub(crate) fn around_fork([before, in_parent, in_child]: [extern "C" fn(); 3]) {
    // SAFETY: it only notes the functions, which are part of this program.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

/// Whether the kernel leaves a parent on its pinned pages when it forks.
pub(crate) fn fork_keeps_pinned_pages() -> bool {
    static KEEPS: LazyLock<bool> = LazyLock::new(|| {
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease");
        release.is_ok_and(|release| keeps_pinned_pages(&release))
    });
    *KEEPS
}

/// Linux does since 5.9, and for all kinds of huge pages since 5.12. gVisor calls itself 4.4, and under
/// WSL2 it is Windows that pins.
fn keeps_pinned_pages(release: &str) -> bool {
    let numbers = release.trim().split(['.', '-']).map_while(|number| number.parse::<u32>().ok());
    numbers.ge([5, 12]) && !release.to_lowercase().contains("microsoft")
}

/// Handlers run in the reverse order of these calls, unless the process is killed or aborts.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: it only notes the function, which is part of this program.
    unsafe { libc::atexit(handler) };
}

#[cfg(test)]
mod tests {
    use super::keeps_pinned_pages;

    #[test]
    fn only_recent_native_kernels_are_trusted_with_pinned_pages() {
        assert!(["5.15.0-91-generic\n", "6.1.0", "5.12"].into_iter().all(keeps_pinned_pages));
        let others = ["4.4.0", "5.4.0-200-generic", "6.6.87.2-microsoft-standard-WSL2", ""];
        assert!(!others.into_iter().any(keeps_pinned_pages));
    }
}
