//! What one chunk consists of, and where the chunks of a run come from.
#![forbid(unsafe_code)]

use std::ops::Range;

use super::operand::{Operand, Role};
use crate::backend::Direction;
use crate::error::Result;
use crate::order::Region;
use crate::route::Route;
use crate::transfer::RawCopy;
use crate::transfer::engine::{Traffic, Workload};

/// The chunks of a run. Each has a slot in device memory from its loading to its delivery.
pub(super) trait ChunkSource {
    /// What a trace calls the run.
    fn name(&self) -> &'static str {
        "pipeline"
    }
    /// `None` after the last. Fewer than the run's depth are undelivered.
    fn load(&mut self, chunk: usize) -> Result<Option<ChunkLayout>>;
    fn slot(&self, chunk: usize) -> Region<'_>;
    /// Its results have arrived, and nothing uses its memory any more.
    fn deliver(&mut self, _chunk: usize) -> Result<()> {
        Ok(())
    }
}

pub(super) struct ChunkLayout {
    pub(super) rows: Range<usize>,
    /// The further rows that inputs have, before and after.
    pub(super) halo: [usize; 2],
    /// The chunks before it and after it; `usize::MAX` where that is unknown.
    pub(super) neighbours: [usize; 2],
    /// The front of the device slot, which holds the outputs.
    pub(super) output_bytes: usize,
    /// In the order of the operands.
    pub(super) parts: Vec<Part>,
}

impl ChunkLayout {
    /// Its staged copies' place among those of the run, if all chunks are like this one.
    pub(super) fn workload(&self) -> Workload {
        let staged = |direction| self.copies(direction).filter(|(part, _)| part.is_staged());
        let bytes: usize = staged(Direction::Upload).map(|(_, copy)| copy.bytes()).sum();
        let traffic = if bytes == 0 || self.copies(Direction::Download).next().is_none() {
            Traffic::OneWay
        } else if staged(Direction::Download).next().is_none() {
            Traffic::DirectDownloads
        } else {
            Traffic::StagedBothWays
        };
        let [before, after] = self.neighbours.map(|chunks| chunks.saturating_mul(bytes));
        Workload::Pipelined { before, after, traffic }
    }

    /// The parts that have bytes to move in a direction, each with its copy.
    pub(super) fn copies(&self, direction: Direction) -> impl Iterator<Item = (&Part, RawCopy)> {
        self.parts.iter().filter_map(move |part| {
            let Operand { role, upload, .. } = &part.operand;
            match direction {
                _ if upload.bytes() == 0 => None,
                Direction::Upload => role.is_uploaded().then(|| (part, upload.clone())),
                _ => role.is_downloaded().then(|| (part, upload.reversed())),
            }
        })
    }
}

/// A chunk of one operand.
pub(super) struct Part {
    pub(super) operand: Operand,
    /// Where it lies in the device slot.
    offset: usize,
}

impl Part {
    /// A range of an operand's elements, at `offset` in `slot`.
    pub(super) fn new(
        whole: &Operand,
        elements: Range<usize>,
        slot: Region<'_>,
        offset: usize,
    ) -> Self {
        let bytes = elements.start * whole.element.bytes..elements.end * whole.element.bytes;
        let upload = whole.upload.host_stage(bytes.clone(), slot.part(offset, bytes.len()).address);
        Self { operand: Operand { upload, len: elements.len(), ..*whole }, offset }
    }

    pub(super) fn role(&self) -> Role {
        self.operand.role
    }

    pub(super) fn region<'a>(&self, slot: Region<'a>) -> Region<'a> {
        slot.part(self.offset, self.operand.upload.bytes())
    }

    pub(super) fn is_staged(&self) -> bool {
        self.operand.route == Route::Staged
    }
}
