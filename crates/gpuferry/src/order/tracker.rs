//! The pending reads and writes of one allocation.

use std::ops::Range;
use std::sync::OnceLock;

use parking_lot::Mutex;

use super::fence::Fence;
use crate::backend::{Access, SharedBackend};

/// Lists shorter than this aren't worth asking the device about.
const FIRST_SURVEY: usize = 32;

pub(crate) struct Tracker {
    pub(crate) backend: SharedBackend,
    /// The width and the pitch of its rows, if they are padded. Only traces use it.
    pub(crate) rows: OnceLock<[usize; 2]>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    pending: Vec<Pending>,
    survey_at: usize,
}

struct Pending {
    range: Range<usize>,
    access: Access,
    fence: Fence,
}

/// A range of addresses within a tracked allocation.
#[derive(Clone, Copy)]
pub(crate) struct Region<'a> {
    pub(crate) tracker: &'a Tracker,
    pub(crate) address: usize,
    pub(crate) bytes: usize,
}

/// What an operation does to a region.
#[derive(Clone, Copy)]
pub(crate) struct Use<'a> {
    pub(crate) region: Region<'a>,
    pub(crate) access: Access,
}

impl Tracker {
    pub(crate) fn new(backend: SharedBackend) -> Self {
        Self { backend, rows: OnceLock::new(), state: Mutex::default() }
    }

    /// Everything that must end before the allocation may be released.
    pub(crate) fn take_fences(&mut self) -> Vec<Fence> {
        let mut fences = Vec::new();
        for pending in self
            .state
            .get_mut()
            .pending
            .drain(..)
            .filter(|pending| !pending.fence.is_known_complete())
        {
            pending.fence.join(&mut fences);
        }
        fences
    }
}

impl<'a> Region<'a> {
    pub(crate) fn part(self, offset: usize, bytes: usize) -> Self {
        assert!(offset + bytes <= self.bytes, "callers check their ranges");
        Self { address: self.address + offset, bytes, ..self }
    }

    pub(crate) fn used(self, access: Access) -> Use<'a> {
        Use { region: self, access }
    }

    fn range(&self) -> Range<usize> {
        self.address..self.address + self.bytes
    }
}

impl Use<'_> {
    /// Adds the fences that this use must come after.
    pub(super) fn dependencies(&self, fences: &mut Vec<Fence>) {
        let range = self.region.range();
        for pending in &self.region.tracker.state.lock().pending {
            let overlaps = pending.range.start.max(range.start) < pending.range.end.min(range.end);
            let conflicts = pending.access == Access::Write || self.access == Access::Write;
            if overlaps && conflicts && !pending.fence.is_known_complete() {
                pending.fence.join(fences);
            }
        }
    }

    /// Notes that this use, queued after its dependencies, ends with `fence`.
    pub(super) fn record(&self, fence: &Fence) {
        let range = self.region.range();
        let mut state = self.region.tracker.state.lock();
        state.pending.retain(|old| {
            let covered = range.start <= old.range.start && old.range.end <= range.end;
            let implied = self.access == Access::Write
                || (old.access == Access::Read && fence.follows(&old.fence));
            !(old.fence.is_known_complete() || (covered && implied))
        });
        if state.pending.len() >= state.survey_at.max(FIRST_SURVEY) {
            state.pending.retain(|old| !old.fence.has_ended());
            state.survey_at = 2 * state.pending.len();
        }
        if !range.is_empty() {
            state.pending.push(Pending { range, access: self.access, fence: fence.clone() });
        }
    }
}
