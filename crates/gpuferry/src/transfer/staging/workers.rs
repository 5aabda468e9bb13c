//! The threads that copy pieces. They start on first need and sleep when idle.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::engine::Engine;
use crate::host::process::ProcessId;
use crate::host::{backoff, numa};

/// Long enough to see the next slot arrive, which is sooner than a sleeper could wake.
const LINGER: Duration = Duration::from_micros(300);

pub(super) struct Workers {
    engine: Arc<Engine>,
    numa_node: Option<usize>,
    closing: Arc<AtomicBool>,
    process: ProcessId,
    /// In the order of their seats.
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Workers {
    pub(super) fn new(engine: Arc<Engine>, numa_node: Option<usize>) -> Self {
        Self {
            engine,
            numa_node,
            closing: Arc::default(),
            process: ProcessId::default(),
            threads: Mutex::default(),
        }
    }

    /// If the system refuses a thread, the waiting threads do its share, and this returns false.
    pub(super) fn start(&self, wanted: usize) -> bool {
        let mut threads = self.threads.lock();
        for seat in threads.len()..wanted {
            let (engine, closing, node) =
                (self.engine.clone(), self.closing.clone(), self.numa_node);
            let run = move || {
                numa::settle_thread(node, engine.board.seats());
                serve(&engine, seat, &closing);
            };
            let builder = std::thread::Builder::new().name(format!("gpuferry-{seat}"));
            #[cfg(test)]
            let builder = builder.stack_size(super::tests::WORKER_STACK.get());
            let Ok(thread) = builder.spawn(run) else { return false };
            threads.push(thread);
        }
        true
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return std::mem::forget(std::mem::take(self.threads.get_mut()));
        }
        self.closing.store(true, Ordering::SeqCst);
        self.engine.board.rouse(self.engine.board.seats());
        for thread in self.threads.get_mut().drain(..) {
            let _ = thread.join();
        }
    }
}

fn serve(engine: &Engine, seat: usize, closing: &AtomicBool) {
    // The first worker stays up while there are jobs, in case their owners are away.
    let on_watch = || seat == 0 && engine.stand_in();
    let mut worked_at = Instant::now();
    loop {
        let seen = engine.board.news();
        if closing.load(Ordering::SeqCst) {
            return;
        }
        while let Some(batch) = engine.board.next_batch(seat + 1) {
            while batch.copy_piece() {
                on_watch();
            }
            worked_at = Instant::now();
        }
        while engine.board.news() == seen {
            if on_watch() || worked_at.elapsed() < LINGER {
                backoff::spin();
            } else {
                engine.board.sleep(seat, seen);
                worked_at = Instant::now();
                break;
            }
        }
    }
}
