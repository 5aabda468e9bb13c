//! The process's pending saves. One thread writes them, in the order of their calls.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Once};
use std::task::Waker;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::interrupts::Interrupts;
use super::order::SaveOrder;
use super::writer::Contents;
use crate::backend::callback;
use crate::error::{Error, Result};
use crate::host::process::{self, ProcessId};
use crate::host::threads;
use crate::transfer::engine::Completion;

/// A further save waits for the oldest, however small they are.
pub(super) const MOST_PENDING: usize = 256;

/// The thread that writes never takes this lock, so a fork can't find it held by that one.
static QUEUE: Mutex<Option<Queue>> = Mutex::new(None);

struct Queue {
    process: ProcessId,
    writer: Sender<(Arc<Save>, SaveOrder, Contents)>,
    /// The oldest first. Those that have ended are taken out by later calls.
    saves: VecDeque<Arc<Save>>,
}

pub(super) struct Save {
    pub(super) destination: PathBuf,
    /// The size of its snapshot.
    pub(super) bytes: usize,
    pub(super) process: ProcessId,
    pub(super) completion: Completion<Result<()>, Option<Waker>>,
}

impl Save {
    pub(super) fn new(destination: PathBuf, bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            destination,
            bytes,
            process: ProcessId::default(),
            completion: Completion::new(),
        })
    }

    pub(super) fn has_ended(&self) -> bool {
        self.completion.outcome().is_some()
    }
}

/// The oldest first.
pub(super) fn pending() -> Vec<Arc<Save>> {
    let mut queue = lock();
    let Some(Queue { saves, .. }) = &mut *queue else { return Vec::new() };
    saves.retain(|save| !save.has_ended());
    saves.iter().cloned().collect()
}

/// # Safety
/// As for [`Contents::write`], for as long as the contents exist.
pub(super) unsafe fn push(order: SaveOrder, contents: Contents) -> Result<Arc<Save>> {
    // The driver's exit handlers have to come after ours, and so ours is added again after those.
    static ADDED: [Once; 2] = [const { Once::new() }; 2];
    ADDED[usize::from(contents.needs_gpu())].call_once(|| process::at_exit(finish_at_exit));
    let (save, mut queue) = (Save::new(order.destination.clone(), contents.tensor_bytes()), lock());
    let queue = match &mut *queue {
        Some(queue) => queue,
        none => none.insert(start()?),
    };
    queue.writer.send((save.clone(), order, contents)).expect("the thread never ends");
    queue.saves.push_back(save.clone());
    Ok(save)
}

/// A forked child has neither its parent's thread nor its saves.
fn lock() -> MutexGuard<'static, Option<Queue>> {
    let mut queue = QUEUE.lock();
    std::mem::forget(queue.take_if(|queue| !queue.process.is_current()));
    queue
}

fn start() -> Result<Queue> {
    let (writer, received) = mpsc::channel::<(Arc<Save>, SaveOrder, Contents)>();
    let write_all = move || {
        for (save, order, contents) in received {
            // SAFETY: the promise of `push`'s caller.
            let write = || unsafe { contents.write(&order, &mut Interrupts::default()) };
            let outcome = catch_unwind(AssertUnwindSafe(write)).unwrap_or_else(|_| {
                Err(Error::unwritable(
                    &save.destination,
                    std::io::Error::other("gpuferry panicked"),
                ))
            });
            if let Some(waker) = save.completion.complete(outcome) {
                drop(callback::contain(|| waker.wake()));
            }
        }
    };
    threads::spawn("gpuferry-saves".into(), write_all)
        .map_err(|error| Error::NoThread { reason: error.to_string() })?;
    Ok(Queue { process: ProcessId::default(), writer, saves: VecDeque::new() })
}

extern "C" fn finish_at_exit() {
    // A fork may have left the lock held by one of the program's threads.
    let last = QUEUE.try_lock_for(Duration::from_secs(1)).and_then(|queue| {
        queue.as_ref().filter(|queue| queue.process.is_current())?.saves.back().cloned()
    });
    while last.as_ref().is_some_and(|last| !last.has_ended()) {
        std::thread::sleep(Duration::from_millis(1));
    }
}
