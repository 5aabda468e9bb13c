//! Runs the engine's protocols between threads in every interleaving. A lost wake-up shows as a
//! deadlock, and a missing ordering as a race on a cell.

#[path = "../src/transfer/engine/protocol/claims.rs"]
mod claims;
#[path = "../src/transfer/engine/protocol/completion.rs"]
mod completion;
#[path = "../src/transfer/engine/protocol/wakeup.rs"]
mod wakeup;

mod sync {
    pub(crate) use loom::sync::Mutex;
    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence};
    pub(crate) use loom::{model, thread};
}

use std::sync::Arc;

use loom::cell::Cell;

use self::claims::Claims;
use self::completion::Completion;
use self::sync::{AtomicUsize, Ordering, thread};
use self::wakeup::Wakeup;

/// Some memory that only `protocol` guards.
struct Guarded<P, const N: usize> {
    protocol: P,
    bytes: [Cell<u8>; N],
}

// SAFETY: loom runs one thread at a time, and fails the test if two accesses of a cell could race.
unsafe impl<P: Sync, const N: usize> Sync for Guarded<P, N> {}

fn guarded<P, const N: usize>(protocol: P) -> Arc<Guarded<P, N>> {
    Arc::new(Guarded { protocol, bytes: std::array::from_fn(|_| Cell::new(0)) })
}

fn spawn<T: Send + Sync + 'static, R: 'static>(
    shared: &Arc<T>,
    work: impl FnOnce(&T) -> R + 'static,
) -> thread::JoinHandle<R> {
    let shared = shared.clone();
    thread::spawn(move || work(&shared))
}

#[test]
fn each_byte_is_claimed_once_and_whoever_sees_the_end_sees_them_all() {
    fn copy(Guarded { protocol, bytes }: &Guarded<Claims, 5>) -> usize {
        let mut last_portions = 0;
        while let Some(portion) = protocol.claim(2) {
            bytes[portion.clone()].iter().for_each(|byte| byte.set(byte.get() + 1));
            last_portions += usize::from(protocol.finish(portion));
        }
        assert!(protocol.are_all_taken());
        assert!(!protocol.are_all_finished() || bytes.iter().all(|byte| byte.get() == 1));
        last_portions
    }
    loom::model(|| {
        let task = guarded(Claims::new(5));
        let worker = spawn(&task, copy);
        assert_eq!(copy(&task) + worker.join().unwrap(), 1);
        assert!(task.protocol.are_all_finished());
    });
}

#[test]
fn a_waiter_gets_the_outcome_or_is_woken_and_then_sees_the_bytes() {
    fn wait(job: &Guarded<Completion<u8, Vec<thread::Thread>>, 1>) {
        let known = job.protocol.outcome();
        let mut outcome =
            known.or_else(|| job.protocol.subscribe(|threads| threads.push(thread::current())));
        while outcome.is_none() {
            thread::park();
            outcome = job.protocol.outcome();
        }
        assert_eq!((outcome, job.bytes[0].get()), (Some(7), 1));
    }
    loom::model(|| {
        let job = guarded(Completion::new());
        let waiters = [spawn(&job, wait), spawn(&job, wait)];
        job.bytes[0].set(1);
        job.protocol.complete(7).iter().for_each(thread::Thread::unpark);
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
    });
}

/// Each worker runs the pool's loop until it has seen all the tasks.
fn serve_tasks(workers: usize, tasks: usize, preemptions: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let pool = Arc::new((Wakeup::new(workers), AtomicUsize::new(0)));
        let serve = |index| {
            spawn(&pool, move |(wakeup, posted)| {
                loop {
                    let seen = wakeup.notifications();
                    if posted.load(Ordering::Relaxed) == tasks {
                        break;
                    }
                    wakeup.sleep(index, seen);
                }
            })
        };
        let threads = Vec::from_iter((0..workers).map(serve));
        for task in 1..=tasks {
            pool.1.store(task, Ordering::Relaxed);
            pool.0.notify(workers);
        }
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_worker_never_sleeps_through_a_notification() {
    serve_tasks(1, 3, 4);
}

#[test]
fn workers_that_wake_each_other_leave_none_asleep() {
    serve_tasks(2, 1, 2);
    serve_tasks(2, 2, 1);
}
