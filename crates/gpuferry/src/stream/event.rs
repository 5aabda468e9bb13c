//! Timed points in a stream's work.
#![forbid(unsafe_code)]

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Stream;
use crate::backend::{EventHandle, SharedBackend, callback, check_same_device};
use crate::device::Device;
use crate::error::Result;
use crate::trace::SpanKind;
use crate::trace::record::Recorder;

/// A longer wait with a timeout sleeps between its queries, for a hundredth of its time so far.
const LONGEST_SPIN: Duration = Duration::from_millis(5);

/// A point in a stream's work, and the time at which the device passes it.
///
/// It comes from [`Stream::record`] or [`Device::record`], so there is none that was never recorded.
pub struct Event {
    handle: EventHandle,
    backend: SharedBackend,
    recorder: Arc<Recorder>,
}

impl Stream {
    /// Marks the point after everything that is queued on this stream so far.
    pub fn record(&self) -> Result<Event> {
        let stream = self.queue.enter()?;
        let event = Event::unrecorded(&self.device)?;
        event.backend.record_event(event.handle, stream)?;
        Ok(event)
    }

    /// Holds this stream's later work back until `event` is complete. The host doesn't wait.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        check_same_device(self.queue.backend(), &event.backend, "event")?;
        event.backend.wait_event(self.queue.enter()?, event.handle)
    }
}

impl Device {
    /// Marks the point after everything that is queued on the device so far, by other libraries in
    /// this process too. It shows when memory that they used on unknown streams is free.
    ///
    /// With a driver before CUDA 12.5, and on the CPU device, the call waits for that point. Like
    /// [`synchronize`](Self::synchronize), it spoils any graph capture that is in progress.
    pub fn record(&self) -> Result<Event> {
        callback::forbid()?;
        let event = Event::unrecorded(self)?;
        if !event.backend.record_after_all(event.handle)? {
            event.backend.synchronize()?;
            event.backend.record_event(event.handle, self.shared.high_priority.handle())?;
        }
        Ok(event)
    }
}

impl Event {
    fn unrecorded(device: &Device) -> Result<Self> {
        let (backend, recorder) = (device.shared.backend.clone(), device.shared.recorder.clone());
        Ok(Self { handle: backend.create_event(true)?, backend, recorder })
    }

    /// Whether the work before this point has ended. It doesn't wait.
    pub fn is_complete(&self) -> Result<bool> {
        callback::forbid()?;
        self.backend.query_event(self.handle)
    }

    /// Waits for the work before this point.
    pub fn synchronize(&self) -> Result<()> {
        callback::forbid()?;
        let _waiting = self.recorder.time_thread(SpanKind::HostWait, "event");
        self.backend.synchronize_event(self.handle)
    }

    /// Waits for that work for at most `timeout`, and returns whether it has ended.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<bool> {
        callback::forbid()?;
        let _waiting = self.recorder.time_thread(SpanKind::HostWait, "event");
        let started = Instant::now();
        while !self.backend.query_event(self.handle)? {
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
        std::ptr::with_exposed_provenance_mut(self.handle.0)
    }

    /// Waits for both events, and gives the device's time between them, or zero if `earlier` was
    /// passed later. A GPU's resolution is about half a microsecond.
    pub fn elapsed_since(&self, earlier: &Self) -> Result<Duration> {
        check_same_device(&self.backend, &earlier.backend, "event")?;
        earlier.synchronize()?;
        self.synchronize()?;
        self.backend.elapsed(earlier.handle, self.handle)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let (backend, handle) = (self.backend.clone(), self.handle);
        callback::release(move || backend.destroy_event(handle));
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({:#x})", self.handle.0)
    }
}
