//! Device memory in which slices lie in the host's order, each in a tile.
#![forbid(unsafe_code)]

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::error::Result;
use crate::memory::{Allocation, DevicePool};

/// Enough to keep a download's slots busy while further tiles are packed.
const MOST_TILES: usize = 12;
/// The kernel moves its widest words only between addresses that are aligned for them.
const TILE_ALIGNMENT: usize = 256;

pub(super) struct Scratch {
    tile_bytes: usize,
    tiles: usize,
    free_tiles: Mutex<Vec<usize>>,
    _memory: Allocation,
}

/// The scratch memory that the unfinished plans of one lane share, however many they are.
#[derive(Default)]
pub(super) struct SharedScratch(Mutex<Weak<Scratch>>);

impl SharedScratch {
    /// For a copy of `bytes`. It fails rather than make room, which would wait for other streams.
    pub(super) fn get(
        &self,
        pool: &Arc<DevicePool>,
        bytes: usize,
        slice_bytes: usize,
    ) -> Result<Arc<Scratch>> {
        let (needed, in_use) = (slice_bytes.min(bytes), self.0.lock().upgrade());
        let (tile_bytes, tiles) = match in_use {
            None => (needed, bytes.div_ceil(slice_bytes).min(MOST_TILES)),
            Some(same) if same.tile_bytes >= needed && same.tiles == MOST_TILES => return Ok(same),
            // Sizes that double keep the sum of all within twice the last.
            Some(smaller) => (needed.max(smaller.tile_bytes).next_power_of_two(), MOST_TILES),
        };
        let tile_bytes = tile_bytes.next_multiple_of(TILE_ALIGNMENT);
        let memory = pool.allocate_if_free(tiles * tile_bytes)?;
        let start = memory.region().address;
        let free_tiles = Mutex::new((0..tiles).map(|tile| start + tile * tile_bytes).collect());
        let scratch = Arc::new(Scratch { tile_bytes, tiles, free_tiles, _memory: memory });
        *self.0.lock() = Arc::downgrade(&scratch);
        Ok(scratch)
    }
}

impl Scratch {
    /// The address of a free tile.
    pub(super) fn take_tile(&self) -> Option<usize> {
        self.free_tiles.lock().pop()
    }

    pub(super) fn give_back(&self, tile: usize) {
        self.free_tiles.lock().push(tile);
    }
}
