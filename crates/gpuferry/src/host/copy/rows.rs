//! Copies the runs along one or two axes. The hardware's prefetcher loses its way at gaps and at
//! the ends of pages, so each loop asks for the rows that come later.

use std::ptr::copy_nonoverlapping;

use super::StorePolicy;
use super::lines::{self, LINE};
use crate::layout::{Axis, Block, Side};

/// From this width on, a row is copied line by line.
pub(super) const WIDE: usize = 2 * LINE;
/// How many lines each loop asks for in advance.
pub(super) const LINES_AHEAD: usize = 64;
/// From this length on, a run is worth the vector loops' start.
pub(super) const LONG_RUN: usize = 32 << 10;

/// Runs at a fixed distance from each other.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub(super) source: *const u8,
    pub(super) destination: *mut u8,
    /// In the source.
    pub(super) width: usize,
    pub(super) axis: Axis,
}

impl Rows {
    /// The rows along a block's first axis, which may be missing.
    pub(super) fn of(block: &Block) -> Self {
        let [source, destination] = block.addresses.map(std::ptr::with_exposed_provenance_mut);
        Self { source, destination, width: block.run_on(Side::Source), axis: axis_of(block, 0) }
    }

    /// The rows from `index` on, which may lie beyond the last.
    #[inline(always)]
    pub(super) fn from(self, index: usize) -> Self {
        let extent = self.axis.extent.saturating_sub(index);
        Self { axis: Axis { extent, ..self.axis }, ..self.moved(self.axis, index) }
    }

    #[inline(always)]
    fn moved(self, axis: Axis, steps: usize) -> Self {
        let [source, destination] = axis.strides.map(|stride| stride.wrapping_mul(steps as isize));
        Self {
            source: self.source.wrapping_offset(source),
            destination: self.destination.wrapping_offset(destination),
            ..self
        }
    }

    /// Each row, and a later one to prefetch meanwhile.
    #[inline(always)]
    pub(super) fn each_with_later(self) -> impl Iterator<Item = [Self; 2]> {
        let (lead, extent) = (self.lead(), self.axis.extent);
        // The last rows prefetch themselves: what follows them may be another thread's.
        let later = move |index| if index + lead < extent { index + lead } else { index };
        (0..extent).map(move |index| [self.from(index), self.from(later(index))])
    }

    /// How many rows ahead to prefetch.
    pub(super) fn lead(&self) -> usize {
        let farthest = self.axis.strides.map(isize::unsigned_abs).into_iter().fold(1, usize::max);
        (LINES_AHEAD * LINE).div_ceil(farthest.min(self.width.next_multiple_of(LINE)))
    }
}

fn axis_of(block: &Block, index: usize) -> Axis {
    block.axes.get(index).copied().unwrap_or(Axis { extent: 1, strides: [0; 2] })
}

/// Copies a block of at most two axes, whose runs are shorter than [`WIDE`].
///
/// # Safety
/// As for [`block`](super::block).
pub(super) unsafe fn narrow(block: &Block) {
    let by_words = match block.run {
        1 => by_words::<1>,
        2..4 => by_words::<2>,
        4..8 => by_words::<4>,
        8..16 => by_words::<8>,
        16..32 => by_words::<16>,
        32..64 => by_words::<32>,
        _ => by_words::<64>,
    };
    // SAFETY: the caller's promise, and the word suits the width.
    unsafe { by_words(Rows::of(block), axis_of(block, 1)) }
}

/// # Safety
/// As for [`narrow`]; a row is at least one word, and less than two.
unsafe fn by_words<const WORD: usize>(first: Rows, outer: Axis) {
    let (lead, second_word) = (first.lead(), first.width - WORD);
    #[cfg(target_arch = "x86_64")]
    let shuffle = super::shuffle::Shuffle::of(&first);
    for index in 0..outer.extent {
        let rows = first.moved(outer, index);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the caller's promise, and these rows lie like the first.
        let rows = shuffle.map_or(rows, |shuffle| unsafe { shuffle.copy_most(rows) });
        for index in 0..rows.axis.extent {
            if index + lead < rows.axis.extent {
                let later = rows.from(index + lead);
                lines::prefetch(later.source);
                lines::prefetch_to_write(later.destination);
            }
            let Rows { source, destination, .. } = rows.from(index);
            // SAFETY: both words lie within the row. They overlap each other, but not the other side.
            unsafe {
                copy_nonoverlapping(source, destination, WORD);
                if second_word > 0 {
                    copy_nonoverlapping(
                        source.add(second_word),
                        destination.add(second_word),
                        WORD,
                    );
                }
            }
        }
    }
}

/// Copies rows of at least [`WIDE`] bytes.
///
/// # Safety
/// As for [`block`](super::block). The caller issues the store fence.
pub(super) unsafe fn wide(rows: Rows, stores: StorePolicy) {
    for pair in rows.each_with_later() {
        let [row, later] = pair.map(|row| [row.source.cast_mut(), row.destination]);
        // SAFETY: the caller's promise.
        unsafe { wide_row(row, later, rows.width, stores) };
    }
}

/// Copies one such row, and prefetches a `later` one. Both are a source and a destination.
/// Non-temporal stores serve only the lines that the row fills.
///
/// # Safety
/// As for [`wide`].
#[inline(always)]
pub(super) unsafe fn wide_row(
    [source, destination]: [*mut u8; 2],
    [later_source, later_start]: [*mut u8; 2],
    width: usize,
    stores: StorePolicy,
) {
    lines::prefetch(later_source.wrapping_add(width - 1));
    lines::prefetch(later_source);
    let head = destination.addr().wrapping_neg() % LINE;
    let tail = width - (width - head) % LINE;
    let later_end = later_start.wrapping_add(width);
    for (edge, byte) in [(later_start, later_start), (later_end, later_end.wrapping_sub(1))] {
        if !edge.addr().is_multiple_of(LINE) {
            lines::prefetch_to_write(byte);
        }
    }
    // SAFETY: the head, the lines and the tail tile the row, and the head aligns the lines.
    unsafe {
        copy_nonoverlapping(source, destination, head);
        for at in (head..tail).step_by(LINE) {
            lines::prefetch(later_source.wrapping_add(at + LINE - 1));
            if stores == StorePolicy::NonTemporal {
                lines::copy_non_temporal(source.add(at), destination.add(at));
            } else {
                lines::prefetch_to_write(later_start.wrapping_add(at));
                copy_nonoverlapping(source.add(at), destination.add(at), LINE);
            }
            if stores == StorePolicy::Demoted {
                lines::demote_behind(destination.add(at));
            }
        }
        if stores == StorePolicy::Demoted && tail < width {
            lines::demote_behind(destination.add(tail));
        }
        copy_nonoverlapping(source.add(tail), destination.add(tail), width - tail);
    }
}
