//! Puts the device's times on the host's clock.
//!
//! The driver gives only the time between two events, as an `f32`. So each event is measured from a
//! recent anchor: an event on an idle stream, which passes between its recording and the host's seeing it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::backend::{EventHandle, SharedBackend, StreamHandle, StreamTraits, callback};
use crate::error::Result;

const BETWEEN_ANCHORS: Duration = Duration::from_millis(200);
/// The one that is seen soonest after its passing sets the clock.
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

    /// The next one, which has been seen to pass just now.
    fn followed_by(&self, stamp: Stamp, recorded: Instant) -> Result<Self> {
        let seen = Instant::now();
        // The device's clock knows if the event was held up, and the host's corrects its drift.
        Ok(Self { passed: self.time_of(&stamp)?.clamp(recorded, seen), stamp })
    }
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
        let mut anchor = pass().map(|(stamp, _)| Anchor { stamp, passed: Instant::now() })?;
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
    use crate::backend::cpu;

    #[test]
    fn an_anchor_corrects_drift_and_ignores_its_own_delay() {
        let stamps = Stamps::new(cpu::open(Default::default()));
        let pass =
            || stamps.record(StreamHandle::LEGACY).inspect(|stamp| stamp.wait().unwrap()).unwrap();
        let second = Duration::from_secs(1);
        for passed in [Instant::now() - second, Instant::now() + second] {
            let (drifted, recorded) = (Anchor { stamp: pass(), passed }, Instant::now());
            let next = drifted.followed_by(pass(), recorded).unwrap();
            assert!((recorded..=Instant::now()).contains(&next.passed));
        }
        let (recorded, right) =
            (Instant::now() - second, Anchor { passed: Instant::now(), stamp: pass() });
        assert!(right.followed_by(pass(), recorded).unwrap().passed >= right.passed);
    }
}
