//! Removes temporary files when a signal ends the command.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, Once, PoisonError, mpsc};

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

static TEMPORARY: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// The files to remove. While this is held, a signal waits.
pub fn temporary_files() -> MutexGuard<'static, Vec<PathBuf>> {
    static WATCH: Once = Once::new();
    WATCH.call_once(|| {
        // The thread takes the signals over itself, so they keep their effect if it can't start.
        let (ready, is_ready) = mpsc::channel::<()>();
        let _ = std::thread::Builder::new().name("signals".into()).spawn(move || {
            let signals = Signals::new(
                [SIGHUP, SIGINT, SIGQUIT, SIGTERM]
                    .into_iter()
                    .filter(|&signal| !is_ignored(signal)),
            );
            drop(ready);
            if let Some(signal) = signals.ok().and_then(|mut signals| signals.forever().next()) {
                let files = temporary_files();
                remove(&files);
                let _ = signal_hook::low_level::emulate_default_handler(signal);
            }
        });
        let _ = is_ready.recv();
    });
    TEMPORARY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For a process that is about to end, and can't wait for the list.
pub fn remove_temporary_files_now() {
    if let Ok(files) = TEMPORARY.try_lock() {
        remove(&files);
    }
}

fn remove(files: &[PathBuf]) {
    files.iter().for_each(|file| drop(std::fs::remove_file(file)));
}

/// As `nohup` arranges it.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
