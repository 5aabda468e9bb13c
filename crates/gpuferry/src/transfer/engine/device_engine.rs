//! One device's entry to the engine.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::Thread;

use parking_lot::Mutex;

use super::runtime::Runtime;
use super::scheduler::Scheduler;
use super::workers::MOST_THREADS;
use crate::backend::{SharedBackend, callback};
use crate::error::Result;
use crate::host::backoff::Backoff;
use crate::info::DeviceKind;
use crate::memory::PinnedBudget;
use crate::order::Queue;

/// Dropping it waits for its jobs.
pub(crate) struct Engine {
    pub(super) scheduler: Arc<Scheduler>,
    runtime: Arc<Runtime>,
    /// Once that watches the scheduler.
    progress_thread: Mutex<Option<Thread>>,
    is_gpu: bool,
}

impl Engine {
    /// The thread that polls is one of the `workers`. `kernels` must never wait for a user's work.
    pub(crate) fn new(
        backend: &SharedBackend,
        workers: usize,
        budget: Arc<PinnedBudget>,
        kernels: Arc<Queue>,
    ) -> Result<Arc<Self>> {
        let (runtime, info) = (Runtime::current(), backend.info());
        let (pool, threads) = (runtime.worker_pool(info.numa_node), workers.min(MOST_THREADS + 1));
        Ok(Arc::new(Self {
            scheduler: Arc::new(Scheduler::new(backend, pool, threads, budget, kernels)?),
            runtime,
            progress_thread: Mutex::new(None),
            is_gpu: info.kind == DeviceKind::Cuda,
        }))
    }

    pub(crate) fn workers(&self) -> usize {
        self.scheduler.threads
    }

    /// Those that a copy of `bytes` should use, given how many cores are free.
    #[inline]
    pub(crate) fn free_workers(&self, bytes: usize) -> usize {
        self.scheduler.workers.busy_cores.usable(self.workers(), bytes)
    }

    /// Whether its slots would take much of the last-level cache.
    #[inline]
    pub(crate) fn cache_is_small(&self) -> bool {
        self.scheduler.slot_allocator.traits.cache_is_small
    }

    /// The bytes of its pinned slots, and how often pinning or a thread was refused.
    pub(crate) fn usage(&self) -> (usize, usize) {
        let Scheduler { slot_allocator, refusals, .. } = &*self.scheduler;
        (slot_allocator.pinned_bytes(), refusals.load(Ordering::Relaxed))
    }

    /// Advances the jobs, and copies one portion if `has_time`. Returns whether it did anything.
    pub(crate) fn assist(&self, has_time: bool) -> bool {
        self.scheduler.assist(has_time)
    }

    /// Works until the jobs that were started in the background so far have ended.
    pub(crate) fn wait_for_background_jobs(&self) {
        if self.check_process().is_ok() {
            wait_for_background_jobs(&self.scheduler);
        }
    }

    /// The same for those whose futures have been dropped, which then release their operands.
    pub(crate) fn wait_for_abandoned_jobs(&self) {
        if self.check_process().is_ok() {
            let jobs = &self.scheduler.background;
            for number in jobs.abandoned() {
                assist_until(&self.scheduler, || jobs.has_ended(number));
            }
        }
    }

    /// Unpins the idle slots.
    pub(crate) fn trim(&self) {
        if self.check_process().is_ok() {
            self.scheduler.trim();
        }
    }

    /// In a forked child, its locks may be held for good.
    pub(super) fn check_process(&self) -> Result<()> {
        self.runtime.process.check()
    }

    /// A race that the progress thread came upon counts as reported only once a caller has it.
    #[cold]
    pub(super) fn note_reported_error(&self) {
        let kernels = &self.scheduler.kernels;
        let _ = kernels.backend().query_stream(kernels.handle());
    }

    /// It watches this device's jobs from now on.
    pub(super) fn progress_thread(&self) -> Result<Thread> {
        self.check_process()?;
        let mut known = self.progress_thread.lock();
        if let Some(thread) = &*known {
            return Ok(thread.clone());
        }
        Runtime::pause_progress_at_fork();
        if self.is_gpu {
            Runtime::stop_progress_at_exit();
        }
        Ok(known.insert(self.runtime.progress.watch(&self.scheduler)?).clone())
    }
}

fn wait_for_background_jobs(scheduler: &Scheduler) {
    let count = scheduler.background.begun();
    assist_until(scheduler, || scheduler.background.have_ended(count));
}

fn assist_until(scheduler: &Scheduler, is_done: impl Fn() -> bool) {
    let mut backoff = Backoff::new();
    while !is_done() {
        backoff.pause_unless(scheduler.assist(true));
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.progress_thread.get_mut().is_some() && self.check_process().is_ok() {
            let (scheduler, runtime) = (self.scheduler.clone(), self.runtime.clone());
            callback::tear_down(move || {
                wait_for_background_jobs(&scheduler);
                runtime.progress.unwatch(&scheduler);
            });
        }
    }
}
