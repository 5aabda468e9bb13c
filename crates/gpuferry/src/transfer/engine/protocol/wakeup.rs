//! Lets idle workers sleep without missing a notification.
//!
//! A worker reads the count of notifications, looks for work, and sleeps unless the count has
//! changed. To sleep, it sets its flag and then reads the count. To notify, a thread raises the count
//! and then reads the flags. Each has a sequentially consistent fence between its two steps, so at
//! least one of them sees the other's write.

use std::sync::OnceLock;

use super::sync::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence, thread};

pub(crate) struct Wakeup {
    notifications: AtomicU64,
    /// How many workers the latest notification was for.
    wanted: AtomicUsize,
    workers: Vec<Worker>,
}

struct Worker {
    thread: OnceLock<thread::Thread>,
    /// Whoever clears this unparks the thread.
    is_asleep: AtomicBool,
}

impl Wakeup {
    pub(crate) fn new(workers: usize) -> Self {
        let worker = |_| Worker { thread: OnceLock::new(), is_asleep: AtomicBool::new(false) };
        Self {
            notifications: AtomicU64::new(0),
            wanted: AtomicUsize::new(0),
            workers: (0..workers).map(worker).collect(),
        }
    }

    pub(crate) fn notifications(&self) -> u64 {
        self.notifications.load(Ordering::Acquire)
    }

    /// Makes the first `workers` look for work.
    pub(crate) fn notify(&self, workers: usize) {
        if workers > 0 {
            self.wanted.store(workers, Ordering::Relaxed);
            self.notifications.fetch_add(1, Ordering::Release);
            fence(Ordering::SeqCst);
            self.wake(workers);
        }
    }

    /// Puts worker `index` to sleep, unless there has been a notification since `seen`.
    pub(crate) fn sleep(&self, index: usize, seen: u64) {
        let Worker { thread, is_asleep } = &self.workers[index];
        thread.get_or_init(thread::current);
        is_asleep.swap(true, Ordering::AcqRel);
        fence(Ordering::SeqCst);
        if self.notifications() != seen {
            is_asleep.swap(false, Ordering::AcqRel);
            return;
        }
        while is_asleep.load(Ordering::Acquire) {
            thread::park();
        }
        // Each wake-up is a system call, so those who are up help to wake the rest. One that was
        // woken late, for a notification that it had seen, must not, or idle workers would keep
        // waking each other.
        if self.notifications() != seen {
            self.wake(self.wanted.load(Ordering::Relaxed));
        }
    }

    fn wake(&self, workers: usize) {
        for Worker { thread, is_asleep } in &self.workers[..workers] {
            if is_asleep.load(Ordering::Relaxed)
                && is_asleep.swap(false, Ordering::AcqRel)
                && let Some(thread) = thread.get()
            {
                thread.unpark();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::super::sync::model;
    use super::*;

    #[test]
    fn a_worker_that_is_woken_without_a_notification_wakes_nobody() {
        model(|| {
            let wakeup = Arc::new(Wakeup::new(2));
            wakeup.notify(2);
            wakeup.workers[1].is_asleep.store(true, Ordering::SeqCst);
            let shared = wakeup.clone();
            let sleeper = thread::spawn(move || shared.sleep(0, shared.notifications()));
            while !wakeup.workers[0].is_asleep.load(Ordering::SeqCst) {
                thread::yield_now();
            }
            wakeup.wake(1);
            sleeper.join().unwrap();
            assert!(wakeup.workers[1].is_asleep.load(Ordering::SeqCst));
        });
    }
}
