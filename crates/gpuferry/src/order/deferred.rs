//! Keeps what was dropped alive until the work that uses it has ended, so that no drop waits.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::fence::Fence;
use crate::backend::callback;
use crate::error::Result;

#[derive(Default)]
pub(crate) struct Deferred {
    state: Mutex<State>,
}

/// Dropping it releases the resource.
type Owner = Box<dyn Send>;

#[derive(Default)]
struct State {
    /// By the stream, and then the number, of each entry's last fence. So a collection stops at
    /// each stream's first running fence, however many entries are behind it.
    waiting: BTreeMap<usize, BTreeMap<u64, Vec<Entry>>>,
    unused: Vec<Owner>,
}

struct Entry {
    fences: Vec<Fence>,
    owner: Owner,
}

impl State {
    fn file(&mut self, entry: Entry) {
        match entry.fences.last().map(Fence::position) {
            Some((stream, number)) => {
                self.waiting.entry(stream).or_default().entry(number).or_default().push(entry)
            }
            None => self.unused.push(entry.owner),
        }
    }

    /// Removes the entries of one fence that has ended.
    fn take_ended(&mut self) -> Option<Vec<Entry>> {
        self.waiting.retain(|_, line| !line.is_empty());
        let mut fronts = self.waiting.values_mut().filter_map(BTreeMap::first_entry);
        let ended =
            fronts.find(|front| front.get()[0].fences.last().is_none_or(Fence::has_ended))?;
        Some(ended.remove())
    }

    fn take_unused(&mut self) -> Vec<Owner> {
        while let Some(entries) = self.take_ended() {
            for mut entry in entries {
                entry.fences.pop();
                self.file(entry);
            }
        }
        std::mem::take(&mut self.unused)
    }

    fn fences(&self) -> Vec<Fence> {
        let entries = self.waiting.values().flat_map(BTreeMap::values).flatten();
        entries.flat_map(|entry| entry.fences.clone()).collect()
    }
}

impl Deferred {
    pub(crate) fn hold(&self, fences: Vec<Fence>, owner: impl Send + 'static) {
        self.state.lock().file(Entry { fences, owner: Box::new(owner) });
    }

    /// Releases whatever is no longer in use.
    pub(crate) fn collect(&self) {
        // Released after the lock, since releasing can be slow.
        let unused = self.state.lock().take_unused();
        drop(unused);
    }

    /// Waits until everything held so far can be released, and releases it.
    pub(crate) fn flush(&self) -> Result<()> {
        let fences = self.state.lock().fences();
        let waited = wait_for_all(&fences);
        self.collect();
        waited
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        let mut state = std::mem::take(self.state.get_mut());
        if state.waiting.is_empty() && state.unused.is_empty() {
            return;
        }
        callback::tear_down(move || {
            let _ = wait_for_all(&state.fences());
            let unused = state.take_unused();
            // Work on what is left can't be proved to have ended.
            std::mem::forget(state.waiting);
            drop(unused);
        });
    }
}

fn wait_for_all(fences: &[Fence]) -> Result<()> {
    fences.iter().map(Fence::wait).fold(Ok(()), Result::and)
}
