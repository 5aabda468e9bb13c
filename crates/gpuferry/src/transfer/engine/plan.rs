//! One staged copy of a job: its bytes, how they are cut into slices, and the steps of each slice.
#![forbid(unsafe_code)]

use std::sync::Arc;

use parking_lot::Mutex;

use super::job::RunningJob;
use super::slicing::Slicing;
use crate::backend::Direction;
use crate::error::Result;
use crate::memory::{Allocation, DevicePool};
use crate::trace::record::Label;
use crate::transfer::raw_copy::RawCopy;

/// Enough to keep a download's slots busy while further tiles are packed.
const MOST_TILES: usize = 12;
/// The kernel moves its widest words only between addresses that are aligned for them.
const TILE_ALIGNMENT: usize = 256;

/// While one exists, its job has no outcome, so the job's memory is valid.
pub(super) struct Plan {
    pub(super) copy: RawCopy,
    pub(super) slicing: Slicing,
    /// With this, the device stage has a kernel.
    pub(super) scratch: Option<Scratch>,
    pub(super) label: Option<Box<Label>>,
    /// Last, so that the rest is released by the time that the job completes.
    pub(super) job: Arc<RunningJob>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    /// Workers copy between the user's memory and the slot.
    HostCopy,
    /// A copy engine copies between the slot and the device: to the bytes' place, or to a tile.
    Dma,
    /// A kernel copies between the tile and the bytes' places.
    Kernel,
}

impl Plan {
    pub(super) fn steps(&self) -> &'static [Step] {
        match (self.copy.direction == Direction::Upload, self.scratch.is_some()) {
            (true, false) => &[Step::HostCopy, Step::Dma],
            (true, true) => &[Step::HostCopy, Step::Dma, Step::Kernel],
            (false, false) => &[Step::Dma, Step::HostCopy],
            (false, true) => &[Step::Kernel, Step::Dma, Step::HostCopy],
        }
    }
}

/// Device memory in which slices lie in the host's order, each in a tile.
pub(super) struct Scratch {
    free_tiles: Mutex<Vec<usize>>,
    _memory: Allocation,
}

impl Scratch {
    /// It fails rather than make room, which would wait for other streams.
    pub(super) fn new(pool: &Arc<DevicePool>, bytes: usize, slice_bytes: usize) -> Result<Self> {
        let tile_bytes = slice_bytes.min(bytes).next_multiple_of(TILE_ALIGNMENT);
        let tiles = bytes.div_ceil(slice_bytes).min(MOST_TILES);
        let memory = pool.allocate_if_free(tiles * tile_bytes)?;
        let start = memory.region().address;
        let free_tiles = (0..tiles).map(|tile| start + tile * tile_bytes).collect();
        Ok(Self { free_tiles: Mutex::new(free_tiles), _memory: memory })
    }

    /// The address of a free tile.
    pub(super) fn take_tile(&self) -> Option<usize> {
        self.free_tiles.lock().pop()
    }

    pub(super) fn give_back(&self, tile: usize) {
        self.free_tiles.lock().push(tile);
    }
}
