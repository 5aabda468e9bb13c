//! How many of the workers' cores other threads keep busy.
//!
//! A thread that loses its core waits some milliseconds for its next turn, and so does any copy of
//! which it holds a portion. The system's load figures know neither the process's affinity nor its
//! quota, so the workers tell: one that keeps waking late, or being held up while it spins, shares
//! its core. A single delay proves nothing, since a virtual machine now and then stalls all at once.
#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Longer than an interrupt, and shorter than a turn of the system's scheduler.
const LEAST_PREEMPTION: Duration = Duration::from_micros(700);
/// From this size on, workers that share their cores still gain more than a preemption costs.
const LEAST_WORTH_PREEMPTIONS: usize = 32 << 20;
/// Finding out anew may cost a copy a preemption, so it waits for this much time and this many questions.
const SHORTEST_MEMORY: Duration = Duration::from_millis(200);
const FEWEST_QUESTIONS: usize = 16;

#[derive(Default)]
pub(super) struct BusyCores {
    count: AtomicUsize,
    /// When the count was first asked about, and how often since.
    asked: Mutex<Option<(Instant, usize)>>,
}

/// Counts one worker's core as busy if it is delayed again, with at most one sleep in between.
pub(super) struct WorkerDelays<'a> {
    cores: &'a BusyCores,
    sleeps_since_delay: usize,
}

impl<'a> WorkerDelays<'a> {
    pub(super) fn new(cores: &'a BusyCores) -> Self {
        Self { cores, sleeps_since_delay: usize::MAX }
    }

    /// The worker woke this long after it was notified.
    pub(super) fn note_wakeup(&mut self, time: Duration) {
        self.sleeps_since_delay = self.sleeps_since_delay.saturating_add(1);
        self.note_delay(time);
    }

    /// The worker had nothing to wait for, and took this long to go on.
    pub(super) fn note_delay(&mut self, time: Duration) {
        if time >= LEAST_PREEMPTION && std::mem::take(&mut self.sleeps_since_delay) <= 1 {
            self.cores.count.fetch_add(1, Ordering::Relaxed);
        }
    }
}

impl BusyCores {
    /// How many of so many threads a copy of `bytes` should use. It is at least one.
    #[inline]
    pub(super) fn usable(&self, threads: usize, bytes: usize) -> usize {
        match self.count.load(Ordering::Relaxed) {
            0 => threads,
            busy => threads - self.unless_outdated(busy, bytes, Instant::now()).min(threads - 1),
        }
    }

    #[cold]
    fn unless_outdated(&self, busy: usize, bytes: usize, now: Instant) -> usize {
        let mut asked = self.asked.lock();
        let (since, questions) = asked.get_or_insert((now, 0));
        *questions += 1;
        let is_old = *questions > FEWEST_QUESTIONS && now - *since >= SHORTEST_MEMORY;
        if !is_old && bytes < LEAST_WORTH_PREEMPTIONS {
            return busy;
        }
        // All workers take part in this copy, and count anew.
        *asked = None;
        self.count.store(0, Ordering::Relaxed);
        0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::made_up::MIB;

    /// Each of so many workers has taken these times to wake.
    fn after_wakeups(workers: usize, times: &[Duration]) -> BusyCores {
        let cores = BusyCores::default();
        for _ in 0..workers {
            let mut delays = WorkerDelays::new(&cores);
            times.iter().for_each(|&time| delays.note_wakeup(time));
        }
        cores
    }

    fn after_delays(count: usize, time: Duration) -> BusyCores {
        after_wakeups(count, &[time; 2])
    }

    #[test]
    fn a_stall_of_all_workers_takes_no_thread_unless_it_repeats() {
        let (prompt, late) = (Duration::from_micros(50), Duration::from_micros(900));
        let usable = |times: &[Duration]| after_wakeups(13, times).usable(14, MIB);
        assert_eq!([usable(&[late]), usable(&[prompt, late, prompt, late])], [14, 14]);
        assert_eq!(usable(&[prompt, late, late]), 1);
    }

    #[test]
    fn a_worker_that_never_sleeps_counts_from_its_second_delay() {
        let cores = BusyCores::default();
        let mut delays = WorkerDelays::new(&cores);
        let usable = [(); 3].map(|()| {
            delays.note_delay(LEAST_PREEMPTION);
            cores.usable(14, MIB)
        });
        assert_eq!(usable, [14, 13, 12]);
    }

    #[test]
    fn each_preempted_worker_takes_one_thread_from_a_small_copy_and_none_from_a_large_one() {
        let usable = |count, micros, bytes| {
            after_delays(count, Duration::from_micros(micros)).usable(14, bytes)
        };
        assert_eq!([usable(13, 50, MIB), usable(5, 3000, MIB), usable(99, 3000, MIB)], [14, 9, 1]);
        assert_eq!(usable(99, 3000, 256 * MIB), 14);
    }

    #[test]
    fn it_counts_anew_only_after_both_some_time_and_some_copies() {
        let start = Instant::now();
        let first_anew = |pause: Duration| {
            let cores = after_delays(3, LEAST_PREEMPTION);
            (0..1000).find(|&copy| cores.unless_outdated(3, MIB, start + pause * copy) == 0)
        };
        assert_eq!(first_anew(Duration::from_millis(1)), Some(200));
        assert_eq!(first_anew(Duration::from_secs(9)), Some(16));
    }
}
