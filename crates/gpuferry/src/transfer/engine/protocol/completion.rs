//! An outcome that is set once, and those who wait for it.

use std::ops::DerefMut;
use std::sync::PoisonError;

use super::sync::{AtomicBool, Mutex, Ordering};

pub(crate) struct Completion<T, W> {
    /// Lets a waiting thread poll without the lock.
    is_complete: AtomicBool,
    state: Mutex<(Option<T>, W)>,
}

impl<T: Clone, W: Default> Completion<T, W> {
    pub(crate) fn new() -> Self {
        Self { is_complete: AtomicBool::new(false), state: Mutex::new((None, W::default())) }
    }

    /// Returns the waiters, whom the caller has to wake.
    #[must_use]
    pub(crate) fn complete(&self, outcome: T) -> W {
        let mut state = self.lock();
        state.0 = Some(outcome);
        self.is_complete.store(true, Ordering::Release);
        std::mem::take(&mut state.1)
    }

    pub(crate) fn outcome(&self) -> Option<T> {
        self.is_complete.load(Ordering::Acquire).then(|| self.lock().0.clone()).flatten()
    }

    /// Gives the outcome, or else lets `add` add a waiter whom `complete` is sure to return.
    pub(crate) fn subscribe(&self, add: impl FnOnce(&mut W)) -> Option<T> {
        let mut state = self.lock();
        if state.0.is_none() {
            add(&mut state.1);
        }
        state.0.clone()
    }

    fn lock(&self) -> impl DerefMut<Target = (Option<T>, W)> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
