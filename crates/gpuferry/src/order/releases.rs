//! Keeps what was dropped alive until the work that uses it has ended, so that no drop waits.
//!
//! A device has one such list. Releasing some things may stall, or run a user's code, so each call
//! names the kinds that it can afford to release.

use parking_lot::Mutex;

use super::fence::Fence;
use super::fence_list::FenceList;
use crate::backend::callback;
use crate::error::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReleaseKind {
    /// Freeing it stalls on a device without memory pools.
    DeviceMemory,
    /// Unloading it may wait for the whole device.
    Module,
    /// Our reference to a user's buffer. Releasing the last one lists the buffer itself.
    BufferReference,
    /// Its `Drop` may lock or panic, so only the documented calls release it, under no lock.
    UserBuffer,
    /// Memory that other libraries have used, which waits for an event of the whole device.
    SharedMemory,
}

#[derive(Default)]
pub(crate) struct PendingReleases(Mutex<State>);

/// Dropping it releases the resource.
type Owner = Box<dyn Send>;

#[derive(Default)]
struct State {
    waiting: FenceList<Entry>,
    /// By kind, so that a call never looks through what it can't release.
    unused: [Vec<Owner>; 5],
}

struct Entry {
    kind: ReleaseKind,
    /// Those other than the one that it is listed under.
    fences: Vec<Fence>,
    owner: Owner,
}

impl State {
    fn insert(&mut self, mut entry: Entry) {
        match entry.fences.pop() {
            Some(fence) => self.waiting.insert(fence, entry),
            None => self.unused[entry.kind as usize].push(entry.owner),
        }
    }

    fn find_unused(&mut self) {
        while self.waiting.streams() > 0 {
            let ended = self.waiting.take_ended(|fence| fence.has_ended().then_some(()));
            let mut have_more_fences = false;
            for entry in ended.into_iter().flat_map(|((), entries)| entries) {
                have_more_fences |= !entry.fences.is_empty();
                self.insert(entry);
            }
            if !have_more_fences {
                break;
            }
        }
    }

    fn fences(&self, is_wanted: impl Fn(ReleaseKind) -> bool) -> Vec<Fence> {
        let entries = self.waiting.iter().filter(|(_, entry)| is_wanted(entry.kind));
        entries.flat_map(|(fence, entry)| entry.fences.iter().chain([fence])).cloned().collect()
    }
}

impl PendingReleases {
    pub(crate) fn hold(&self, kind: ReleaseKind, fences: Vec<Fence>, owner: impl Send + 'static) {
        self.0.lock().insert(Entry { kind, fences, owner: Box::new(owner) });
    }

    /// Releases whatever of these kinds is no longer in use, one kind after another.
    pub(crate) fn release(&self, kinds: &[ReleaseKind]) {
        self.0.lock().find_unused();
        for &kind in kinds {
            // Released after the lock, since releasing can be slow, and may add to the list.
            let unused = std::mem::take(&mut self.0.lock().unused[kind as usize]);
            drop_each(unused);
        }
    }

    /// The fences that things of this kind wait for. Those of one stream come in their order.
    pub(crate) fn fences(&self, kind: ReleaseKind) -> Vec<Fence> {
        self.0.lock().fences(|each| each == kind)
    }

    /// Waits for the work on everything of these kinds that is held so far, and releases it.
    pub(crate) fn flush(&self, kinds: &[ReleaseKind]) -> Result<()> {
        let fences = self.0.lock().fences(|kind| kinds.contains(&kind));
        let waited = wait_for_all(&fences);
        self.release(kinds);
        waited
    }
}

impl Drop for PendingReleases {
    fn drop(&mut self) {
        let mut state = std::mem::take(self.0.get_mut());
        if state.waiting.streams() == 0 && state.unused.iter().all(Vec::is_empty) {
            return;
        }
        callback::tear_down(move || {
            let _ = wait_for_all(&state.fences(|_| true));
            state.find_unused();
            // Work on what is left can't be proved to have ended.
            std::mem::forget(state.waiting);
            state.unused.into_iter().for_each(drop_each);
        });
    }
}

/// A user's panic has been printed by its hook, and is no fault of the call that happens to be running.
fn drop_each(owners: Vec<Owner>) {
    owners.into_iter().for_each(|owner| drop(callback::contain(|| drop(owner))));
}

fn wait_for_all(fences: &[Fence]) -> Result<()> {
    fences.iter().map(Fence::wait).fold(Ok(()), Result::and)
}
