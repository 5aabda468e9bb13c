//! A device's settings.

use std::sync::Arc;

use super::{Device, DeviceSelector, Shared, checks, trace_file};
use crate::backend::cpu::Checks;
use crate::backend::{SharedBackend, StreamTraits, callback, cpu, cuda};
use crate::error::{Error, Result};
use crate::host::limits;
use crate::memory::{DevicePool, PinnedBudget, PinnedPool};
use crate::order::{Queue, SpareQueues, Timeline, Urgency};
use crate::trace::record::Recorder;
use crate::transfer::engine::{self, Engine, Runtime};

/// Enough to fill a PCIe 5.0 link with the slowest server cores.
const MOST_WORKERS: usize = 14;

/// Opens a [`Device`] with pools of its own.
///
/// Buffers and kernels work with every `Device` of the same GPU.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceBuilder {
    workers: Option<usize>,
    pinned_budget: Option<usize>,
    check_races: Option<bool>,
    shuffle: Option<Option<u64>>,
}

impl DeviceBuilder {
    /// Caps the threads that copy for one staged transfer. There are never more than the process's
    /// affinity and CPU quota allow. By default there are at most 14, and a large host keeps a core
    /// in eight free.
    pub fn workers(mut self, most: usize) -> Self {
        self.workers = Some(most);
        self
    }

    /// Gives the device a budget of its own, of `bytes` of pinned memory. By default all devices share
    /// one of a quarter of the RAM that the process may use. Up to half of a budget, and at most
    /// 128 MiB for each device, is set aside for staging.
    pub fn pinned_budget(mut self, bytes: usize) -> Self {
        self.pinned_budget = Some(bytes);
        self
    }

    /// Makes the CPU device check for races, which `unsafe` launches and raw handles can cause.
    /// The default is `GPUFERRY_CHECK`, or else off. With this on, `Auto` opens the CPU device.
    ///
    /// If no wait orders two accesses to the same bytes, and one of them writes, the second doesn't
    /// run, and every later call returns [`Error::Race`]. That holds whether or not they
    /// overlap in time. If no call has returned the race by then, dropping the device panics.
    pub fn check_races(mut self, check: bool) -> Self {
        self.check_races = Some(check);
        self
    }

    /// Makes the CPU device run its operations one at a time, in a legal order that `seed` picks.
    /// The default is `GPUFERRY_SHUFFLE`, or else off. With a seed, `Auto` opens the CPU device.
    ///
    /// The same calls from one thread give the same order, unless the program or one operation
    /// stands still for half a second: then held work goes on, so that nothing hangs.
    pub fn shuffle(mut self, seed: Option<u64>) -> Self {
        self.shuffle = Some(seed);
        self
    }

    pub(super) fn checks(&self) -> Result<Checks> {
        let Checks { races, shuffle } = checks::from_env()?;
        Ok(Checks {
            races: self.check_races.unwrap_or(races),
            shuffle: self.shuffle.unwrap_or(shuffle),
        })
    }

    /// Opens a device. Pass [`DeviceSelector::from_env`] to choose as [`Device::auto`] does.
    pub fn open(&self, selector: DeviceSelector) -> Result<Device> {
        callback::forbid()?;
        if self.workers == Some(0) {
            return Err(Error::invalid("workers", "it is 0; use at least 1"));
        }
        if matches!(selector, DeviceSelector::Cuda(_))
            && (self.check_races == Some(true) || self.shuffle.flatten().is_some())
        {
            return Err(Error::Unsupported {
                what: "checking for races or shuffling",
                remedy: "open the CPU device",
            });
        }
        let checks = self.checks()?;
        // With more threads, their timing would decide the order of staging's calls.
        let workers = checks.shuffle.map(|_| 1).or(self.workers);
        let open_cpu = || Self { workers, ..self.clone() }.assemble(cpu::open(checks));
        let device =
            selector.resolve(checks, |ordinal| self.assemble(cuda::open(ordinal)?), open_cpu)?;
        let _ = device.shared.trace_file_entry.set(trace_file::add_device(&device)?);
        Ok(device)
    }

    pub(crate) fn worker_count(&self) -> usize {
        worker_count(limits::cores(), self.workers)
    }

    pub(crate) fn assemble(&self, backend: SharedBackend) -> Result<Device> {
        let budget = self
            .pinned_budget
            .map_or_else(|| Runtime::current().pinned_budget.clone(), engine::pinned_budget);
        self.assemble_with_budget(backend, budget)
    }

    pub(crate) fn assemble_with_budget(
        &self,
        backend: SharedBackend,
        budget: Arc<PinnedBudget>,
    ) -> Result<Device> {
        let workers = self.worker_count();
        let priority = backend.info().priority_range.as_ref().map_or(0, |range| *range.start());
        let ahead_of_kernels = StreamTraits { blocking: false, priority };
        let high_priority =
            Arc::new(Queue::new(&backend, "high priority", ahead_of_kernels, Urgency::Bulk)?);
        let shared = Shared {
            engine: Engine::new(&backend, workers, budget.clone(), high_priority.clone())?,
            pinned: Arc::new(PinnedPool::new(backend.clone(), budget, workers)),
            callback_panics: Arc::default(),
            deferred: Default::default(),
            timeline: Timeline::new(backend.clone()),
            spare_queues: SpareQueues::new(backend.clone()),
            memory: DevicePool::new(backend.clone()),
            high_priority,
            recorder: Recorder::new(backend.clone()),
            trace_file_entry: Default::default(),
            backend,
        };
        Ok(Device { shared: Arc::new(shared), fallback_reason: None })
    }
}

/// The free cores are for the user's thread and the driver's: with none, staging gets slower.
fn worker_count(cores: usize, cap: Option<usize>) -> usize {
    cap.map_or((cores - cores / 8).min(MOST_WORKERS), |cap| cap.min(cores))
}

#[cfg(test)]
mod tests {
    use super::worker_count;

    #[test]
    fn workers_never_outnumber_the_cores() {
        assert_eq!([1, 2, 8, 16, 128].map(|cores| worker_count(cores, None)), [1, 2, 7, 14, 14]);
        assert_eq!([2, 16].map(|cores| worker_count(cores, Some(4))), [2, 4]);
    }
}
