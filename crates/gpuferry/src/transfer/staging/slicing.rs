//! How a staged copy is cut up, how many threads it deserves, and how they store.
#![forbid(unsafe_code)]

use crate::backend::{Direction, RawCopy};
use crate::host::copy::Stores;
use crate::host::pages::HUGE_PAGE;

/// Nothing overlaps a lone copy's first and last slice, so it wants at least this many.
const FEWEST_SLICES: usize = 8;
const SHORTEST_SLICE: usize = 512 << 10;
const PIECE: usize = 256 << 10;
/// About what a thread copies in the time that it takes to wake.
const LEAST_PER_THREAD: usize = 512 << 10;
/// A smaller download fits the cache, where the caller is likely to want it.
const LEAST_STREAMED: usize = 4 << 20;

/// The circumstances of a staged copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pace {
    /// Nothing hides its start and its end.
    Alone,
    /// A download into pages that fault when touched.
    FreshPages,
    /// One of many that follow each other closely.
    Pipelined,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Slicing {
    /// How many workers join the waiting thread.
    pub(super) helpers: usize,
    /// What one thread copies at a time.
    pub(super) piece_bytes: usize,
    /// What the device copies at a time.
    slice_bytes: usize,
    /// How much shorter the first slice is.
    phase: usize,
    total: usize,
    /// `None` for an upload.
    download_stores: Option<Stores>,
}

impl Slicing {
    /// `slot_bytes` is a power of two.
    pub(super) fn new(copy: RawCopy, pace: Pace, workers: usize, slot_bytes: usize) -> Self {
        // Threads that touch one fresh huge page would each clear it, so each takes whole ones.
        let by_huge_pages = pace == Pace::FreshPages && copy.bytes >= 4 * HUGE_PAGE;
        let piece_bytes = if by_huge_pages { HUGE_PAGE } else { PIECE };
        let (slice_bytes, crew) = match pace {
            Pace::Pipelined => (slot_bytes, workers),
            _ => (
                (copy.bytes / FEWEST_SLICES)
                    .next_power_of_two()
                    .max(SHORTEST_SLICE)
                    .max(piece_bytes)
                    .min(slot_bytes),
                (copy.bytes / piece_bytes.max(LEAST_PER_THREAD)).clamp(1, workers),
            ),
        };
        let download_stores = (copy.direction == Direction::Download).then_some(match pace {
            // Clearing a page has just brought it into the cache.
            Pace::FreshPages => Stores::Plain,
            Pace::Alone if copy.bytes < LEAST_STREAMED => Stores::Plain,
            _ => Stores::Streaming,
        });
        let phase = if by_huge_pages { copy.destination % HUGE_PAGE.min(slice_bytes) } else { 0 };
        Self {
            helpers: crew - 1,
            piece_bytes,
            slice_bytes,
            phase,
            total: copy.bytes,
            download_stores,
        }
    }

    /// Streaming stores fill a slot faster, but the device reads it faster from the cache.
    /// So an upload favours whichever of the two is behind.
    pub(super) fn stores(&self, uploads_back_up: bool) -> Stores {
        self.download_stores.unwrap_or(if uploads_back_up {
            Stores::Cached
        } else {
            Stores::Streaming
        })
    }

    /// Where the slice that starts at `offset` ends.
    pub(super) fn end_of_slice(&self, offset: usize) -> usize {
        (offset + self.slice_bytes - (offset + self.phase) % self.slice_bytes).min(self.total)
    }
}
