//! Puts the device's times on the host's clock.
//!
//! The driver gives only the time between two events, as an `f32`. So each event is measured from a
//! recent anchor: an event on an idle stream, which the device passes as soon as it is recorded.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::backend::{EventHandle, SharedBackend, StreamHandle, StreamTraits, callback};
use crate::error::Result;

const BETWEEN_ANCHORS: Duration = Duration::from_millis(200);
/// The most that two quartz clocks drift apart, as a share of the time.
const DRIFT: f64 = 2e-4;
/// The first events on a stream are slow to arrive.
const FIRST_ANCHORS: usize = 4;

/// Timed events that are idle.
pub(super) struct Stamps {
    backend: SharedBackend,
    spare: Mutex<Vec<EventHandle>>,
}

/// A timed event that has been recorded.
pub(super) struct Stamp {
    event: EventHandle,
    stamps: Arc<Stamps>,
}

impl Stamps {
    pub(super) fn new(backend: SharedBackend) -> Arc<Self> {
        Arc::new(Self { backend, spare: Mutex::default() })
    }

    pub(super) fn record(self: &Arc<Self>, stream: StreamHandle) -> Result<Stamp> {
        let spare = self.spare.lock().pop();
        let event = spare.map_or_else(|| self.backend.create_event(true), Ok)?;
        let stamp = Stamp { event, stamps: self.clone() };
        callback::observe(|| self.backend.record_event(event, stream)).map(|()| stamp)
    }
}

impl Drop for Stamps {
    fn drop(&mut self) {
        let (backend, events) = (self.backend.clone(), std::mem::take(self.spare.get_mut()));
        callback::release(move || {
            events.into_iter().for_each(|event| backend.destroy_event(event))
        });
    }
}

impl Stamp {
    pub(super) fn query(&self) -> Result<bool> {
        callback::observe(|| self.stamps.backend.query_event(self.event))
    }

    pub(super) fn wait(&self) -> Result<()> {
        callback::observe(|| self.stamps.backend.synchronize_event(self.event))
    }
}

impl Drop for Stamp {
    fn drop(&mut self) {
        self.stamps.spare.lock().push(self.event);
    }
}

/// An event that has passed, and when.
pub(super) struct Anchor {
    stamp: Stamp,
    passed: Instant,
}

impl Anchor {
    /// When an event passed that was recorded after this one had.
    pub(super) fn time_of(&self, later: &Stamp) -> Result<Instant> {
        Ok(self.passed + self.stamp.stamps.backend.elapsed(self.stamp.event, later.event)?)
    }

    fn followed_by(&self, stamp: Stamp, recorded: Instant) -> Result<Self> {
        let passed = reckon(self.passed, self.time_of(&stamp)?, recorded);
        Ok(Self { stamp, passed })
    }
}

/// A new anchor passed when it was recorded, unless the device's clock says later by more than it
/// can have drifted. Then the event was held up.
fn reckon(last: Instant, by_device: Instant, recorded: Instant) -> Instant {
    recorded.max(by_device - (by_device - last).mul_f64(DRIFT))
}

pub(super) struct Clock {
    stream: IdleStream,
    anchor: Arc<Anchor>,
    /// The next anchor, and when it was recorded. Nobody waits for it, as the driver may have put
    /// its stream in line behind a busy one.
    next: Option<(Stamp, Instant)>,
}

struct IdleStream(StreamHandle, Arc<Stamps>);

impl Clock {
    pub(super) fn new(stamps: &Arc<Stamps>) -> Result<Self> {
        let handle = stamps.backend.create_stream("clock", StreamTraits::default())?;
        let stream = IdleStream(handle, stamps.clone());
        let pass = || stream.mark().and_then(|marked| marked.0.wait().map(|()| marked));
        let mut anchor = pass().map(|(stamp, passed)| Anchor { stamp, passed })?;
        for _ in 1..FIRST_ANCHORS {
            let (stamp, recorded) = pass()?;
            anchor = anchor.followed_by(stamp, recorded)?;
        }
        Ok(Self { stream, anchor: Arc::new(anchor), next: None })
    }

    /// The anchor for events that are recorded from now on.
    pub(super) fn anchor(&mut self) -> Result<Arc<Anchor>> {
        if self.next.is_none() && self.anchor.passed.elapsed() > BETWEEN_ANCHORS {
            let next = self.next.insert(self.stream.mark()?);
            // After a long pause the old anchor is too far off, so a prompt one is worth a moment.
            crate::host::backoff::poll(Duration::from_micros(30), || {
                next.0.query().unwrap_or(true)
            });
        }
        if let Some((stamp, recorded)) = self.next.take_if(|next| next.0.query().unwrap_or(true)) {
            self.anchor = Arc::new(self.anchor.followed_by(stamp, recorded)?);
        }
        Ok(self.anchor.clone())
    }
}

impl IdleStream {
    fn mark(&self) -> Result<(Stamp, Instant)> {
        let recorded = Instant::now();
        Ok((self.1.record(self.0)?, recorded))
    }
}

impl Drop for IdleStream {
    fn drop(&mut self) {
        let (backend, handle) = (self.1.backend.clone(), self.0);
        callback::release(move || backend.destroy_stream(handle));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_anchor_corrects_drift_but_not_for_its_own_delay() {
        let (last, micros) = (Instant::now(), Duration::from_micros);
        let recorded = last + micros(1_000_000);
        for by_device in [recorded - micros(50), recorded + micros(50)] {
            assert_eq!(reckon(last, by_device, recorded), recorded);
        }
        let held_up = reckon(last, recorded + micros(5000), recorded) - recorded;
        assert!((micros(4790)..micros(4810)).contains(&held_up));
    }
}
