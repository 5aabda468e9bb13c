//! Points in a stream's work.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::proof::wait_or_abort;
use crate::backend::{EventHandle, SharedBackend, StreamHandle, callback};
use crate::error::Result;

/// One stream's identity and progress. It outlives the stream while fences refer to it.
pub(crate) struct Timeline {
    pub(super) backend: SharedBackend,
    /// The number of the last fence. Held while recording, so that numbers follow the stream's order.
    issued: Mutex<u64>,
    /// Fences up to this number are known to be complete.
    completed: AtomicU64,
    /// Never held across a driver call, since a callback may drop a fence.
    spare_events: Mutex<Vec<EventHandle>>,
}

impl Timeline {
    pub(crate) fn new(backend: SharedBackend) -> Arc<Self> {
        Arc::new(Self {
            backend,
            issued: Mutex::new(0),
            completed: AtomicU64::new(0),
            spare_events: Mutex::default(),
        })
    }

    pub(super) fn record(self: &Arc<Self>, stream: StreamHandle) -> Result<Fence> {
        let spare = self.spare_events.lock().pop();
        let event = spare.map_or_else(|| self.backend.create_event(false), Ok)?;
        self.add(event, false, |event| self.backend.record_event(event, stream))
    }

    /// A fence whose event tells the time. `record` puts it after all earlier ones of this timeline.
    pub(crate) fn record_timed(
        self: &Arc<Self>,
        record: impl FnOnce(EventHandle) -> Result<()>,
    ) -> Result<Fence> {
        self.add(self.backend.create_event(true)?, true, record)
    }

    fn add(
        self: &Arc<Self>,
        event: EventHandle,
        is_timed: bool,
        record: impl FnOnce(EventHandle) -> Result<()>,
    ) -> Result<Fence> {
        let mut point = Point { timeline: self.clone(), number: 0, event, is_timed };
        let mut issued = self.issued.lock();
        record(event)?;
        *issued += 1;
        point.number = *issued;
        Ok(Fence(Arc::new(point)))
    }

    pub(super) fn issued(&self) -> u64 {
        *self.issued.lock()
    }

    pub(super) fn complete_up_to(&self, number: u64) {
        self.completed.fetch_max(number, Ordering::AcqRel);
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        let (backend, events) = (self.backend.clone(), std::mem::take(self.spare_events.get_mut()));
        callback::release(move || {
            events.into_iter().for_each(|event| backend.destroy_event(event))
        });
    }
}

/// Complete once everything queued on its stream before it has ended.
#[derive(Clone)]
pub(crate) struct Fence(Arc<Point>);

struct Point {
    timeline: Arc<Timeline>,
    number: u64,
    event: EventHandle,
    is_timed: bool,
}

impl Fence {
    pub(crate) fn event(&self) -> EventHandle {
        self.0.event
    }

    pub(crate) fn backend(&self) -> &SharedBackend {
        &self.0.timeline.backend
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

    /// Whether the work is proved to have ended, in success or not. It is for housekeeping.
    pub(super) fn has_ended(&self) -> bool {
        self.is_known_complete()
            || self
                .0
                .timeline
                .backend
                .peek_event(self.0.event)
                .unwrap_or_else(|error| error.is_device_lost())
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
            Err(_) => Some(wait_or_abort(|| self.wait())),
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

impl PartialEq for Fence {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Fence {}

impl Drop for Point {
    fn drop(&mut self) {
        if self.is_timed {
            let (backend, event) = (self.timeline.backend.clone(), self.event);
            callback::release(move || backend.destroy_event(event));
        } else {
            self.timeline.spare_events.lock().push(self.event);
        }
    }
}
