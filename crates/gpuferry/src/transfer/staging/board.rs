//! Host copies that wait for hands, and the seats of the workers that watch for them.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{Thread, ThreadId};
use std::time::Instant;

use super::job::Job;
use super::slicing::Slicing;
use crate::backend::Direction;
use crate::host;
use crate::host::backoff::BusyMutex;
use crate::host::copy::StorePolicy;
use crate::order::Urgency;
use crate::transfer::RawCopy;

/// A copy between a slot and the user's memory, which threads take in pieces.
pub(super) struct Batch {
    copy: RawCopy,
    slicing: Slicing,
    stores: StorePolicy,
    owner: ThreadId,
    /// Bytes before this offset have been claimed. It may run past the end.
    claimed: AtomicUsize,
    uncopied: AtomicUsize,
    /// When its first piece began and its last one ended, if a trace wants that.
    times: Option<[OnceLock<Instant>; 2]>,
}

impl Batch {
    /// Returns false if no piece is left.
    pub(super) fn copy_piece(&self) -> bool {
        let offset = self.claimed.fetch_add(self.slicing.piece_bytes, Ordering::Relaxed);
        let bytes = self.slicing.piece_bytes.min(self.copy.bytes().saturating_sub(offset));
        if bytes > 0 {
            self.note_time(0, offset == 0);
            let Ok(()) = self.copy.for_each_block_of_share::<Infallible>(
                offset..offset + bytes,
                &mut |block| {
                    // SAFETY: the piece is ours alone, and the batch can't end before we subtract it.
                    unsafe { host::copy::block(block, self.stores) };
                    Ok(())
                },
            );
            self.note_time(1, self.uncopied.fetch_sub(bytes, Ordering::Release) == bytes);
        }
        bytes > 0
    }

    fn note_time(&self, edge: usize, is_at_edge: bool) {
        if let Some(times) = self.times.as_ref().filter(|_| is_at_edge) {
            times[edge].get_or_init(Instant::now);
        }
    }

    /// When it was copied, once it has ended.
    pub(super) fn time(&self) -> Option<Range<Instant>> {
        let [start, end] =
            self.times.as_ref()?.each_ref().map(|time| *time.get_or_init(Instant::now));
        Some(start..end)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.uncopied.load(Ordering::Acquire) == 0
    }

    fn is_claimed(&self) -> bool {
        self.claimed.load(Ordering::Relaxed) >= self.copy.bytes()
    }
}

pub(super) struct Board {
    /// The urgent ones first, then the oldest, but a thread's downloads before its uploads.
    batches: BusyMutex<VecDeque<Arc<Batch>>>,
    /// Changes when there is news, so that a worker can watch without the lock.
    news: AtomicU64,
    /// How many workers the latest news was for.
    called: AtomicUsize,
    seats: Vec<Seat>,
}

#[derive(Default)]
struct Seat {
    thread: OnceLock<Thread>,
    /// Whoever clears this unparks the thread.
    asleep: AtomicBool,
}

impl Board {
    pub(super) fn new(seats: usize) -> Self {
        Self {
            batches: BusyMutex::default(),
            news: AtomicU64::new(0),
            called: AtomicUsize::new(0),
            seats: (0..seats).map(|_| Seat::default()).collect(),
        }
    }

    pub(super) fn seats(&self) -> usize {
        self.seats.len()
    }

    /// # Safety
    /// Both ranges are host memory, valid, disjoint and undisturbed until the batch has ended.
    pub(super) unsafe fn post(&self, job: &Job, copy: RawCopy, stores: StorePolicy) -> Arc<Batch> {
        let (slicing, is_download) = (job.slicing, copy.direction == Direction::Download);
        let batch = Arc::new(Batch {
            uncopied: AtomicUsize::new(copy.bytes()),
            copy,
            slicing,
            stores,
            claimed: AtomicUsize::new(0),
            owner: job.owner.id(),
            times: job.label.is_some().then(Default::default),
        });
        let mut batches = self.batches.lock();
        let place = match slicing.urgency {
            Urgency::Urgent => {
                batches.partition_point(|other| other.slicing.urgency == Urgency::Urgent)
            }
            // A pipeline's results are still in the cache, and their going frees a berth.
            Urgency::Bulk if is_download => {
                let is_own_upload = |other: &Arc<Batch>| {
                    other.owner == batch.owner && other.copy.direction == Direction::Upload
                };
                batches.iter().position(is_own_upload).unwrap_or(batches.len())
            }
            Urgency::Bulk => batches.len(),
        };
        batches.insert(place, batch.clone());
        drop(batches);
        self.rouse(slicing.helpers);
        batch
    }

    /// The first batch with pieces left that wants at least `helpers` helpers. Small copies want
    /// few, so they stay on the same few warm cores.
    pub(super) fn next_batch(&self, helpers: usize) -> Option<Arc<Batch>> {
        let mut batches = self.batches.lock();
        batches.retain(|batch| !batch.is_claimed());
        batches.iter().find(|batch| batch.slicing.helpers >= helpers).cloned()
    }

    pub(super) fn news(&self) -> u64 {
        self.news.load(Ordering::SeqCst)
    }

    /// Makes the first `helpers` workers look for work.
    pub(super) fn rouse(&self, helpers: usize) {
        if helpers > 0 {
            self.called.store(helpers, Ordering::Relaxed);
            self.news.fetch_add(1, Ordering::SeqCst);
            self.wake(helpers);
        }
    }

    /// Sleeps unless there has been news since `seen`.
    ///
    /// This sets `asleep` and then reads `news`; `rouse` writes `news` and then reads `asleep`. All
    /// four are sequentially consistent, so at least one thread sees the other's write.
    pub(super) fn sleep(&self, seat: usize, seen: u64) {
        let Seat { thread, asleep } = &self.seats[seat];
        thread.get_or_init(std::thread::current);
        asleep.store(true, Ordering::SeqCst);
        if self.news() != seen {
            return asleep.store(false, Ordering::SeqCst);
        }
        while asleep.load(Ordering::SeqCst) {
            std::thread::park();
        }
        // Each wake-up is a system call, so those who are up help to wake the rest. One that was
        // woken late, for news that it had seen, must not, or idle workers would wake each other.
        if self.news() != seen {
            self.wake(self.called.load(Ordering::Relaxed));
        }
    }

    fn wake(&self, helpers: usize) {
        for Seat { thread, asleep } in &self.seats[..helpers] {
            if asleep.load(Ordering::SeqCst)
                && asleep.swap(false, Ordering::SeqCst)
                && let Some(thread) = thread.get()
            {
                thread.unpark();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_woken_without_news_wakes_nobody() {
        let board = Board::new(2);
        board.rouse(2);
        board.seats[1].asleep.store(true, Ordering::SeqCst);
        std::thread::scope(|scope| {
            let sleeper = scope.spawn(|| board.sleep(0, board.news()));
            while !sleeper.is_finished() {
                board.wake(1);
            }
        });
        assert!(board.seats[1].asleep.load(Ordering::SeqCst));
    }
}
