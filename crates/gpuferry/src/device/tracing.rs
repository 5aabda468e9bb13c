//! Starts a device's recordings.

use super::Device;
use crate::backend::{StreamKind, callback};
use crate::error::Result;
use crate::host::limits;
use crate::order::Queue;
use crate::trace::record::StreamTag;
use crate::trace::{Machine, Recording, SpanKind};

impl Device {
    /// Records each copy, launch and wait that goes through this device or its clones, on any
    /// thread. Recordings may overlap. See [`trace`](crate::trace).
    ///
    /// It may wait for the GPU's pending work. The process's first recording on a GPU also measures the
    /// link, which takes a few tenths of a second, and meanwhile up to 256 MiB each of device memory,
    /// pageable memory, and pinned memory outside this device's budget.
    pub fn start_trace(&self, name: impl Into<String>) -> Result<Recording> {
        self.start_recording(name.into(), false)
    }

    pub(crate) fn start_recording(&self, name: String, interposed: bool) -> Result<Recording> {
        callback::forbid()?;
        let machine = Machine {
            device_name: self.info().name.clone(),
            device_kind: self.info().kind,
            copy_engines: self.info().copy_engines,
            workers: self.workers(),
            cores: limits::cores(),
            link: self.link()?,
            interposed,
        };
        Recording::start(&self.shared.recorder, name, machine)
    }

    /// Calls `body`, and shows that time under `name` in any recording of this device. A verdict can
    /// then say what the time between the copies went to.
    pub fn trace_call<R>(&self, name: &str, body: impl FnOnce() -> R) -> R {
        let _timer = self.shared.recorder.time_thread(SpanKind::Closure, name);
        body()
    }

    pub(crate) fn tag(&self, name: &str, queue: &Queue) -> StreamTag {
        let kind = StreamKind::of(queue.handle(), queue.traits());
        StreamTag { recorder: self.shared.recorder.clone(), name: name.into(), kind }
    }
}
