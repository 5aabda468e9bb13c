//! Runs operations one at a time, in a legal order that depends only on a seed and on the calls.
//!
//! Each operation draws a key, and is held back. When the host needs one, held operations are let
//! go, the lowest key first among those whose dependencies have gone, until that one has. Each
//! then waits for the one that was let go before it.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;

use super::clock::Step;
use crate::host::backoff;

/// A program may wait for a callback by its own means, and a kernel may wait for the program. So
/// after this long with no progress at all, operations go on out of turn.
const PATIENCE: Duration = Duration::from_millis(500);
/// One operation in this many is let go at once, so that some run before the next are queued.
const EAGER_SHARE: u8 = 8;

/// Disconnects when an operation has ended.
type Ended = Receiver<()>;

pub(super) struct Shuffler {
    seed: u64,
    state: Mutex<State>,
    /// Counts the operations that were queued, and those that have ended.
    progress: AtomicU64,
    /// Counts only those that have ended.
    ends: AtomicU64,
}

struct State {
    /// By stream, the oldest first. None is empty.
    held: BTreeMap<usize, VecDeque<Held>>,
    last_let_go: Ended,
}

struct Held {
    key: u64,
    number: u64,
    after: Vec<Step>,
    ended: Ended,
    predecessor: Sender<Ended>,
}

/// An operation's right to run. Dropping it passes the turn on.
pub(super) struct Turn {
    shuffler: Arc<Shuffler>,
    predecessor: Receiver<Ended>,
    _running: Sender<()>,
}

impl Shuffler {
    pub(super) fn new(seed: u64) -> Arc<Self> {
        let state = State { held: BTreeMap::new(), last_let_go: channel().1 };
        Arc::new(Self {
            seed,
            state: Mutex::new(state),
            progress: AtomicU64::new(0),
            ends: AtomicU64::new(0),
        })
    }

    /// Everything in `after` was held before this.
    pub(super) fn hold(self: &Arc<Self>, step: Step, after: Vec<Step>) -> Turn {
        // Drawn from the step alone, so that a change to one stream's work leaves the others' keys.
        let mix = |seed, part| Rng::with_seed(seed).u64(..) ^ part;
        let mut random = Rng::with_seed(mix(mix(self.seed, step.stream as u64), step.number));
        let ((running, ended), (tell, told)) = (channel(), channel());
        let held =
            Held { key: random.u64(..), number: step.number, after, ended, predecessor: tell };
        self.state.lock().held.entry(step.stream).or_default().push_back(held);
        self.progress.fetch_add(1, Ordering::Relaxed);
        if random.u8(..EAGER_SHARE) == 0 {
            self.let_go_through(step);
        }
        Turn { shuffler: self.clone(), predecessor: told, _running: running }
    }

    pub(super) fn let_go_through(&self, step: Step) {
        let mut state = self.state.lock();
        while state.holds(step) && state.let_one_go() {}
    }

    /// Answers a query about an operation so that timing has no say. If it is held, the answer is no,
    /// and one operation is let go. Otherwise this waits until `has_ended`, or until patience is out.
    pub(super) fn query(&self, step: Step, has_ended: impl Fn() -> bool) -> bool {
        let mut state = self.state.lock();
        if state.holds(step) {
            state.let_one_go();
            return false;
        }
        drop(state);
        patiently(&self.ends, || backoff::poll(PATIENCE, &has_ended).then_some(())).is_some()
    }
}

/// Repeats an attempt that takes up to `PATIENCE`, for as long as `progress` keeps changing.
fn patiently<T>(progress: &AtomicU64, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    loop {
        let seen = progress.load(Ordering::Relaxed);
        let outcome = attempt();
        if outcome.is_some() || progress.load(Ordering::Relaxed) == seen {
            return outcome;
        }
    }
}

impl State {
    fn holds(&self, step: Step) -> bool {
        self.held.get(&step.stream).is_some_and(|line| line[0].number <= step.number)
    }

    fn let_one_go(&mut self) -> bool {
        let ready = self
            .held
            .iter()
            .filter(|(_, line)| !line[0].after.iter().any(|&step| self.holds(step)));
        let stream = ready.min_by_key(|(_, line)| line[0].key).map(|(&stream, _)| stream);
        let Some(next) = stream.and_then(|stream| self.held.get_mut(&stream)?.pop_front()) else {
            return false;
        };
        self.held.retain(|_, line| !line.is_empty());
        let _ = next.predecessor.send(std::mem::replace(&mut self.last_let_go, next.ended));
        true
    }
}

impl Turn {
    pub(super) fn wait(&self) {
        let told =
            patiently(&self.shuffler.progress, || self.predecessor.recv_timeout(PATIENCE).ok());
        let predecessor = told.or_else(|| {
            let mut state = self.shuffler.state.lock();
            while state.let_one_go() {}
            self.predecessor.try_recv().ok()
        });
        if let Some(ended) = predecessor {
            let has_ended = || ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Disconnected);
            patiently(&self.shuffler.ends, || has_ended().then_some(()));
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.shuffler.progress.fetch_add(1, Ordering::Relaxed);
        self.shuffler.ends.fetch_add(1, Ordering::Relaxed);
    }
}
