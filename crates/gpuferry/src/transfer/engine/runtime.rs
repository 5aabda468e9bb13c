//! What belongs to the process rather than to a device: the workers, the progress thread and the
//! default budget for pinned memory.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, Once};

use parking_lot::Mutex;

use super::progress::{Pause, ProgressThread};
use super::slots::pinned_budget;
use super::workers::WorkerPool;
use crate::host::process::{self, ProcessId};
use crate::host::{fork_guard, limits};
use crate::memory::PinnedBudget;

static RUNTIME: Mutex<Option<Arc<Runtime>>> = Mutex::new(None);

pub(crate) struct Runtime {
    pub(super) process: ProcessId,
    /// By NUMA node.
    worker_pools: Mutex<BTreeMap<Option<usize>, Arc<WorkerPool>>>,
    pub(super) progress: &'static ProgressThread,
    pub(crate) pinned_budget: Arc<PinnedBudget>,
}

impl Runtime {
    /// A forked child has none of its parent's threads, so it gets a new one.
    pub(crate) fn current() -> Arc<Self> {
        let mut runtime = RUNTIME.lock();
        std::mem::forget(runtime.take_if(|runtime| !runtime.process.is_current()));
        let new = || {
            Arc::new(Self {
                process: ProcessId::default(),
                worker_pools: Mutex::default(),
                progress: Box::leak(Box::default()),
                pinned_budget: pinned_budget(limits::memory() / 4),
            })
        };
        runtime.get_or_insert_with(new).clone()
    }

    pub(super) fn worker_pool(&self, numa_node: Option<usize>) -> Arc<WorkerPool> {
        let mut pools = self.worker_pools.lock();
        pools.entry(numa_node).or_insert_with(|| WorkerPool::new(numa_node)).clone()
    }

    /// The driver may not be called while it shuts down. Its exit handlers run after those that are
    /// added later, so this is called once a GPU is open.
    pub(super) fn stop_progress_at_exit() {
        extern "C" fn stop() {
            progress_thread().inspect(|progress| progress.stop());
        }
        static ADDED: Once = Once::new();
        ADDED.call_once(|| process::at_exit(stop));
    }

    /// A program can't know when the progress thread is in a call, and its child would find that
    /// call's locks held for good.
    pub(super) fn pause_progress_at_fork() {
        thread_local!(static PAUSE: Cell<Option<Pause>> = const { Cell::new(None) });
        extern "C" fn pause() {
            let _ =
                PAUSE.try_with(|held| held.set(progress_thread().and_then(ProgressThread::pause)));
        }
        extern "C" fn resume() {
            drop(PAUSE.try_with(Cell::take));
        }
        extern "C" fn forget() {
            std::mem::forget(PAUSE.try_with(Cell::take));
        }
        static ADDED: Once = Once::new();
        // A poll may start threads, pin or unpin, so it has to end before a fork deals with those.
        fork_guard::watch_forks();
        ADDED.call_once(|| process::around_fork([pause, resume, forget]));
    }
}

/// This process's, for a handler, which must not wait for a lock that a fork may have left held.
fn progress_thread() -> Option<&'static ProgressThread> {
    let runtime = RUNTIME.try_lock()?;
    runtime.as_ref().filter(|runtime| runtime.process.is_current()).map(|runtime| runtime.progress)
}
