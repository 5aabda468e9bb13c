//! Chooses the loops for a copy of any layout.

use std::convert::Infallible;
use std::mem::MaybeUninit;

use super::rows::{self, Rows, WIDE};
use super::{StorePolicy, copy, lines};
use crate::layout::{Block, Side};

/// From this length on, a run is worth the vector loops' start.
const LONG_RUN: usize = 32 << 10;
/// It stays in a core's first cache.
const TILE_BYTES: usize = 16 << 10;

#[repr(align(64))]
struct Tile(#[allow(dead_code, reason = "it is used through its address")] [u8; TILE_BYTES]);

/// Copies the bytes of a block, and touches no others. Afterwards they are ordered like plain
/// stores, in every mode.
///
/// # Safety
/// Both sides are valid host memory with exposed provenance, and no byte of the destination is in
/// the block twice. Nothing else writes either side, or reads the destination.
pub(crate) unsafe fn block(block: &Block, stores: StorePolicy) {
    let crossed = [Side::Source, Side::Destination]
        .into_iter()
        .find(|&side| block.run < WIDE && block.crossing(side).is_some());
    // SAFETY: the caller's promise, in each case for a part of the block.
    unsafe {
        match crossed {
            Some(side) => each_inner(&block.in_tiles(side), 2, |plane| transpose(plane)),
            None => by_rows(block, stores),
        }
    }
    if stores == StorePolicy::NonTemporal {
        lines::store_fence();
    }
}

/// # Safety
/// As for [`block`]. The caller issues the store fence.
unsafe fn by_rows(block: &Block, stores: StorePolicy) {
    // SAFETY: the caller's promise, and each loop gets the width and the axes that it takes.
    unsafe {
        match block.run {
            0 => {}
            1..WIDE => each_inner(block, 2, |plane| rows::narrow(plane)),
            WIDE..LONG_RUN => each_inner(block, 1, |part| rows::wide(Rows::of(part), stores)),
            _ => each_inner(block, 0, |run| {
                let Rows { source, destination, width, .. } = Rows::of(run);
                copy(source, destination, width, stores)
            }),
        }
    }
}

/// Takes each tile through a buffer, so that both sides are walked in their own order. Going
/// across rows instead would thrash the cache wherever their pitch is a power of two.
///
/// # Safety
/// As for [`block`]. The plane has two axes, the shorter first, and runs shorter than [`WIDE`].
unsafe fn transpose(plane: &Block) {
    let mut buffer = MaybeUninit::<Tile>::uninit();
    let address = buffer.as_mut_ptr().expose_provenance();
    let runs = TILE_BYTES / plane.run;
    let edge = plane.axes[0].extent.min(runs.isqrt());
    for tile in plane.tiles([edge, runs / edge]) {
        let tile = tile.in_order_of(Side::Source);
        // SAFETY: the caller's promise. The tile fits the buffer, and is written there before it is read.
        unsafe {
            by_rows(&tile.packed(Side::Destination, address).merged(), StorePolicy::Plain);
            by_rows(
                &tile.packed(Side::Source, address).in_order_of(Side::Destination),
                StorePolicy::Plain,
            );
        }
    }
}

fn each_inner(block: &Block, kept: usize, mut visit: impl FnMut(&Block)) {
    let Ok(()) = block.for_each_inner::<Infallible>(kept, &mut |inner| {
        visit(inner);
        Ok(())
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::Axis;

    #[test]
    fn every_loop_copies_exactly_its_runs() {
        let mut random = fastrand::Rng::with_seed(1);
        for case in 0..3000 {
            let run = random.usize(1..2 << [0, 1, 3, 4, 6, 8, 16][case % 7]);
            let extents = [0; 2].map(|_| random.usize(2..3 + (20_000 / run).isqrt()));
            // Each side has its own gaps, order of axes and directions.
            let [(source, source_len), (destination, destination_len)] = [0; 2].map(|_| {
                let (first, mut strides, mut len) = (random.usize(..2), [0; 2], run);
                let mut start = random.usize(..70);
                let margin = start + 70;
                for axis in [first, 1 - first] {
                    strides[axis] = (len + random.usize(..2) * random.usize(..20)) as isize;
                    len += strides[axis] as usize * (extents[axis] - 1);
                    if random.usize(..5) == 0 {
                        start += strides[axis] as usize * (extents[axis] - 1);
                        strides[axis] *= -1;
                    }
                }
                ((start, strides), len + margin)
            });
            let (mut from, mut to) = (vec![0; source_len], vec![7; destination_len]);
            random.fill(&mut from);
            let mut expected = to.clone();
            for index in 0..extents[0] * extents[1] {
                let index = [index % extents[0], index / extents[0]].map(|index| index as isize);
                let [read, written] = [source, destination].map(|(start, strides)| {
                    (start as isize + index[0] * strides[0] + index[1] * strides[1]) as usize
                });
                expected[written..][..run].copy_from_slice(&from[read..][..run]);
            }

            let axis = |axis: usize| Axis {
                extent: extents[axis],
                strides: [source.1[axis], destination.1[axis]],
            };
            let addresses = [
                from.as_ptr().expose_provenance() + source.0,
                to.as_mut_ptr().expose_provenance() + destination.0,
            ];
            let copy = Block { addresses, run, axes: (0..2).map(axis).collect() };
            // SAFETY: both sides lie within their vectors, and no stride is less than what it steps over.
            unsafe {
                block(
                    &copy,
                    [StorePolicy::Plain, StorePolicy::Cached, StorePolicy::NonTemporal][case % 3],
                )
            };
            assert!(to == expected, "{copy:?}");
        }
    }
}
