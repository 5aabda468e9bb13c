//! Takes each slice through its slot: host then device for an upload, the reverse for a download.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::board::{Batch, Board};
use super::job::Job;
use super::slicing::Workload;
use super::slots::{Slot, Slots};
use super::tuner::Tuner;
use crate::backend::{Direction, SharedBackend};
use crate::error::{Error, Result};
use crate::host::copy::StorePolicy;
use crate::order::{Fence, Queue, Urgency};
use crate::route::Route;
use crate::trace::SpanKind;
use crate::trace::record::Label;
use crate::transfer::enqueue;

pub(super) struct Ring {
    pub(super) slots: Slots,
    /// The urgent ones first.
    lanes: [Lane; 4],
}

/// One direction of the link, for copies of one urgency.
struct Lane {
    direction: Direction,
    urgency: Urgency,
    queue: Queue,
    /// The oldest first.
    jobs: Vec<Progress>,
    /// The oldest first.
    passages: VecDeque<Passage>,
    /// For lone copies and for pipelined ones, whose times can't be compared.
    tuners: [Tuner; 2],
}

struct Progress {
    job: Arc<Job>,
    /// Bytes before this offset have been given a slot.
    begun: usize,
    pinning_refused: bool,
    error: Option<Error>,
}

/// A slice with its slot. While one exists, its job has no outcome, so the job's memory is valid.
struct Passage {
    job: Arc<Job>,
    range: Range<usize>,
    slot: Slot,
    stores: StorePolicy,
    /// When it took the slot, if the tuner chose its stores.
    tuned_at: Option<Instant>,
    stage: Stage,
}

enum Stage {
    Waiting,
    Host(Arc<Batch>),
    Device(Fence),
    Ended(Result<()>),
}

impl Ring {
    pub(super) fn new(backend: &SharedBackend, slots: Slots) -> Result<Self> {
        let lane = |urgency, direction| {
            Queue::internal(backend, "staging").map(|queue| Lane {
                direction,
                urgency,
                queue,
                jobs: Vec::new(),
                passages: VecDeque::new(),
                tuners: Default::default(),
            })
        };
        let lanes = [
            lane(Urgency::Urgent, Direction::Upload)?,
            lane(Urgency::Urgent, Direction::Download)?,
            lane(Urgency::Bulk, Direction::Upload)?,
            lane(Urgency::Bulk, Direction::Download)?,
        ];
        Ok(Self { slots, lanes })
    }

    pub(super) fn admit(&mut self, job: Arc<Job>) {
        let kind = (job.slicing.urgency, job.copy.direction);
        let lane = self.lanes.iter_mut().find(|lane| (lane.urgency, lane.direction) == kind);
        let progress = Progress { job, begun: 0, pinning_refused: false, error: None };
        lane.expect("a staged copy crosses the link").jobs.push(progress);
    }

    pub(super) fn is_busy(&self) -> bool {
        self.lanes.iter().any(|lane| !lane.jobs.is_empty())
    }

    /// Does whatever can be done without waiting, and returns whether there was any.
    pub(super) fn turn(&mut self, board: &Board) -> bool {
        self.lanes
            .iter_mut()
            .fold(false, |progressed, lane| progressed | lane.turn(&mut self.slots, board))
    }
}

impl Lane {
    fn turn(&mut self, slots: &mut Slots, board: &Board) -> bool {
        let mut progressed = self.advance(board);
        self.retire(slots);
        let most = self
            .jobs
            .iter()
            .map(|progress| slots.most(self.direction, progress.job.slicing.pace))
            .max();
        while Some(self.passages.len()) < most && self.begin(slots, board) {
            progressed = true;
        }
        progressed | self.end_jobs()
    }

    fn advance(&mut self, board: &Board) -> bool {
        let mut progressed = false;
        // The device ends its copies in order, so one that still runs answers for the later ones.
        let mut device_is_busy = false;
        for passage in &mut self.passages {
            let outcome = match &passage.stage {
                Stage::Host(batch) => batch.has_ended().then_some(Ok(())),
                Stage::Device(fence) if !device_is_busy => fence.outcome(),
                _ => None,
            };
            match outcome {
                Some(Ok(())) => passage.step(&self.queue, board),
                Some(failed) => passage.stage = Stage::Ended(failed),
                None => {
                    device_is_busy |= matches!(passage.stage, Stage::Device(_));
                    continue;
                }
            }
            progressed = true;
        }
        progressed
    }

    fn retire(&mut self, slots: &mut Slots) {
        while let Some(index) =
            self.passages.iter().position(|passage| matches!(passage.stage, Stage::Ended(_)))
        {
            let Some(Passage { job, range, slot, stores, tuned_at, stage }) =
                self.passages.remove(index)
            else {
                break;
            };
            slots.give_back(slot);
            if let Some(since) = tuned_at {
                self.tuners[tuner_of(&job)].note(stores, range.len(), since.elapsed());
            }
            if let Stage::Ended(Err(error)) = stage
                && let Some(progress) =
                    self.jobs.iter_mut().find(|progress| Arc::ptr_eq(&progress.job, &job))
            {
                progress.error.get_or_insert(error);
            }
        }
    }

    /// Gives a slot to the oldest job of the thread that holds the fewest, so that threads share
    /// the link while a pipeline's chunks keep their order.
    fn begin(&mut self, slots: &mut Slots, board: &Board) -> bool {
        let held = |job: &Job| {
            self.passages.iter().filter(|passage| passage.job.owner.id() == job.owner.id()).count()
        };
        let waiting = self.jobs.iter_mut().filter(|progress| progress.wants_slot());
        let Some(progress) = waiting.min_by_key(|progress| held(&progress.job)) else {
            return false;
        };
        let pins = progress.job.label.as_ref().filter(|_| !slots.has_idle());
        let pinning =
            pins.map(|label| label.part(SpanKind::Pinning, slots.slot_bytes()).time_thread());
        let taken = slots.take();
        drop(pinning);
        match taken {
            Ok(slot) => {
                progress.pinning_refused |= matches!(slot, Slot::Ordinary(_));
                let range = progress.begun..progress.job.slicing.end_of_slice(progress.begun);
                assert!(range.len() <= slots.slot_bytes(), "slices are cut to fit a slot");
                progress.begun = range.end;
                let fixed = progress.job.slicing.stores(range.start);
                let stores = fixed.unwrap_or(self.tuners[tuner_of(&progress.job)].stores());
                let tuned_at = fixed.is_none().then(Instant::now);
                let mut passage = Passage {
                    job: progress.job.clone(),
                    range,
                    slot,
                    stores,
                    tuned_at,
                    stage: Stage::Waiting,
                };
                passage.step(&self.queue, board);
                self.passages.push_back(passage);
            }
            Err(error) => progress.error = Some(error),
        }
        true
    }

    fn end_jobs(&mut self) -> bool {
        let has_ended = |progress: &mut Progress| {
            !progress.wants_slot()
                && !self.passages.iter().any(|passage| Arc::ptr_eq(&passage.job, &progress.job))
        };
        let before = self.jobs.len();
        for progress in self.jobs.extract_if(.., has_ended) {
            progress.job.end(progress.error.map_or(Ok(progress.pinning_refused), Err));
        }
        self.jobs.len() < before
    }
}

fn tuner_of(job: &Job) -> usize {
    usize::from(matches!(job.slicing.pace, Workload::Pipelined { .. }))
}

impl Progress {
    fn wants_slot(&self) -> bool {
        self.begun < self.job.copy.bytes() && self.error.is_none() && !self.job.is_cancelled()
    }
}

impl Passage {
    /// Starts the stage after the one that has just ended.
    fn step(&mut self, queue: &Queue, board: &Board) {
        self.trace_host_copy();
        let Job { copy, slicing, .. } = &*self.job;
        let (range, slot) = (self.range.clone(), self.slot.address());
        let by_host = match (&self.stage, copy.direction == Direction::Upload) {
            (Stage::Waiting, upload) => upload,
            (Stage::Host(_), true) => false,
            (Stage::Device(_), false) => true,
            _ => return self.stage = Stage::Ended(Ok(())),
        };
        let _origin = self.job.origin.attribute();
        // SAFETY: this passage keeps the job's memory valid and owns the slot, which is large enough,
        // and it is retired only after the batch or the fence has ended.
        self.stage = unsafe {
            if by_host {
                Stage::Host(board.post(&self.job, copy.host_stage(range, slot), self.stores))
            } else {
                queue
                    .submit(&[], |_, stream| {
                        let _timer = self.slice_label().map(|label| label.time_following(stream));
                        enqueue(
                            queue,
                            &copy.device_stage(range, slot),
                            Route::Staged,
                            slicing.urgency,
                        )
                    })
                    .map_or_else(|error| Stage::Ended(Err(error)), Stage::Device)
            }
        };
    }

    fn trace_host_copy(&self) {
        if let (Some(label), Stage::Host(batch)) = (&self.job.label, &self.stage)
            && let Some(time) = batch.time()
        {
            let is_upload = self.job.copy.direction == Direction::Upload;
            let kind = if is_upload { SpanKind::HostCopyUp } else { SpanKind::HostCopyDown };
            label.part(kind, self.range.len()).file(time);
        }
    }

    fn slice_label(&self) -> Option<Box<Label>> {
        let whole = self.job.label.as_ref()?;
        let mut label = whole.part(whole.span.kind, self.range.len());
        if matches!(self.slot, Slot::Ordinary(_)) {
            label.span.route = Some(Route::Driver);
        }
        Some(label)
    }
}
