//! Advances all the jobs of one device. It has no thread: whoever waits for a job polls it.
//!
//! A driver call takes 3 µs on a thread that keeps making them, and over 15 when threads take turns.
//! So the workers never poll, and the progress thread does only while no waiting thread does.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::background::BackgroundJobs;
use super::job::RunningJob;
use super::lane::{FollowUp, Lane, Poll};
use super::plan::Plan;
use super::scratch::SharedScratch;
use super::slice::Executors;
use super::slots::{IdleSlots, Slot, SlotAllocator};
use super::workers::WorkerPool;
use crate::backend::{Direction, SharedBackend};
use crate::error::Result;
use crate::host::backoff::BusyMutex;
use crate::memory::PinnedBudget;
use crate::order::{Fence, FenceList, Queue, Urgency};
use crate::trace::SpanKind;

/// The progress thread takes over after this long without a poll: about the link's time for a slot.
pub(super) const LONGEST_UNPOLLED: Duration = Duration::from_micros(80);
/// Asking about this many streams in every poll doesn't slow the copies down.
const FEW_STREAMS: usize = 8;
/// More are asked about less often, so that it takes a tenth of the time or so.
const PAUSE_PER_STREAM: Duration = Duration::from_micros(15);

pub(super) struct Scheduler {
    state: BusyMutex<State>,
    pub(super) workers: Arc<WorkerPool>,
    /// The most threads that copy for one plan, the polling one included.
    pub(super) threads: usize,
    pub(super) kernels: Arc<Queue>,
    /// By lane.
    pub(super) scratch: [SharedScratch; 4],
    pub(super) slot_allocator: SlotAllocator,
    /// One slot is made at a time, which keeps their number within what the lanes may hold.
    is_allocating: AtomicBool,
    /// How often pinning or a thread was refused.
    pub(super) refusals: AtomicUsize,
    pub(super) background: Arc<BackgroundJobs>,
    /// Whether a lane had work after the last poll.
    is_copying: AtomicBool,
    epoch: Instant,
    /// When a waiting thread last polled, in microseconds from `epoch`.
    polled_at: AtomicU64,
}

struct State {
    /// Plans stay here until their dependencies have ended, so no slot ever waits for a user's work.
    waiting: FenceList<Work>,
    /// When to ask about those next, if there are many.
    next_survey: Instant,
    /// Urgent uploads and downloads, and then the bulk's.
    lanes: [Lane; 4],
    slots: IdleSlots,
}

/// A part of a job.
pub(super) enum Work {
    Copy(Arc<Plan>),
    /// Nothing but the wait for its fence.
    Wait(Arc<RunningJob>),
}

/// What the progress thread found, from the least pressing to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Activity {
    Idle,
    WaitingForFences,
    PolledByOthers,
    Copying,
    Progressed,
}

pub(super) fn lane_index(urgency: Urgency, direction: Direction) -> usize {
    2 * usize::from(urgency == Urgency::Bulk) + usize::from(direction == Direction::Download)
}

impl State {
    fn lane_of(&mut self, plan: &Plan) -> &mut Lane {
        &mut self.lanes[lane_index(plan.slicing.urgency, plan.copy.direction)]
    }

    /// Moves the plans whose fences have ended to their lanes. Returns whether any fence had.
    fn take_ready(&mut self, ended_waits: &mut Vec<Arc<RunningJob>>) -> bool {
        let streams = self.waiting.streams();
        if streams == 0 || (streams > FEW_STREAMS && Instant::now() < self.next_survey) {
            return false;
        }
        let ended = self.waiting.take_ended(Fence::outcome);
        if streams > FEW_STREAMS {
            self.next_survey = Instant::now() + PAUSE_PER_STREAM * streams as u32;
        }
        let progressed = !ended.is_empty();
        for (outcome, works) in ended {
            for work in works {
                let job = match work {
                    Work::Copy(plan) => {
                        let job = plan.job.clone();
                        self.lane_of(&plan).add(plan);
                        job
                    }
                    Work::Wait(job) => job,
                };
                outcome.clone().unwrap_or_else(|error| job.fail(error));
                ended_waits.push(job);
            }
        }
        progressed
    }
}

impl Scheduler {
    pub(super) fn new(
        backend: &SharedBackend,
        workers: Arc<WorkerPool>,
        threads: usize,
        budget: Arc<PinnedBudget>,
        kernels: Arc<Queue>,
    ) -> Result<Self> {
        let slot_allocator = SlotAllocator::new(backend.clone(), budget);
        let (up, down) = (Direction::Upload, Direction::Download);
        let lane = |direction| Lane::new(backend, direction);
        let state = State {
            waiting: FenceList::default(),
            next_survey: Instant::now(),
            lanes: [lane(up)?, lane(down)?, lane(up)?, lane(down)?],
            slots: IdleSlots::new(slot_allocator.traits),
        };
        Ok(Self {
            state: BusyMutex::new(state),
            workers,
            threads,
            kernels,
            scratch: Default::default(),
            slot_allocator,
            is_allocating: AtomicBool::new(false),
            refusals: AtomicUsize::new(0),
            background: Arc::default(),
            is_copying: AtomicBool::new(false),
            epoch: Instant::now(),
            polled_at: AtomicU64::new(0),
        })
    }

    /// Takes a job's parts, each with the fence that it follows. It calls no driver.
    pub(super) fn add(&self, parts: impl Iterator<Item = (Option<Fence>, Work)>) {
        let mut state = self.state.lock();
        for part in parts {
            match part {
                (Some(fence), work) => state.waiting.insert(fence, work),
                (None, Work::Copy(plan)) => state.lane_of(&plan).add(plan),
                (None, Work::Wait(_)) => unreachable!("a wait has a fence"),
            }
        }
    }

    /// Polls for a waiting thread, which also copies a portion if it `has_time` and there was
    /// nothing else to do. Returns whether it did anything.
    pub(super) fn assist(&self, has_time: bool) -> bool {
        self.polled_at.store(self.now(), Ordering::Relaxed);
        self.poll() || (has_time && self.workers.copy_portion(self.id()))
    }

    /// The same for the progress thread.
    pub(super) fn assist_in_background(&self) -> Activity {
        let unpolled = self.now().saturating_sub(self.polled_at.load(Ordering::Relaxed));
        if self.background.have_ended(u64::MAX) {
            Activity::Idle
        } else if Duration::from_micros(unpolled) < LONGEST_UNPOLLED {
            Activity::PolledByOthers
        } else if self.poll() || self.workers.copy_portion(self.id()) {
            Activity::Progressed
        } else if self.is_copying.load(Ordering::Relaxed) {
            Activity::Copying
        } else {
            Activity::WaitingForFences
        }
    }

    /// Lends `copy` a slot and a stream of this lane, if that is idle.
    #[inline]
    pub(super) fn with_idle_lane<R>(
        &self,
        urgency: Urgency,
        direction: Direction,
        copy: impl FnOnce(&Slot, &Queue) -> R,
    ) -> Option<R> {
        let lane = lane_index(urgency, direction);
        let (slot, queue) = {
            let State { lanes, slots, .. } = &mut *self.state.try_lock()?;
            lanes[lane].lend_if_idle(slots)?
        };
        let copied = copy(&slot, &queue);
        let State { lanes, slots, .. } = &mut *self.state.lock();
        lanes[lane].take_back(slot, slots);
        Some(copied)
    }

    /// Unpins the idle slots.
    pub(super) fn trim(&self) {
        // Dropped after the lock, since unpinning waits for the whole device.
        let idle = self.state.lock().slots.take_all();
        drop(idle);
    }

    fn poll(&self) -> bool {
        let (mut follow_up, mut ended_waits) = (FollowUp::default(), Vec::new());
        let Some(mut state) = self.state.try_lock() else { return false };
        let mut progressed = state.take_ready(&mut ended_waits);
        let State { lanes, slots, .. } = &mut *state;
        let executors =
            Executors { workers: &self.workers, scheduler: self.id(), kernels: &self.kernels };
        let mut poll = Poll { slots, executors, follow_up: &mut follow_up };
        lanes.iter_mut().for_each(|lane| progressed |= lane.poll(&mut poll));
        self.is_copying.store(lanes.iter().any(Lane::is_busy), Ordering::Relaxed);
        let allocates =
            follow_up.lacks_slot.is_some() && !self.is_allocating.swap(true, Ordering::Acquire);
        drop(state);

        drop((follow_up.released, ended_waits));
        follow_up.begun.into_iter().for_each(|plan| self.prepare_workers(&plan));
        if let Some(plan) = follow_up.lacks_slot.filter(|_| allocates) {
            self.allocate_slot(&plan);
        }
        progressed || allocates
    }

    fn prepare_workers(&self, plan: &Plan) {
        if !self.workers.prepare(plan.slicing.helpers, self.threads - 1) {
            self.refusals.fetch_add(1, Ordering::Relaxed);
            plan.job.note_refusal(|refused| refused.threads = true);
        }
    }

    fn allocate_slot(&self, plan: &Plan) {
        let bytes = self.slot_allocator.traits.bytes;
        let timer =
            plan.label.as_ref().map(|label| label.part(SpanKind::Pinning, bytes).time_thread());
        let slot = self.slot_allocator.allocate();
        drop(timer);
        let mut state = self.state.lock();
        match slot {
            Ok(slot) => {
                self.refusals.fetch_add(usize::from(!slot.is_pinned()), Ordering::Relaxed);
                state.slots.give_back(slot);
            }
            Err(error) => plan.job.fail(error),
        }
        self.is_allocating.store(false, Ordering::Release);
    }

    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn now(&self) -> u64 {
        self.epoch.elapsed().as_micros() as u64
    }
}
