//! Pauses between the polls of a waiting thread.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

/// Waking a sleeping thread takes about as long as a slice, so short waits spin.
const SPIN: Duration = Duration::from_micros(500);
const SPINS_PER_PAUSE: usize = 16;
const LONGEST_NAP: Duration = Duration::from_millis(2);

/// Spins at first, then naps for a small share of the time already waited.
/// `Thread::unpark` cuts a nap short.
pub(crate) struct Backoff {
    since: Instant,
}

impl Backoff {
    pub(crate) fn new() -> Self {
        Self { since: Instant::now() }
    }

    /// Whether the next pause sleeps.
    pub(crate) fn sleeps(&self) -> bool {
        self.since.elapsed() >= SPIN
    }

    /// Starts anew if the caller has made progress, and pauses otherwise.
    pub(crate) fn pause_unless(&mut self, progressed: bool) {
        if progressed { *self = Self::new() } else { self.pause() }
    }

    pub(crate) fn pause(&self) {
        let waited = self.since.elapsed();
        if waited < SPIN {
            spin();
        } else {
            std::thread::park_timeout((waited / 16).min(LONGEST_NAP));
        }
    }
}

/// Polls until `is_done`, for at most `limit`, and returns its last answer.
pub(crate) fn poll(limit: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let backoff = Backoff::new();
    while !is_done() && backoff.since.elapsed() < limit {
        backoff.pause();
    }
    is_done()
}

/// Passes a microsecond or two. It doesn't yield: on a core that another thread keeps busy, that
/// would give milliseconds away, while a thread that sleeps gets its core back when it wakes.
pub(crate) fn spin() {
    for _ in 0..SPINS_PER_PAUSE {
        std::hint::spin_loop();
    }
}

/// A mutex for sections of microseconds that many busy threads enter. It spins for longer than a
/// plain one, since a thread that sleeps on it would hold up all behind it while it wakes.
#[derive(Default)]
pub(crate) struct BusyMutex<T>(Mutex<T>);

impl<T> BusyMutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        const ATTEMPTS: usize = 4000;
        for _ in 0..ATTEMPTS {
            if let Some(guard) = self.0.try_lock() {
                return guard;
            }
            std::hint::spin_loop();
        }
        self.0.lock()
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock()
    }
}
