//! A backend stream that orders its operations against those of other streams.

use std::sync::Arc;

use super::fence::{Fence, Timeline};
use super::tracker::Use;
use crate::backend::{Backend, SharedBackend, StreamHandle, callback, check_same_device};
use crate::error::Result;

pub(crate) struct Queue {
    handle: StreamHandle,
    timeline: Arc<Timeline>,
}

impl Queue {
    pub(crate) fn new(backend: &SharedBackend) -> Result<Self> {
        callback::forbid()?;
        Ok(Self { handle: backend.create_stream()?, timeline: Timeline::new(backend.clone()) })
    }

    pub(crate) fn backend(&self) -> &SharedBackend {
        &self.timeline.backend
    }

    pub(crate) fn handle(&self) -> StreamHandle {
        self.handle
    }

    /// Queues an operation after what it depends on, and tracks it.
    /// After an error, nothing of the operation is still running.
    pub(crate) fn submit(
        &self,
        uses: &[Use<'_>],
        operation: impl FnOnce(&dyn Backend, StreamHandle) -> Result<()>,
    ) -> Result<Fence> {
        self.wait_for_dependencies(uses)?;
        let queued = operation(self.backend().as_ref(), self.handle)
            .and_then(|()| self.timeline.record(self.handle));
        let fence = queued.inspect_err(|_| drop(self.drain()))?;
        for used in uses {
            used.record(&fence);
        }
        Ok(fence)
    }

    /// Runs an operation after what it depends on. It has ended on return, so it needs no fence.
    pub(crate) fn run(
        &self,
        uses: &[Use<'_>],
        operation: impl FnOnce(&dyn Backend, StreamHandle) -> Result<()>,
    ) -> Result<()> {
        let dependencies = self.wait_for_dependencies(uses)?;
        let queued = operation(self.backend().as_ref(), self.handle);
        queued.and(self.drain())?;
        // Otherwise every later call would queue these waits again.
        dependencies.iter().for_each(Fence::note_complete);
        Ok(())
    }

    fn wait_for_dependencies(&self, uses: &[Use<'_>]) -> Result<Vec<Fence>> {
        callback::forbid()?;
        let mut fences = Vec::new();
        for used in uses {
            check_same_device(self.backend(), &used.region.tracker.backend, "buffer")?;
            used.dependencies(&mut fences);
        }
        fences.iter().try_for_each(|fence| self.wait(fence))?;
        Ok(fences)
    }

    /// Holds later work back until `fence` is complete. The host doesn't wait.
    fn wait(&self, fence: &Fence) -> Result<()> {
        if fence.is_on(&self.timeline) || fence.is_known_complete() {
            return Ok(());
        }
        self.backend().wait_event(self.handle, fence.event())
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        callback::forbid()?;
        let issued = self.timeline.issued();
        self.backend().synchronize_stream(self.handle)?;
        self.timeline.complete_up_to(issued);
        Ok(())
    }

    /// Like `synchronize`, but the work has ended even when this returns an error.
    pub(crate) fn drain(&self) -> Result<()> {
        super::insist(self.synchronize())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.backend().destroy_stream(self.handle);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{Access, cpu};
    use crate::order::{Region, Tracker};

    #[test]
    fn a_blocking_call_settles_what_it_waited_for() {
        let backend = cpu::open();
        let (writer, reader) = (Queue::new(&backend).unwrap(), Queue::new(&backend).unwrap());
        let region = Region { tracker: &Tracker::new(backend), address: 0, bytes: 1 };
        let written = writer.submit(&[region.used(Access::Write)], |_, _| Ok(())).unwrap();
        reader.run(&[region.used(Access::Read)], |_, _| Ok(())).unwrap();
        assert!(written.is_known_complete());
    }
}
