//! Starts a device's recordings.

use super::Device;
use crate::backend::{StreamKind, callback};
use crate::error::Result;
use crate::host::limits;
use crate::order::Queue;
use crate::trace::record::Lane;
use crate::trace::{Machine, Recording};

impl Device {
    /// Records each copy, launch and wait that goes through this device or its clones, on any
    /// thread. Recordings may overlap. See [`trace`](crate::trace).
    ///
    /// A device's first recording measures its link, and waits for the GPU's pending work. That
    /// takes a few tenths of a second, and for that time up to 256 MiB each of device, pinned and
    /// ordinary memory.
    pub fn start_trace(&self, name: impl Into<String>) -> Result<Recording> {
        callback::forbid()?;
        let mut known = self.shared.link.lock();
        let link = known.take().map_or_else(|| self.measure_link(), Ok)?;
        let machine = Machine {
            name: self.info().name.clone(),
            kind: self.info().kind,
            copy_engines: self.info().copy_engines,
            workers: self.workers(),
            cores: limits::cores(),
            link: known.insert(link).clone(),
        };
        Recording::start(&self.shared.recorder, name.into(), machine)
    }

    pub(crate) fn lane(&self, name: &str, queue: &Queue) -> Lane {
        let kind = StreamKind::of(queue.handle(), queue.traits());
        Lane { recorder: self.shared.recorder.clone(), name: name.into(), kind }
    }
}
