//! One direction of the link, for copies of one urgency. It cuts their plans into slices, and gives
//! those their slots.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::job::Client;
use super::plan::{Plan, Step};
use super::slice::{Executors, HeldSlot, Slice};
use super::slicing::Workload;
use super::slots::{IdleSlots, Slot};
use super::tuner::Tuner;
use crate::backend::{Direction, SharedBackend};
use crate::error::Result;
use crate::host::copy::StorePolicy;
use crate::order::Queue;

pub(super) struct Lane {
    direction: Direction,
    queue: Arc<Queue>,
    /// They take turns, a slice at a time.
    clients: VecDeque<ClientPlans>,
    /// The oldest first.
    slices: VecDeque<Slice>,
    held_slots: usize,
    /// For lone copies and for pipelined ones, whose times can't be compared.
    tuners: [Tuner; 2],
}

struct ClientPlans {
    client: Client,
    /// The oldest first, and at least one.
    plans: VecDeque<Arc<Plan>>,
    /// The bytes of the first plan that are in slices.
    begun: usize,
}

/// What a poll leaves for after the scheduler's lock, because it may be slow.
#[derive(Default)]
pub(super) struct FollowUp {
    /// Dropping these may complete a job.
    pub(super) released: Vec<Arc<Plan>>,
    /// These have just begun, and want their workers.
    pub(super) begun: Vec<Arc<Plan>>,
    /// This found no idle slot.
    pub(super) lacks_slot: Option<Arc<Plan>>,
}

/// What a lane uses during a poll.
pub(super) struct Poll<'a> {
    pub(super) slots: &'a mut IdleSlots,
    pub(super) executors: Executors<'a>,
    pub(super) follow_up: &'a mut FollowUp,
}

impl Lane {
    pub(super) fn new(backend: &SharedBackend, direction: Direction) -> Result<Self> {
        let (queue, (clients, slices, tuners)) =
            (Arc::new(Queue::internal(backend, "staging")?), Default::default());
        Ok(Self { direction, queue, clients, slices, held_slots: 0, tuners })
    }

    pub(super) fn add(&mut self, plan: Arc<Plan>) {
        let client = plan.job.client;
        match self.clients.iter_mut().find(|known| known.client == client) {
            Some(known) => known.plans.push_back(plan),
            None => self.clients.push_back(ClientPlans { client, plans: [plan].into(), begun: 0 }),
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        !(self.clients.is_empty() && self.slices.is_empty())
    }

    /// Lends a pinned slot and its stream to a copy that is no job, if it has nothing else to do.
    pub(super) fn lend_if_idle(&mut self, slots: &mut IdleSlots) -> Option<(Slot, Arc<Queue>)> {
        let slot = (!self.is_busy() && self.held_slots == 0).then(|| slots.take_pinned())??;
        self.held_slots += 1;
        Some((slot, self.queue.clone()))
    }

    pub(super) fn take_back(&mut self, slot: Slot, slots: &mut IdleSlots) {
        slots.give_back(slot);
        self.held_slots -= 1;
    }

    /// Does whatever can be done without waiting, and returns whether there was any.
    pub(super) fn poll(&mut self, poll: &mut Poll<'_>) -> bool {
        if !self.is_busy() {
            return false;
        }
        let next_plans = self.clients.iter().map(|client| &client.plans[0]);
        let plans = next_plans.chain(self.slices.iter().map(|slice| &slice.plan));
        let most_slots = poll.slots.most(self.direction, plans.map(|plan| plan.slicing.workload));
        self.advance_slices(most_slots, poll) | self.begin_slices(most_slots, poll)
    }

    fn advance_slices(&mut self, most_slots: usize, poll: &mut Poll<'_>) -> bool {
        let (mut slices, mut progressed) = (std::mem::take(&mut self.slices), false);
        // A stream's work ends in order, so a step that still runs answers for the later ones.
        let mut is_busy = [false; 3];
        slices.retain_mut(|slice| {
            if let Some(step) = slice.step().filter(|_| slice.is_running()) {
                if is_busy[step as usize] || !slice.poll() {
                    is_busy[step as usize] = step != Step::HostCopy;
                    return true;
                }
                progressed = true;
            }
            progressed |= self.start_step(slice, most_slots, poll);
            slice.step().is_some()
        });
        self.slices = slices;
        progressed
    }

    /// Starts a slice's next step if it can, and takes back what the slice no longer needs.
    fn start_step(&mut self, slice: &mut Slice, most_slots: usize, poll: &mut Poll<'_>) -> bool {
        if slice.plan.job.status.is_stopped() {
            slice.abandon();
        }
        if slice.needs_slot() && slice.slot.is_none() {
            if !self.has_slot_for(&slice.plan, most_slots, poll) {
                return false;
            }
            self.lend_slot(slice, poll.slots);
        }
        if slice.step().is_some() {
            slice.start(&self.queue, &poll.executors);
        }
        if !slice.needs_slot() {
            self.take_slot_back(slice, poll.slots);
        }
        if slice.step().is_none() {
            if let (Some(scratch), Some(tile)) = (&slice.plan.scratch, slice.tile.take()) {
                scratch.give_back(tile);
            }
            poll.follow_up.released.push(slice.plan.clone());
        }
        true
    }

    fn begin_slices(&mut self, most_slots: usize, poll: &mut Poll<'_>) -> bool {
        let (mut progressed, mut passed_over) = (false, 0);
        while passed_over < self.clients.len() {
            let plan = &self.clients[passed_over].plans[0];
            let is_stopped = plan.job.status.is_stopped();
            let needs_slot = !is_stopped && plan.needs_slot(plan.steps()[0]);
            // Slices that begin with a kernel run ahead of the slots only if no other client waits.
            if (needs_slot || !is_stopped && plan.uses_slots && self.clients.len() > 1)
                && !self.has_slot_for(plan, most_slots, poll)
            {
                break;
            }
            let tile = plan.scratch.as_ref().filter(|_| !is_stopped).map(|s| s.take_tile());
            if tile == Some(None) {
                passed_over += 1;
                continue;
            }
            let plan = plan.clone();
            let mut client = self.clients.remove(passed_over).expect("the index was checked");
            if !is_stopped {
                let stores = self.stores(&plan, client.begun);
                let range = client.begun..plan.slicing.end_of_slice(client.begun, stores);
                assert!(range.len() <= poll.slots.slot_bytes(), "slices are cut to fit a slot");
                if range.start == 0 {
                    poll.follow_up.begun.push(plan.clone());
                }
                client.begun = range.end;
                let mut slice = Slice::new(plan.clone(), range, tile.flatten());
                self.start_step(&mut slice, most_slots, poll);
                self.slices.extend(slice.step().map(|_| slice));
            }
            if is_stopped || client.begun == plan.copy.bytes() {
                poll.follow_up.released.extend(client.plans.pop_front());
                client.begun = 0;
            }
            if !client.plans.is_empty() {
                self.clients.push_back(client);
            }
            progressed = true;
        }
        progressed
    }

    /// If the lane may hold another slot and none is idle, it asks for a new one.
    fn has_slot_for(&self, plan: &Arc<Plan>, most_slots: usize, poll: &mut Poll<'_>) -> bool {
        if self.held_slots < most_slots && poll.slots.is_empty() {
            poll.follow_up.lacks_slot.get_or_insert_with(|| plan.clone());
        }
        self.held_slots < most_slots && !poll.slots.is_empty()
    }

    fn lend_slot(&mut self, slice: &mut Slice, slots: &mut IdleSlots) {
        let slot = slots.take().expect("the caller saw an idle slot");
        if !slot.is_pinned() {
            slice.plan.job.note_refusal(|refused| refused.pinning = true);
        }
        let stores = self.stores(&slice.plan, slice.range.start);
        let tuned_at = slice.plan.slicing.stores(slice.range.start).is_none().then(Instant::now);
        slice.slot = Some(HeldSlot { slot, stores, tuned_at });
        self.held_slots += 1;
    }

    fn take_slot_back(&mut self, slice: &mut Slice, slots: &mut IdleSlots) {
        let Some(HeldSlot { slot, stores, tuned_at }) = slice.slot.take() else { return };
        self.take_back(slot, slots);
        if let Some(since) = tuned_at {
            self.tuner(&slice.plan).note(stores, slice.range.len(), since.elapsed());
        }
    }

    fn stores(&mut self, plan: &Plan, offset: usize) -> StorePolicy {
        plan.slicing.stores(offset).unwrap_or_else(|| self.tuner(plan).stores())
    }

    fn tuner(&mut self, plan: &Plan) -> &mut Tuner {
        &mut self.tuners[usize::from(matches!(plan.slicing.workload, Workload::Pipelined { .. }))]
    }
}
