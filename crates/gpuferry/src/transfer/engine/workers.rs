//! The threads that do host copies, and their work queue. All devices of a NUMA node share one pool.
//! Its threads start on first need, sleep when idle, and last as long as the process.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::busy_cores::{BusyCores, WorkerDelays};
use super::copy_task::CopyTask;
use super::job::Client;
use super::protocol::Wakeup;
use crate::backend::Direction;
use crate::host::backoff::{self, BusyMutex};
use crate::host::copy::StorePolicy;
use crate::host::pages::HUGE_PAGE;
use crate::host::{numa, threads};
use crate::order::Urgency;

/// Far more than any host's memory keeps busy.
pub(super) const MOST_THREADS: usize = 255;
/// Long enough to see the next slot arrive, which is sooner than a sleeper could wake.
const SPIN_BEFORE_SLEEP: Duration = Duration::from_micros(300);
/// This many would run out of slices while the polling thread is away in a fresh huge page. With
/// demoted stores they outrun the link, which then gains more from prompt polls than from its help.
const FEWEST_TO_OUTRUN_POLLS: usize = 8;

pub(super) struct WorkerPool {
    /// The urgent ones first, then the oldest, but a client's downloads before its uploads.
    queue: BusyMutex<VecDeque<QueuedTask>>,
    wakeup: Wakeup,
    epoch: Instant,
    /// When workers were last woken, in microseconds from `epoch`.
    notified_at: AtomicU64,
    numa_node: Option<usize>,
    started: Mutex<usize>,
    /// A thread that is started within `dlopen` doesn't run until that has returned.
    running: AtomicUsize,
    /// Those that are within a task.
    copying: AtomicUsize,
    pub(super) busy_cores: BusyCores,
}

pub(super) struct QueuedTask {
    pub(super) task: Arc<CopyTask>,
    /// How many workers may take part. Small copies want few, so they stay on a few warm cores.
    pub(super) helpers: usize,
    pub(super) urgency: Urgency,
    pub(super) client: Client,
    /// Identifies the scheduler that it is for.
    pub(super) scheduler: usize,
}

impl WorkerPool {
    pub(super) fn new(numa_node: Option<usize>) -> Arc<Self> {
        let (queue, notified_at, started, running, copying, busy_cores) = Default::default();
        Arc::new(Self {
            queue,
            wakeup: Wakeup::new(MOST_THREADS),
            epoch: Instant::now(),
            notified_at,
            numa_node,
            started,
            running,
            copying,
            busy_cores,
        })
    }

    /// Has the first `helpers` workers up and looking for work. They are kept on the pool's node if
    /// that has `cores` for them. Returns false if the system refuses a thread.
    pub(super) fn prepare(self: &Arc<Self>, helpers: usize, cores: usize) -> bool {
        self.notify(helpers);
        let mut started = self.started.lock();
        while *started < helpers {
            let (pool, index) = (self.clone(), *started);
            let run = move || {
                numa::settle_thread(pool.numa_node, cores);
                pool.running.fetch_add(1, Ordering::Relaxed);
                pool.serve(index);
            };
            if threads::spawn(format!("gpuferry-{index}"), run).is_err() {
                return false;
            }
            *started += 1;
        }
        true
    }

    pub(super) fn push(&self, new: QueuedTask) {
        let (helpers, mut queue) = (new.helpers, self.queue.lock());
        let place = match new.urgency {
            Urgency::Urgent => queue.partition_point(|other| other.urgency == Urgency::Urgent),
            // A pipeline's results are still in the cache, and their going frees a device slot.
            Urgency::Bulk if new.task.direction() == Direction::Download => {
                let is_own_upload = |other: &QueuedTask| {
                    (other.client, other.urgency, other.task.direction())
                        == (new.client, Urgency::Bulk, Direction::Upload)
                };
                queue.iter().position(is_own_upload).unwrap_or(queue.len())
            }
            Urgency::Bulk => queue.len(),
        };
        queue.insert(place, new);
        drop(queue);
        self.notify(helpers);
    }

    fn notify(&self, helpers: usize) {
        if helpers > 0 {
            self.notified_at.store(self.epoch.elapsed().as_micros() as u64, Ordering::Relaxed);
            self.wakeup.notify(helpers);
        }
    }

    /// Copies one portion for this scheduler on the polling thread, if there is one that suits it.
    pub(super) fn copy_portion(&self, scheduler: usize) -> bool {
        let suits = |queued: &QueuedTask| {
            let workers = || queued.helpers.min(self.running.load(Ordering::Relaxed));
            let outrun_link = queued.task.stores() == StorePolicy::Demoted
                && self.copying.load(Ordering::Relaxed) >= FEWEST_TO_OUTRUN_POLLS;
            queued.scheduler == scheduler
                && !outrun_link
                && (queued.task.portion_bytes() < HUGE_PAGE || workers() < FEWEST_TO_OUTRUN_POLLS)
        };
        self.next(suits).is_some_and(|task| task.copy_portion())
    }

    fn next(&self, suits: impl Fn(&QueuedTask) -> bool) -> Option<Arc<CopyTask>> {
        let mut queue = self.queue.lock();
        queue.retain(|queued| queued.task.has_portions_left());
        queue.iter().find(|queued| suits(queued)).map(|queued| queued.task.clone())
    }

    fn serve(&self, index: usize) {
        let (mut worked_at, mut delays) = (Instant::now(), WorkerDelays::new(&self.busy_cores));
        loop {
            let seen = self.wakeup.notifications();
            let mut tasks =
                std::iter::from_fn(|| self.next(|queued| queued.helpers > index)).peekable();
            if tasks.peek().is_some() {
                self.copying.fetch_add(1, Ordering::Relaxed);
                tasks.for_each(|task| while task.copy_portion() {});
                self.copying.fetch_sub(1, Ordering::Relaxed);
                worked_at = Instant::now();
            }
            while self.wakeup.notifications() == seen {
                if worked_at.elapsed() >= SPIN_BEFORE_SLEEP {
                    self.wakeup.sleep(index, seen);
                    worked_at = Instant::now();
                    let notified_at =
                        Duration::from_micros(self.notified_at.load(Ordering::Relaxed));
                    delays.note_wakeup((worked_at - self.epoch).saturating_sub(notified_at));
                    break;
                }
                let before = Instant::now();
                backoff::spin();
                delays.note_delay(before.elapsed());
            }
        }
    }
}
