//! What belongs to the process rather than to a device: the workers, the progress thread and the
//! default budget for pinned memory.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Once};

use parking_lot::Mutex;

use super::progress::ProgressThread;
use super::slots::pinned_budget;
use super::workers::WorkerPool;
use crate::host::limits;
use crate::host::process::{self, ProcessId};
use crate::memory::PinnedBudget;

static RUNTIME: Mutex<Option<Arc<Runtime>>> = Mutex::new(None);

pub(crate) struct Runtime {
    pub(super) process: ProcessId,
    /// By NUMA node.
    worker_pools: Mutex<BTreeMap<Option<usize>, Arc<WorkerPool>>>,
    pub(super) progress: Arc<ProgressThread>,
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
                progress: Arc::default(),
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
            let runtime = RUNTIME.try_lock().and_then(|runtime| runtime.clone());
            if let Some(runtime) = runtime.filter(|runtime| runtime.process.is_current()) {
                runtime.progress.stop();
            }
        }
        static ADDED: Once = Once::new();
        ADDED.call_once(|| process::at_exit(stop));
    }
}
