//! A device, with its pools and its scheduler.
#![deny(unsafe_code)]

#[allow(unsafe_code, reason = "it declares unsafe functions, and has no unsafe block")]
mod allocate;
mod builder;
mod checks;
mod link;
mod panics;
mod selector;
mod trace_file;
mod tracing;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

pub use self::builder::DeviceBuilder;
pub(crate) use self::panics::CallbackPanics;
pub use self::selector::DeviceSelector;
use crate::backend::{SharedBackend, callback, cuda};
use crate::error::{Error, Result};
use crate::info::DeviceInfo;
use crate::memory::{Deferred, DevicePool, PinnedPool};
use crate::order::{Fence, Queue, ReleaseKind, SpareQueues, Timeline};
use crate::trace::SpanKind;
use crate::trace::record::{Recorder, StreamTag};
use crate::transfer::Resources;
use crate::transfer::engine::Engine;

/// An open GPU, or the CPU device. Clones share its pools and its staging slots. The workers
/// belong to the process.
///
/// Those of [`Device::cuda`] last as long as the process. Any others are torn down with the last
/// device, stream, buffer or future that uses them, and that one drop may wait for queued work.
#[derive(Clone)]
pub struct Device {
    pub(crate) shared: Arc<Shared>,
    fallback_reason: Option<Arc<Error>>,
}

pub(crate) struct Shared {
    pub(crate) backend: SharedBackend,
    pub(crate) engine: Arc<Engine>,
    pub(crate) spare_queues: SpareQueues,
    pub(crate) memory: Arc<DevicePool>,
    pub(crate) pinned: Arc<PinnedPool>,
    pub(crate) callback_panics: Arc<CallbackPanics>,
    pub(crate) deferred: Deferred,
    /// Of the events that follow all work on the device.
    timeline: Arc<Timeline>,
    /// Zeroes new buffers and repacks tiles. It goes ahead of users' kernels, and never waits for their work.
    high_priority: Arc<Queue>,
    pub(crate) recorder: Arc<Recorder>,
    trace_file_entry: OnceLock<Option<trace_file::Entry>>,
}

/// How much memory a [`Device`] holds. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// Device memory in buffers and pipelines, and in dropped buffers that have yet to be released.
    pub device_in_use: usize,
    /// The limit on the sum of `pinned_in_use`, `pinned_idle` and `staging_reserved`. Devices that
    /// were opened without a budget of their own share one.
    pub pinned_budget: usize,
    /// Pinned memory in live [`PinnedBuffer`](crate::PinnedBuffer)s, and registered memory of yours.
    pub pinned_in_use: usize,
    /// Pinned memory that is kept for reuse, and dropped [`Registered`](crate::Registered) buffers.
    pub pinned_idle: usize,
    /// The part of the budget that is set aside for staging.
    pub staging_reserved: usize,
    /// The part of that which is pinned now.
    pub staging_pinned: usize,
    /// How often staging was refused pinned memory or a thread, and went on more slowly without.
    pub staging_refusals: usize,
}

impl Device {
    /// Opens the device that `GPUFERRY_DEVICE` names: `auto`, `cpu` or an ordinal.
    ///
    /// With `auto`, or without the variable, that is GPU 0. If there is no usable GPU it is the CPU
    /// device, and [`fallback_reason`](Self::fallback_reason) says why. `GPUFERRY_CHECK=1` and
    /// `GPUFERRY_SHUFFLE` choose the CPU device too: see [`DeviceBuilder::check_races`].
    pub fn auto() -> Result<Self> {
        DeviceSelector::from_env()?.resolve(Self::builder().checks()?, Self::cuda, Self::cpu)
    }

    /// Opens a GPU, and never falls back. Every call with one ordinal shares one set of pools,
    /// which last as long as the process.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        static OPEN: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());
        Self::count()?;
        let mut open = OPEN.lock();
        if let Some(device) = open.get(&ordinal) {
            return Ok(device.clone());
        }
        let device = Self::builder().open(DeviceSelector::Cuda(ordinal))?;
        Ok(open.entry(ordinal).or_insert(device).clone())
    }

    /// Makes a CPU device, which runs streams on threads and closures as kernels.
    /// Each is a device of its own.
    pub fn cpu() -> Result<Self> {
        Self::builder().open(DeviceSelector::Cpu)
    }

    /// Opens a device with settings of your own.
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder::default()
    }

    /// Describes each visible GPU, in the order of their ordinals, even one that is
    /// [busy or full](DeviceInfo::unavailable_reason).
    /// If there is none, [`Error::NoGpu`] says why.
    pub fn list() -> Result<Vec<DeviceInfo>> {
        (0..Self::count()?).map(cuda::describe).collect()
    }

    /// The number of visible GPUs. Unlike [`list`](Self::list), it opens none of them.
    /// If there is none, [`Error::NoGpu`] says why.
    pub fn count() -> Result<usize> {
        callback::forbid()?;
        cuda::device_count()
    }

    /// What this device is and can do.
    pub fn info(&self) -> &DeviceInfo {
        self.shared.backend.info()
    }

    /// Why an automatic choice settled for the CPU device, if it did.
    pub fn fallback_reason(&self) -> Option<&Error> {
        self.fallback_reason.as_deref()
    }

    /// The most threads that copy for one staged transfer.
    pub fn workers(&self) -> usize {
        self.shared.engine.workers()
    }

    /// The bytes of device memory that no process or pool holds.
    pub fn free_memory(&self) -> Result<usize> {
        callback::forbid()?;
        self.shared.backend.free_memory()
    }

    /// Waits for all work on the device, that of other libraries in this process too, and for the
    /// copies of this device's futures.
    pub fn synchronize(&self) -> Result<()> {
        callback::forbid()?;
        let waiting = self.shared.recorder.time_thread(SpanKind::HostWait, "synchronize");
        self.shared.engine.wait_for_background_jobs();
        self.shared.backend.synchronize()?;
        drop(waiting);
        self.after_wait()?;
        self.shared.callback_panics.report(|_| true)
    }

    #[inline]
    pub(crate) fn resources<'a>(&'a self, tag: &'a StreamTag) -> Resources<'a> {
        Resources { engine: &self.shared.engine, memory: &self.shared.memory, tag }
    }

    /// See [`record`](Self::record).
    pub(crate) fn fence_after_all(&self) -> Result<Fence> {
        callback::forbid()?;
        let Shared { backend, timeline, high_priority, .. } = &*self.shared;
        timeline.record_timed(|event| {
            if backend.record_after_all(event)? {
                return Ok(());
            }
            backend.synchronize().and_then(|()| backend.record_event(event, high_priority.handle()))
        })
    }

    /// Waits for the copies that hold users' buffers, and drops those that nobody wants.
    fn flush_user_buffers(&self) -> Result<()> {
        self.shared.engine.wait_for_abandoned_jobs();
        self.shared.memory.flush_user_buffers()
    }

    /// Releases what a wait has shown to be unused. No lock may be held.
    pub(crate) fn after_wait(&self) -> Result<()> {
        self.shared.memory.release_user_buffers();
        self.shared.backend.finish_frees()
    }

    /// How much memory this device holds now.
    pub fn memory_stats(&self) -> MemoryStats {
        let Shared { engine, memory, pinned, .. } = &*self.shared;
        let (pinned_in_use, pinned_idle) = pinned.usage();
        let (staging_pinned, staging_refusals) = engine.usage();
        MemoryStats {
            device_in_use: memory.bytes_in_use(),
            pinned_budget: pinned.budget.limit(),
            pinned_in_use,
            pinned_idle,
            staging_reserved: pinned.budget.staging_reserve(),
            staging_pinned,
            staging_refusals,
        }
    }

    /// Gives idle device memory, idle pinned memory and idle staging slots back to the system.
    /// It waits for the copies of futures, and the driver may wait for the whole device.
    pub fn trim(&self) -> Result<()> {
        callback::forbid()?;
        self.shared.engine.wait_for_background_jobs();
        let trimmed = self.flush_user_buffers().and(self.shared.memory.trim());
        self.shared.pinned.trim();
        // These are the registered buffers, which may hold pinned ones in turn.
        self.shared.memory.release_user_buffers();
        self.shared.pinned.trim();
        self.shared.engine.trim();
        trimmed
    }
}

/// A user's buffer may own a device buffer, and so keep alive the pool that keeps it.
impl Drop for Shared {
    fn drop(&mut self) {
        let (engine, memory) = (self.engine.clone(), self.memory.clone());
        callback::tear_down(move || {
            engine.wait_for_background_jobs();
            let _ = memory.flush_user_buffers();
            let _ = memory.releases.flush(&[ReleaseKind::SharedMemory]);
            // An event may keep the engine, and its drop must not have to unpin.
            engine.trim();
        });
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(self.info()).finish()
    }
}

/// The name, and after a fallback the reason for it.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.info().name)?;
        self.fallback_reason().map_or(Ok(()), |reason| write!(f, " ({reason})"))
    }
}
