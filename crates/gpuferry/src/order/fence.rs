//! Points in a stream's work.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::backend::{EventHandle, SharedBackend, StreamHandle};
use crate::error::Result;

/// One stream's identity and progress. It outlives the stream while fences refer to it.
pub(super) struct Timeline {
    pub(super) backend: SharedBackend,
    /// Held while recording, so that fences are numbered in the stream's order.
    recorder: Mutex<Recorder>,
    /// Fences up to this number are known to be complete.
    completed: AtomicU64,
}

#[derive(Default)]
struct Recorder {
    issued: u64,
    spare_events: Vec<EventHandle>,
}

impl Timeline {
    pub(super) fn new(backend: SharedBackend) -> Arc<Self> {
        Arc::new(Self { backend, recorder: Mutex::default(), completed: AtomicU64::new(0) })
    }

    pub(super) fn record(self: &Arc<Self>, stream: StreamHandle) -> Result<Fence> {
        let mut recorder = self.recorder.lock();
        let event =
            recorder.spare_events.pop().map_or_else(|| self.backend.create_event(false), Ok)?;
        self.backend
            .record_event(event, stream)
            .inspect_err(|_| recorder.spare_events.push(event))?;
        recorder.issued += 1;
        Ok(Fence(Arc::new(Point { timeline: self.clone(), number: recorder.issued, event })))
    }

    pub(super) fn issued(&self) -> u64 {
        self.recorder.lock().issued
    }

    pub(super) fn complete_up_to(&self, number: u64) {
        self.completed.fetch_max(number, Ordering::AcqRel);
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        for &event in &self.recorder.lock().spare_events {
            self.backend.destroy_event(event);
        }
    }
}

/// Complete once everything queued on its stream before it has ended.
#[derive(Clone)]
pub(crate) struct Fence(Arc<Point>);

struct Point {
    timeline: Arc<Timeline>,
    number: u64,
    event: EventHandle,
}

impl Fence {
    pub(super) fn event(&self) -> EventHandle {
        self.0.event
    }

    pub(super) fn is_on(&self, timeline: &Arc<Timeline>) -> bool {
        Arc::ptr_eq(&self.0.timeline, timeline)
    }

    /// Its stream's identity, and its place among that stream's fences.
    pub(super) fn position(&self) -> (usize, u64) {
        (Arc::as_ptr(&self.0.timeline).addr(), self.0.number)
    }

    /// Whether this fence's completion implies that of `other`.
    pub(super) fn follows(&self, other: &Self) -> bool {
        self.is_on(&other.0.timeline) && self.0.number >= other.0.number
    }

    /// Doesn't ask the device.
    pub(super) fn is_known_complete(&self) -> bool {
        self.0.timeline.completed.load(Ordering::Acquire) >= self.0.number
    }

    pub(super) fn note_complete(&self) {
        self.0.timeline.complete_up_to(self.0.number);
    }

    pub(crate) fn query(&self) -> Result<bool> {
        if !self.is_known_complete() && self.0.timeline.backend.query_event(self.0.event)? {
            self.note_complete();
        }
        Ok(self.is_known_complete())
    }

    /// Whether the work is proved to have ended, in success or not.
    pub(super) fn has_ended(&self) -> bool {
        self.query().unwrap_or_else(|error| error.is_device_lost())
    }

    pub(crate) fn wait(&self) -> Result<()> {
        if !self.is_known_complete() {
            self.0.timeline.backend.synchronize_event(self.0.event)?;
            self.note_complete();
        }
        Ok(())
    }

    /// `None` while the work runs. After that it has ended, even if the outcome is an error.
    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        match self.query() {
            Ok(complete) => complete.then_some(Ok(())),
            Err(_) => Some(super::insist(self.wait())),
        }
    }

    /// Adds this to a set in which no fence implies another.
    pub(super) fn join(&self, set: &mut Vec<Self>) {
        if !set.iter().any(|member| member.follows(self)) {
            set.retain(|member| !self.follows(member));
            set.push(self.clone());
        }
    }
}

impl Drop for Point {
    fn drop(&mut self) {
        self.timeline.recorder.lock().spare_events.push(self.event);
    }
}
