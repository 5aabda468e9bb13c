//! A device's recordings, and the spans whose events have yet to pass.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use super::clock::{Anchor, Clock, Stamp, Stamps};
use super::span_buffer::{Entry, Snapshot, SpanBuffer};
use crate::backend::{SharedBackend, callback};
use crate::error::Result;
use crate::host::backoff::BusyMutex;

/// Up to this many spans are left for the recording's end, where reading them costs the work nothing.
const LEAST_READ_EARLY: usize = 2048;
const READ_AT_ONCE: usize = 64;
/// Each holds two events.
const MOST_PENDING: usize = 32_768;

pub(crate) struct Recorder {
    is_on: AtomicBool,
    pub(super) stamps: Arc<Stamps>,
    numbers: AtomicU64,
    /// Never held across a call that may wait for a stream.
    state: BusyMutex<State>,
}

#[derive(Default)]
struct State {
    buffers: BTreeMap<u64, SpanBuffer>,
    /// There is one while there are buffers.
    clock: Option<Clock>,
    pending: VecDeque<Pending>,
}

/// Work on a stream. Its entry has yet to get its times.
pub(super) struct Pending {
    pub(super) entry: Entry,
    pub(super) anchor: Arc<Anchor>,
    pub(super) start: Option<Stamp>,
    pub(super) end: Arc<Stamp>,
}

impl Recorder {
    pub(crate) fn new(backend: SharedBackend) -> Arc<Self> {
        Arc::new(Self {
            is_on: AtomicBool::new(false),
            stamps: Stamps::new(backend),
            numbers: AtomicU64::new(0),
            state: BusyMutex::default(),
        })
    }

    /// It is off for a callback, which a driver call under the lock may be waiting for.
    #[inline]
    pub(super) fn is_on(&self) -> bool {
        self.is_on.load(Ordering::Relaxed) && callback::forbid().is_ok()
    }

    /// One that no buffer or run has had.
    pub(crate) fn next_number(&self) -> u64 {
        self.numbers.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn add_buffer(&self, max_spans: usize) -> Result<u64> {
        let is_first = self.state.lock().clock.is_none();
        let (clock, number) =
            (is_first.then(|| Clock::new(&self.stamps)).transpose()?, self.next_number());
        let mut state = self.state.lock();
        state.clock = state.clock.take().or(clock);
        if state.clock.is_none() {
            // The other recording has ended meanwhile.
            drop(state);
            return self.add_buffer(max_spans);
        }
        state.buffers.insert(number, SpanBuffer::new(max_spans));
        self.is_on.store(true, Ordering::Relaxed);
        Ok(number)
    }

    pub(super) fn limit_buffer(&self, buffer: u64, max_spans: usize) {
        self.state.lock().buffers.entry(buffer).and_modify(|buffer| buffer.limit(max_spans));
    }

    pub(super) fn remove_buffer(&self, buffer: u64) {
        let mut state = self.state.lock();
        state.buffers.remove(&buffer);
        if state.buffers.is_empty() {
            self.is_on.store(false, Ordering::Relaxed);
            *state = State::default();
        }
    }

    /// The events at the ends of a buffer's work that may still be queued.
    pub(super) fn pending_ends(&self, buffer: u64) -> Vec<Arc<Stamp>> {
        self.state.lock().pending_for(buffer).map(|pending| pending.end.clone()).collect()
    }

    pub(super) fn read_pending(&self) {
        // Other threads get the lock in between.
        let batches = self.state.lock().pending.len().div_ceil(READ_AT_ONCE);
        (0..batches).for_each(|_| self.state.lock().read(READ_AT_ONCE));
    }

    pub(super) fn copy_buffer(&self, buffer: u64) -> Snapshot {
        self.read_pending();
        let state = self.state.lock();
        state.buffers[&buffer].snapshot(state.pending_for(buffer).count())
    }

    /// `None` once the last recording has ended.
    pub(super) fn anchor(&self) -> Option<Arc<Anchor>> {
        self.state.lock().clock.as_mut()?.anchor().ok()
    }

    pub(super) fn file(&self, entry: Entry) {
        self.state.lock().file(entry);
    }

    /// Takes work on a stream, or just when it was queued if it could not be timed. The thread has
    /// been busy with it from `since`.
    pub(super) fn hold(&self, work: Result<Pending, Instant>, since: Instant) {
        let mut state = self.state.lock();
        if state.pending.len() >= LEAST_READ_EARLY {
            state.read(2);
        }
        match work {
            Ok(mut pending) if state.clock.is_some() && state.pending.len() < MOST_PENDING => {
                pending.entry.overhead += since.elapsed();
                state.pending.push_back(pending);
            }
            Ok(Pending { entry: Entry { queued, .. }, .. }) | Err(queued) => state.lose(queued),
        }
    }
}

impl State {
    fn pending_for(&self, buffer: u64) -> impl Iterator<Item = &Pending> {
        self.pending
            .iter()
            .filter(move |pending| self.buffers[&buffer].covers(pending.entry.queued))
    }

    /// Looks at the `count` oldest. Those that still run go to the back, so that a stalled stream
    /// doesn't keep the others' events.
    fn read(&mut self, count: usize) {
        for _ in 0..count.min(self.pending.len()) {
            let Some(mut pending) = self.pending.pop_front() else { return };
            match pending.end.query() {
                Ok(false) => self.pending.push_back(pending),
                Ok(true) if pending.read_times().is_ok() => self.file(pending.entry),
                _ => self.lose(pending.entry.queued),
            }
        }
    }

    fn file(&mut self, entry: Entry) {
        let entry = Arc::new(entry);
        let buffers = self.buffers.values_mut().filter(|buffer| buffer.covers(entry.queued));
        buffers.for_each(|buffer| buffer.push(entry.clone()));
    }

    fn lose(&mut self, queued: Instant) {
        self.buffers
            .values_mut()
            .for_each(|buffer| buffer.dropped += usize::from(buffer.covers(queued)));
    }
}

impl Pending {
    fn read_times(&mut self) -> Result<()> {
        let Self { entry, anchor, start, end } = self;
        let end = anchor.time_of(end)?;
        let start =
            start.as_ref().map_or(Ok(entry.queued.min(end)), |start| anchor.time_of(start))?;
        // The clock may be a few microseconds early, but no work starts before it is queued.
        let early = entry.queued.saturating_duration_since(start);
        entry.time = start + early..end + early;
        Ok(())
    }
}
