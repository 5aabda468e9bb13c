//! Chooses the loops for a copy of any layout.

use std::convert::Infallible;
use std::mem::MaybeUninit;

use super::converter::Converter;
use super::lines;
use super::rows::{self, LONG_RUN, Rows, WIDE};
use super::stores::StorePolicy;
use super::vectors::InstructionSet;
use crate::layout::{Block, Conversion, Side};

/// It stays in a core's first cache.
const TILE_BYTES: usize = 16 << 10;

#[repr(align(64))]
struct Tile(#[allow(dead_code, reason = "it is used through its address")] [u8; TILE_BYTES]);

/// Copies or converts the bytes of a block, and touches no others. Afterwards they are ordered like plain
/// stores, in every mode.
///
/// # Safety
/// Both sides are valid host memory with exposed provenance, and no byte of the destination is in
/// the block twice. Nothing else writes either side, or reads the destination.
pub(crate) unsafe fn block(block: &Block, stores: StorePolicy) {
    // SAFETY: the caller's promise.
    unsafe {
        match block.conversion {
            Some(conversion) => convert(block, conversion, stores),
            None => copy(block, stores),
        }
    }
    if stores == StorePolicy::NonTemporal {
        lines::store_fence();
    }
}

/// # Safety
/// As for [`block`]. The caller issues the store fence.
unsafe fn copy(block: &Block, stores: StorePolicy) {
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
}

/// Short runs are packed first and unpacked afterwards, so that the casts get long ones.
///
/// # Safety
/// As for [`copy`].
#[inline(never)]
unsafe fn convert(block: &Block, conversion: Conversion, stores: StorePolicy) {
    let mut converter = Converter::new(conversion);
    if block.axes.is_empty() || block.run >= WIDE {
        return each_inner(block, 1, |part| {
            for [row, later] in Rows::of(part).each_with_later() {
                let sources = [row.source, later.source];
                // SAFETY: the caller's promise, for one run.
                unsafe { converter.convert(sources, row.destination, block.run, stores) };
            }
        });
    }
    let mut tiles = [(); 2].map(|()| MaybeUninit::<Tile>::uninit());
    let [read, written] = tiles.each_mut().map(|tile| tile.as_mut_ptr().expose_provenance());
    let most = TILE_BYTES / size_of::<u64>() * conversion.counted_element_bytes();
    let (bytes, granule) = (block.bytes(), block.granule(most));
    let step = most / granule * granule;
    for start in (0..bytes).step_by(step) {
        let Ok(()) =
            block.for_each_part::<Infallible>(start..bytes.min(start + step), &mut |part| {
                let (pack, unpack) = (
                    part.unconverted(Side::Source, read),
                    part.unconverted(Side::Destination, written),
                );
                let source = pack.addresses[usize::from(!pack.axes.is_empty())] as *const u8;
                // SAFETY: the caller's promise. The part's elements fit a tile in any type, and are
                // written there before they are read.
                unsafe {
                    if !pack.axes.is_empty() {
                        copy(&pack, StorePolicy::Plain);
                    }
                    if unpack.axes.is_empty() {
                        let destination = unpack.address(Side::Destination) as *mut u8;
                        converter.convert([source; 2], destination, part.bytes(), stores);
                    } else {
                        converter.convert(
                            [source; 2],
                            written as _,
                            part.bytes(),
                            StorePolicy::Plain,
                        );
                        copy(&unpack, stores);
                    }
                }
                Ok(())
            });
    }
}

/// # Safety
/// As for [`copy`].
unsafe fn by_rows(block: &Block, stores: StorePolicy) {
    // SAFETY: the caller's promise, and each loop gets the width and the axes that it takes.
    unsafe {
        match block.run {
            0 => {}
            1..WIDE => each_inner(block, 2, |plane| rows::narrow(plane)),
            WIDE..LONG_RUN => each_inner(block, 1, |part| rows::wide(Rows::of(part), stores)),
            _ => each_inner(block, 0, |run| {
                let Rows { source, destination, width, .. } = Rows::of(run);
                InstructionSet::best().copy(source, destination, width, stores)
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
    use super::StorePolicy::{Cached, Demoted, NonTemporal, Plain};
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
            let copy = Block { addresses, run, axes: (0..2).map(axis).collect(), conversion: None };
            // SAFETY: both sides lie within their vectors, and no stride is less than what it steps over.
            unsafe { block(&copy, [Plain, Cached, Demoted, NonTemporal][case % 4]) };
            assert!(to == expected, "{copy:?}");
        }
    }
}
