//! Moves pageable memory through a ring of pinned slots.
//!
//! A [`Job`] is cut into slices, each of which takes one slot through a copy by the device and a
//! copy by the host. The host's copy is a batch of small pieces on the [`Board`], shared by all
//! workers. The device's copy is submitted by whichever thread turns the [`Ring`], which as a rule
//! is the one that waits for the job: a driver call takes 3 µs on a thread that keeps making them,
//! and over 15 when the workers take turns.
//!
//! A job is posted only when its dependencies have ended, so no slot ever waits for user work.
//! Locks are taken in the order ring, board.

mod board;
mod engine;
mod job;
mod ring;
mod slicing;
mod slots;
#[cfg(test)]
mod tests;
mod tuner;
mod workers;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use self::engine::Engine;
use self::job::Job;
use self::slicing::Slicing;
pub(crate) use self::slicing::Workload;
use self::slots::{Slots, Usage};
use self::workers::Workers;
#[cfg(doc)]
use self::{board::Board, ring::Ring};
use crate::backend::SharedBackend;
use crate::error::Result;
use crate::host::backoff::Backoff;
use crate::order::Urgency;
use crate::route::Refusals;
use crate::trace::record::Label;
use crate::transfer::RawCopy;

pub(crate) struct Stager {
    engine: Arc<Engine>,
    workers: Workers,
    slot_bytes: usize,
    reserved_bytes: usize,
    usage: Arc<Usage>,
}

/// The owner's hold on a job. Dropping it cancels what has not begun, and waits for the rest.
pub(crate) struct Ticket<'a> {
    job: Arc<Job>,
    threads_refused: bool,
    stager: &'a Stager,
}

impl Stager {
    /// The thread that waits for a copy is one of the `workers`.
    pub(crate) fn new(
        backend: &SharedBackend,
        workers: usize,
        pinned_budget: usize,
    ) -> Result<Self> {
        let slots = Slots::new(backend.clone(), pinned_budget);
        let (slot_bytes, reserved_bytes) = (slots.slot_bytes(), slots.reserved_bytes());
        let usage = slots.usage.clone();
        let engine = Arc::new(Engine::new(backend, slots, workers - 1)?);
        let workers = Workers::new(engine.clone(), backend.info().numa_node);
        Ok(Self { engine, workers, slot_bytes, reserved_bytes, usage })
    }

    pub(crate) fn workers(&self) -> usize {
        self.engine.board.seats() + 1
    }

    /// The part of the pinned budget that is set aside for slots.
    pub(crate) fn reserved_bytes(&self) -> usize {
        self.reserved_bytes
    }

    /// The bytes that are pinned, and how often pinning or a thread was refused.
    pub(crate) fn usage(&self) -> (usize, usize) {
        let Usage { pinned_slots, refusals } = &*self.usage;
        (pinned_slots.load(Ordering::Relaxed) * self.slot_bytes, refusals.load(Ordering::Relaxed))
    }

    /// Begins a copy of at least one byte. The owner calls `assist` or `wait` to see it through.
    ///
    /// # Safety
    /// Both ranges are valid, and nothing conflicts with the copy until the ticket says that it has
    /// ended or is dropped. The ticket is not leaked.
    pub(crate) unsafe fn post(
        &self,
        copy: RawCopy,
        pace: Workload,
        urgency: Urgency,
        label: Option<Box<Label>>,
    ) -> Ticket<'_> {
        let slicing = Slicing::new(&copy, pace, urgency, self.workers(), self.slot_bytes);
        // SAFETY: the caller's promise, and the ticket's drop waits for the job's end.
        let job = Arc::new(unsafe { Job::new(copy, slicing, label) });
        let mut ticket = Ticket { job: job.clone(), threads_refused: false, stager: self };
        self.engine.admit(job);
        ticket.threads_refused = !self.workers.start(slicing.helpers);
        self.usage.refusals.fetch_add(ticket.threads_refused.into(), Ordering::Relaxed);
        self.engine.board.rouse(slicing.helpers);
        ticket
    }

    /// Turns the ring, and copies one piece if `has_time`. Returns whether there was anything to do.
    pub(crate) fn assist(&self, has_time: bool) -> bool {
        self.engine.turn()
            || (has_time && self.engine.board.next_batch(0).is_some_and(|batch| batch.copy_piece()))
    }

    /// Unpins the idle slots.
    pub(crate) fn trim(&self) {
        // Dropped after the lock, since unpinning waits for the whole device.
        let idle = self.engine.ring.lock().slots.take_idle();
        drop(idle);
    }
}

impl Ticket<'_> {
    /// The copy has ended if this is an error too.
    pub(crate) fn has_ended(&self) -> Result<bool> {
        self.job.outcome().map_or(Ok(false), |outcome| outcome.clone().map(|_| true))
    }

    pub(crate) fn refusals(&self) -> Refusals {
        Refusals {
            pinning: matches!(self.job.outcome(), Some(Ok(true))),
            threads: self.threads_refused,
        }
    }

    /// Works until the copy has ended.
    pub(crate) fn wait(&self) -> Result<Refusals> {
        let mut backoff = Backoff::new();
        loop {
            if let Some(outcome) = self.job.outcome() {
                return outcome.clone().map(|_| self.refusals());
            }
            if self.stager.assist(true) {
                backoff = Backoff::new();
            } else {
                backoff.pause();
            }
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.job.cancel();
        let _ = self.wait();
    }
}
