//! A backend stream that orders its operations against those of other streams.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::fence::{Fence, Timeline};
use super::preemption::Preemption;
use super::proof::wait_or_abort;
use super::tracker::Use;
use crate::backend::{
    Backend, SharedBackend, StreamHandle, StreamKey, StreamTraits, callback, check_same_device,
};
use crate::error::{Error, Result};

/// Whether a copy overtakes others, or makes way for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    Urgent,
    Bulk,
}

impl Urgency {
    pub(crate) fn of(stream: StreamTraits) -> Self {
        if stream.priority < 0 { Self::Urgent } else { Self::Bulk }
    }
}

/// How long a wait that can't fail outlasts a capture, during which the driver refuses it.
const LONGEST_CAPTURE: Duration = Duration::from_secs(60);

pub(crate) struct Queue {
    handle: StreamHandle,
    timeline: Arc<Timeline>,
    /// Whether the handle is ours to destroy.
    owned: bool,
    traits: StreamTraits,
    /// The one thread on which the handle means this stream, if there is only one.
    thread: Option<ThreadId>,
    urgency: Urgency,
    preemption: Mutex<Option<Preemption>>,
}

impl Queue {
    /// A non-blocking stream for gpuferry's own work.
    pub(crate) fn internal(backend: &SharedBackend, name: &str) -> Result<Self> {
        Self::new(backend, name, StreamTraits::default(), Urgency::Bulk)
    }

    pub(crate) fn new(
        backend: &SharedBackend,
        name: &str,
        traits: StreamTraits,
        urgency: Urgency,
    ) -> Result<Self> {
        callback::forbid()?;
        let mut queue =
            Self::borrowed(backend, backend.create_stream(name, traits)?, traits, urgency);
        queue.owned = true;
        Ok(queue)
    }

    /// The handle stays live for as long as the queue.
    pub(crate) fn borrowed(
        backend: &SharedBackend,
        handle: StreamHandle,
        traits: StreamTraits,
        urgency: Urgency,
    ) -> Self {
        if urgency == Urgency::Urgent {
            backend.urgent_streams().fetch_add(1, Ordering::Relaxed);
        }
        Self {
            handle,
            timeline: Timeline::new(backend.clone()),
            owned: false,
            traits,
            thread: (handle == StreamHandle::PER_THREAD).then(|| std::thread::current().id()),
            urgency,
            preemption: Mutex::new(None),
        }
    }

    pub(crate) fn traits(&self) -> StreamTraits {
        self.traits
    }

    pub(crate) fn urgency(&self) -> Urgency {
        self.urgency
    }

    pub(crate) fn backend(&self) -> &SharedBackend {
        &self.timeline.backend
    }

    pub(crate) fn handle(&self) -> StreamHandle {
        self.handle
    }

    /// The handle, if the calling code may use it.
    pub(crate) fn enter(&self) -> Result<StreamHandle> {
        callback::forbid()?;
        if !self.is_on_its_thread() {
            return Err(Error::WrongThread {});
        }
        if self.is_captured() {
            return Err(Error::StreamCaptured {});
        }
        Ok(self.handle)
    }

    pub(crate) fn is_on_its_thread(&self) -> bool {
        self.thread.is_none_or(|owner| owner == std::thread::current().id())
    }

    fn is_captured(&self) -> bool {
        !self.owned && self.backend().is_captured(self.handle)
    }

    pub(crate) fn key(&self) -> StreamKey {
        (self.handle, self.thread)
    }

    /// Queues an operation after what it depends on, and tracks it.
    /// After an error, nothing of the operation is still running.
    pub(crate) fn submit(
        &self,
        uses: &[Use<'_>],
        operation: impl FnOnce(&dyn Backend, StreamHandle) -> Result<()>,
    ) -> Result<Fence> {
        self.wait_for_dependencies(uses)?;
        operation(self.backend().as_ref(), self.handle).inspect_err(|_| drop(self.drain()))?;
        self.track(uses)
    }

    /// Notes that work which was queued after `wait_for_dependencies` has these uses.
    /// After an error, none of it is still running.
    pub(crate) fn track(&self, uses: &[Use<'_>]) -> Result<Fence> {
        let fence = self.timeline.record(self.handle).inspect_err(|_| drop(self.drain()))?;
        for used in uses {
            used.record(&fence);
        }
        Ok(fence)
    }

    /// The point after this queue's work so far, and after what `uses` depend on. It is for work
    /// that goes on elsewhere, so the uses are not tracked.
    pub(crate) fn fence_after(&self, uses: &[Use<'_>]) -> Result<Fence> {
        self.wait_for_dependencies(uses)?;
        // The driver lets an untimed event pass the legacy stream's work.
        if self.traits.blocking { self.record_timed() } else { self.timeline.record(self.handle) }
    }

    pub(crate) fn record_timed(&self) -> Result<Fence> {
        let stream = self.enter()?;
        self.timeline.record_timed(|event| self.backend().record_event(event, stream))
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

    /// Whether a copy over the link needs preemption points, as there are urgent streams.
    pub(crate) fn is_preemptible(&self, urgency: Urgency) -> bool {
        urgency == Urgency::Bulk && self.backend().urgent_streams().load(Ordering::Relaxed) > 0
    }

    /// Within an operation, has `queue` queue a copy of `bytes` in slices, with those points between.
    /// `bytes` is not zero.
    pub(crate) fn queue_preemptible(
        &self,
        bytes: usize,
        queue: impl FnMut(Range<usize>, StreamHandle) -> Result<()>,
    ) -> Result<()> {
        let mut preemption = self.preemption.lock();
        let preemption = match &mut *preemption {
            Some(preemption) => preemption,
            none => none.insert(Preemption::new(self.backend(), self.traits.blocking)?),
        };
        preemption.queue_slices(self.handle, bytes, queue)
    }

    pub(crate) fn wait_for_dependencies(&self, uses: &[Use<'_>]) -> Result<Vec<Fence>> {
        self.enter()?;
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
        self.enter()?;
        let issued = self.timeline.issued();
        self.backend().synchronize_stream(self.handle)?;
        self.timeline.complete_up_to(issued);
        Ok(())
    }

    /// Like `synchronize`, but the work has ended even when this returns an error.
    pub(crate) fn drain(&self) -> Result<()> {
        let mut refused_at = None;
        wait_or_abort(|| {
            loop {
                match self.synchronize() {
                    // The capture may have begun between the question and the wait.
                    Err(Error::StreamCaptured {} | Error::Driver { .. })
                        if !self.owned
                            && refused_at.get_or_insert_with(Instant::now).elapsed()
                                < LONGEST_CAPTURE =>
                    {
                        std::thread::sleep(Duration::from_millis(1));
                    }
                    waited => return waited,
                }
            }
        })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.urgency == Urgency::Urgent {
            self.backend().urgent_streams().fetch_sub(1, Ordering::Relaxed);
        }
        if self.owned {
            let (backend, handle) = (self.backend().clone(), self.handle);
            callback::release(move || backend.destroy_stream(handle));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{Access, cpu};
    use crate::order::{Region, Tracker};

    #[test]
    fn a_blocking_call_settles_what_it_waited_for() {
        let backend = cpu::open(Default::default());
        let (writer, reader) =
            ["writer", "reader"].map(|name| Queue::internal(&backend, name).unwrap()).into();
        let region = Region { tracker: &Tracker::new(backend), address: 0, bytes: 1 };
        let written = writer.submit(&[region.used(Access::Write)], |_, _| Ok(())).unwrap();
        reader.run(&[region.used(Access::Read)], |_, _| Ok(())).unwrap();
        assert!(written.is_known_complete());
    }
}
