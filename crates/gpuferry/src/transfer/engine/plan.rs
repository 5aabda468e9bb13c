//! One staged copy of a job: its bytes, how they are cut into slices, and the steps of each slice.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::job::RunningJob;
use super::scratch::Scratch;
use super::slicing::Slicing;
use crate::backend::Direction;
use crate::trace::record::Label;
use crate::transfer::raw_copy::RawCopy;

/// While one exists, its job has no outcome, so the job's memory is valid.
pub(super) struct Plan {
    pub(super) copy: RawCopy,
    pub(super) slicing: Slicing,
    /// With this, the device stage has a kernel.
    pub(super) scratch: Option<Arc<Scratch>>,
    /// Without them, it has scratch memory, and the DMA reaches the user's own pinned memory.
    pub(super) uses_slots: bool,
    pub(super) label: Option<Box<Label>>,
    /// Last, so that the rest is released by the time that the job completes.
    pub(super) job: Arc<RunningJob>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    /// Workers copy or convert between the user's memory and the slot.
    HostCopy,
    /// A copy engine copies between the slot and the device: to the bytes' place, or to a tile.
    Dma,
    /// A kernel copies or converts between the tile and the bytes' places.
    Kernel,
}

impl Plan {
    pub(super) fn needs_slot(&self, step: Step) -> bool {
        self.uses_slots && step != Step::Kernel
    }

    pub(super) fn steps(&self) -> &'static [Step] {
        match (self.copy.direction == Direction::Upload, self.scratch.is_some()) {
            (true, _) if !self.uses_slots => &[Step::Dma, Step::Kernel],
            (false, _) if !self.uses_slots => &[Step::Kernel, Step::Dma],
            (true, false) => &[Step::HostCopy, Step::Dma],
            (true, true) => &[Step::HostCopy, Step::Dma, Step::Kernel],
            (false, false) => &[Step::Dma, Step::HostCopy],
            (false, true) => &[Step::Kernel, Step::Dma, Step::HostCopy],
        }
    }
}
