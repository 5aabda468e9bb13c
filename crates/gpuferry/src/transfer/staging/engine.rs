//! What the waiting threads and the workers share.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::board::Board;
use super::job::Job;
use super::ring::Ring;
use super::slots::Slots;
use crate::backend::SharedBackend;
use crate::error::Result;
use crate::host::backoff::BusyMutex;

/// About the time that the link takes for a slot.
const NEGLECT: Duration = Duration::from_micros(80);

pub(super) struct Engine {
    pub(super) ring: BusyMutex<Ring>,
    pub(super) board: Board,
    /// Mirrors [`Ring::is_busy`].
    busy: AtomicBool,
    epoch: Instant,
    /// When an owner last turned the ring, in microseconds from `epoch`.
    turned_at: AtomicU64,
}

impl Engine {
    pub(super) fn new(backend: &SharedBackend, slots: Slots, seats: usize) -> Result<Self> {
        Ok(Self {
            ring: BusyMutex::new(Ring::new(backend, slots)?),
            board: Board::new(seats),
            busy: AtomicBool::new(false),
            epoch: Instant::now(),
            turned_at: AtomicU64::new(0),
        })
    }

    pub(super) fn admit(&self, job: Arc<Job>) {
        let mut ring = self.ring.lock();
        ring.admit(job);
        self.turned_at.store(self.now(), Ordering::Relaxed);
        self.turn_locked(&mut ring);
    }

    /// Turns the ring for a job's owner. Returns whether there was anything to do.
    pub(super) fn turn(&self) -> bool {
        self.turned_at.store(self.now(), Ordering::Relaxed);
        self.ring.try_lock().is_some_and(|mut ring| self.turn_locked(&mut ring))
    }

    /// Turns the ring if its owners are away, as a pipeline's is while the user's closure runs.
    /// Returns whether there are jobs.
    pub(super) fn stand_in(&self) -> bool {
        let busy = self.busy.load(Ordering::Relaxed);
        if busy
            && self.now() > self.turned_at.load(Ordering::Relaxed) + NEGLECT.as_micros() as u64
            && let Some(mut ring) = self.ring.try_lock()
        {
            self.turn_locked(&mut ring);
        }
        busy
    }

    fn turn_locked(&self, ring: &mut Ring) -> bool {
        let progressed = ring.turn(&self.board);
        self.busy.store(ring.is_busy(), Ordering::Relaxed);
        progressed
    }

    fn now(&self) -> u64 {
        self.epoch.elapsed().as_micros() as u64
    }
}
