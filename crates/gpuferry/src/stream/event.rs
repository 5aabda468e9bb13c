//! Timed points in a stream's work.
#![forbid(unsafe_code)]

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Stream;
use super::future::{EventFuture, watch};
use crate::backend::{callback, check_same_device};
use crate::device::Device;
use crate::error::Result;
use crate::order::Fence;
use crate::trace::SpanKind;
use crate::trace::record::Recorder;
use crate::transfer::engine::Engine;

/// A longer wait with a timeout sleeps between its queries, for a hundredth of its time so far.
const LONGEST_SPIN: Duration = Duration::from_millis(5);

/// A point in a stream's work, and the time at which the device passes it.
///
/// It comes from [`Stream::record`] or [`Device::record`], so there is none that was never recorded.
/// It can be awaited, by value or by reference.
pub struct Event {
    fence: Fence,
    engine: Arc<Engine>,
    recorder: Arc<Recorder>,
}

impl Stream {
    /// Marks the point after everything that is queued on this stream so far.
    pub fn record(&self) -> Result<Event> {
        self.queue.record_timed().map(|fence| Event::new(&self.device, fence))
    }

    /// Holds this stream's later work back until `event` is complete. The host doesn't wait.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        check_same_device(self.queue.backend(), event.fence.backend(), "event")?;
        self.queue.backend().wait_event(self.queue.enter()?, event.fence.event())
    }
}

impl Device {
    /// Marks the point after everything that is queued on the device so far, by other libraries in
    /// this process too. It shows when memory that they used on unknown streams is free.
    ///
    /// With a driver before CUDA 12.5, and on the CPU device, the call waits for that point. Like
    /// [`synchronize`](Self::synchronize), it spoils any graph capture that is in progress.
    pub fn record(&self) -> Result<Event> {
        self.fence_after_all().map(|fence| Event::new(self, fence))
    }
}

impl Event {
    pub(super) fn new(device: &Device, fence: Fence) -> Self {
        Self {
            fence,
            engine: device.shared.engine.clone(),
            recorder: device.shared.recorder.clone(),
        }
    }

    /// Whether the work before this point has ended. It doesn't wait.
    pub fn is_complete(&self) -> Result<bool> {
        callback::forbid()?;
        self.fence.backend().query_event(self.fence.event())
    }

    /// Waits for the work before this point.
    pub fn synchronize(&self) -> Result<()> {
        callback::forbid()?;
        let _waiting = self.recorder.time_thread(SpanKind::HostWait, "event");
        self.fence.backend().synchronize_event(self.fence.event())
    }

    /// Waits for that work for at most `timeout`, and returns whether it has ended.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<bool> {
        callback::forbid()?;
        let _waiting = self.recorder.time_thread(SpanKind::HostWait, "event");
        let started = Instant::now();
        while !self.fence.backend().query_event(self.fence.event())? {
            match started.elapsed() {
                waited if waited >= timeout => return Ok(false),
                waited if waited < LONGEST_SPIN => std::thread::yield_now(),
                waited => std::thread::sleep((waited / 100).min(LONGEST_SPIN)),
            }
        }
        Ok(true)
    }

    /// The `CUevent`, for another library to wait on. It is live until this event is dropped.
    pub fn as_raw(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.fence.event().0)
    }

    /// Waits for both events, and gives the device's time between them, or zero if `earlier` was
    /// passed later. A GPU's resolution is about half a microsecond.
    pub fn elapsed_since(&self, earlier: &Self) -> Result<Duration> {
        check_same_device(self.fence.backend(), earlier.fence.backend(), "event")?;
        earlier.synchronize()?;
        self.synchronize()?;
        self.fence.backend().elapsed(earlier.fence.event(), self.fence.event())
    }
}

impl IntoFuture for &Event {
    type Output = Result<()>;
    type IntoFuture = EventFuture;

    fn into_future(self) -> EventFuture {
        EventFuture(watch(&self.engine, Some(&self.fence)))
    }
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = EventFuture;

    fn into_future(self) -> EventFuture {
        (&self).into_future()
    }
}

/// Dropping it doesn't wait.
// The fence releases the event. This stays because the released API has it.
impl Drop for Event {
    fn drop(&mut self) {}
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({:#x})", self.fence.event().0)
    }
}
