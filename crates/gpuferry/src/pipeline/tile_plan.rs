//! Chooses the tiles of arrays that are cut along any of their axes.
#![forbid(unsafe_code)]

use super::plan::{
    ALIGNMENT, ROUND_ROWS, ROWS_PER_HALO_ROW, STAGED_DEPTH, STAGED_FIXED_COST_BYTES,
    best_chunk_rows,
};
use crate::error::{Error, Result};

/// Larger tiles gain little, and this keeps memory from growing with the arrays.
const LARGEST_BEST_BYTES: usize = 64 << 20;
/// Reading a store takes so much longer than a tile's transfer that its size matters little.
const STORE_TILE_BYTES: usize = 32 << 20;
/// Each of a store's tiles in flight takes host memory too.
const STORE_DEPTH: usize = 4;
/// Halos and a store's own chunks make a tile larger than the best, but by default not beyond this.
/// It is an eighth over a power of two, so that a thin halo doesn't halve the tiles of a round shape.
const LARGEST_TILE_BYTES: usize = 288 << 20;
/// The host reads shorter rows much more slowly.
const SHORTEST_RUN_BYTES: usize = 512;
/// A tile lines up with a further store's chunks if that makes it at most this many times as long.
const MOST_GROWTH: usize = 4;
/// A function gets copies of its inputs and makes its own results, which count towards the budget.
const COPIES: usize = 2;

/// An axis along which the arrays are cut. All numbers count indices of the inputs.
#[derive(Clone, Debug)]
pub struct TileAxis {
    /// The inputs' extent.
    pub extent: usize,
    /// On each side of an input's tile.
    pub halo: usize,
    /// The tiles' extent, if the user has fixed it.
    pub chunk: Option<usize>,
    /// Outputs have the first number of indices for each second number of the inputs'. Tiles are
    /// multiples of the second, and the last one takes any shorter remainder too.
    pub scale: (usize, usize),
    /// The first input's distance between neighbours, in bytes.
    pub stride: usize,
    /// The extents of the stores' own chunks, the most important first.
    pub store_chunks: Vec<usize>,
}

/// What the tiles are chosen for.
#[derive(Clone, Debug)]
pub struct TileRequest {
    /// At least one.
    pub axes: Vec<TileAxis>,
    /// Each input's bytes for one index along all of those axes.
    pub inputs: Vec<usize>,
    /// The same for the outputs.
    pub outputs: Vec<usize>,
    /// Whether an array is read or written a tile at a time.
    pub has_stores: bool,
    /// The most device memory to take.
    pub budget: Option<usize>,
}

#[derive(Debug)]
pub(super) struct TilePlan {
    pub(super) extents: Vec<usize>,
    pub(super) depth: usize,
    pub(super) slot_bytes: usize,
}

impl TilePlan {
    pub(super) fn new(request: &TileRequest, budget: usize) -> Result<Self> {
        let depth = if request.has_stores { STORE_DEPTH } else { STAGED_DEPTH };
        let mut extents = request.best_extents();
        // Rather fewer device slots than ones that hold little but halo.
        let halo_wide = request.axes.iter().zip(&extents).map(|(axis, &best)| match axis.chunk {
            Some(_) => best,
            None => best.min(axis.halo.saturating_mul(2).max(1)),
        });
        let limit = (budget / COPIES / depth).min(LARGEST_TILE_BYTES);
        let limit = limit.max(request.slot_bytes(&Vec::from_iter(halo_wide))).min(budget / COPIES);
        request.shrink(&mut extents, limit, TileAxis::store_multiple);
        request.shrink(&mut extents, limit, |axis| axis.scale.1);

        let slot_bytes = request.slot_bytes(&extents);
        let needed = slot_bytes.saturating_mul(COPIES);
        if needed > budget {
            return Err(Error::ChunkTooLarge { needed, budget });
        }
        let counts =
            request.axes.iter().zip(&extents).map(|(axis, &one)| axis.extent.div_ceil(one));
        let affordable = budget.checked_div(needed).unwrap_or(depth);
        let depth = depth.min(counts.fold(1, usize::saturating_mul)).min(affordable).max(1);
        Ok(Self { extents, depth, slot_bytes })
    }

    /// The budget that it uses up.
    pub(super) fn budget(&self) -> usize {
        COPIES * self.depth * self.slot_bytes
    }
}

impl TileRequest {
    /// It cuts the outermost axes in memory first, as that leaves the longest runs.
    fn best_extents(&self) -> Vec<usize> {
        let whole = |axis: &TileAxis| axis.chunk.unwrap_or(axis.extent).min(axis.extent).max(1);
        let (mut extents, best_bytes) =
            (Vec::from_iter(self.axes.iter().map(whole)), self.best_bytes());
        for position in self.free_axes() {
            let (axis, bytes) = (&self.axes[position], self.bytes(&extents, |_, extent| extent));
            let wanted =
                extents[position] as u128 * best_bytes as u128 / bytes.max(best_bytes) as u128;
            let wanted = (wanted as usize)
                .max(axis.halo.saturating_mul(ROWS_PER_HALO_ROW))
                .max(SHORTEST_RUN_BYTES.div_ceil(axis.stride.max(1)));
            let multiple = match axis.store_multiple() {
                1 if wanted >= 64 * ROUND_ROWS => ROUND_ROWS,
                multiple => multiple,
            };
            extents[position] =
                wanted.div_ceil(multiple).saturating_mul(multiple).min(extents[position]);
        }
        extents
    }

    fn best_bytes(&self) -> usize {
        if self.has_stores {
            return STORE_TILE_BYTES;
        }
        let all = self.bytes(&vec![0; self.axes.len()], |axis, _| axis.extent);
        let fixed_cost = STAGED_FIXED_COST_BYTES * (self.inputs.len() + self.outputs.len()).max(1);
        best_chunk_rows(all, 1, fixed_cost).clamp(1, LARGEST_BEST_BYTES)
    }

    /// Halves the axis that loses least to its halo, until a tile fits or each is one `multiple`.
    fn shrink(&self, extents: &mut [usize], limit: usize, multiple: fn(&TileAxis) -> usize) {
        while self.slot_bytes(extents) > limit {
            let longer = self.free_axes().filter(|&at| extents[at] > multiple(&self.axes[at]));
            let Some(at) = longer.rev().max_by_key(|&at| extents[at] / self.axes[at].halo.max(1))
            else {
                return;
            };
            let multiple = multiple(&self.axes[at]);
            extents[at] = extents[at].div_ceil(multiple) / 2 * multiple;
        }
    }

    /// The positions of those that the user has left open, the outermost in memory first.
    fn free_axes(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        let mut free =
            Vec::from_iter((0..self.axes.len()).filter(|&at| self.axes[at].chunk.is_none()));
        free.sort_by_key(|&at| std::cmp::Reverse(self.axes[at].stride));
        free.into_iter()
    }

    /// Room for the largest tile of every array.
    fn slot_bytes(&self, extents: &[usize]) -> usize {
        let longest = |axis: &TileAxis, extent: usize| extent.saturating_add(axis.scale.1 - 1);
        let inputs = self.cells(extents, |axis, extent| {
            longest(axis, extent).saturating_add(axis.halo.saturating_mul(2)).min(axis.extent)
        });
        let outputs =
            self.cells(extents, |axis, extent| axis.scaled(longest(axis, extent).min(axis.extent)));
        let aligned = |bytes: usize| bytes.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT);
        self.sizes([inputs, outputs]).map(aligned).fold(0, usize::saturating_add)
    }

    /// Of all arrays' tiles without their halos.
    fn bytes(&self, extents: &[usize], extent: impl Fn(&TileAxis, usize) -> usize) -> usize {
        let outputs = self.cells(extents, |axis, one| axis.scaled(extent(axis, one)));
        self.sizes([self.cells(extents, extent), outputs]).fold(0, usize::saturating_add)
    }

    fn cells(&self, extents: &[usize], extent: impl Fn(&TileAxis, usize) -> usize) -> usize {
        self.axes
            .iter()
            .zip(extents)
            .map(|(axis, &one)| extent(axis, one))
            .fold(1, usize::saturating_mul)
    }

    fn sizes(&self, [inputs, outputs]: [usize; 2]) -> impl Iterator<Item = usize> {
        let inputs = self.inputs.iter().map(move |bytes| bytes.saturating_mul(inputs));
        inputs.chain(self.outputs.iter().map(move |bytes| bytes.saturating_mul(outputs)))
    }
}

impl TileAxis {
    fn scaled(&self, extent: usize) -> usize {
        extent.saturating_mul(self.scale.0).div_ceil(self.scale.1)
    }

    /// Tiles that are multiples of this read and write few of the stores' chunks twice.
    fn store_multiple(&self) -> usize {
        let mut chunks = self.store_chunks.iter().map(|&chunk| chunk.max(1));
        let first = least_common_multiple(self.scale.1, chunks.next().unwrap_or(1));
        chunks.fold(first, |multiple, chunk| match least_common_multiple(multiple, chunk) {
            both if both / MOST_GROWTH <= multiple.max(chunk) => both,
            _ => multiple,
        })
    }
}

fn least_common_multiple(first: usize, second: usize) -> usize {
    let (mut divisor, mut rest) = (first, second);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (first / divisor).saturating_mul(second)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;

    /// A cube of floats in row-major order and a result like it, cut along these axes.
    fn cube(side: usize, axes: &[u32], halo: usize, store_chunks: &[usize]) -> TileRequest {
        let axis = |axis: &u32| TileAxis {
            extent: side,
            halo,
            chunk: None,
            scale: (1, 1),
            stride: 4 * side.pow(2 - axis),
            store_chunks: store_chunks.into(),
        };
        let cell = vec![4 * side.pow(3 - axes.len() as u32)];
        TileRequest {
            axes: axes.iter().map(axis).collect(),
            inputs: cell.clone(),
            outputs: cell,
            has_stores: !store_chunks.is_empty(),
            budget: None,
        }
    }

    fn extents(request: &TileRequest, budget: usize) -> Vec<usize> {
        let plan = TilePlan::new(request, budget).unwrap();
        assert!(plan.budget() <= budget);
        plan.extents
    }

    #[test]
    fn tiles_keep_long_runs() {
        assert_eq!(extents(&cube(512, &[0], 1, &[]), 80 * GIB), [23]);
        assert_eq!(extents(&cube(512, &[2], 1, &[]), 80 * GIB), [SHORTEST_RUN_BYTES / 4]);
        // Such runs would make this one's tiles larger than the largest.
        assert_eq!(extents(&cube(1024, &[2], 1, &[]), 80 * GIB), [32]);
        assert_eq!(extents(&cube(512, &[2, 1, 0], 1, &[]), 80 * GIB), [512, 512, 23]);
    }

    #[test]
    fn tiles_follow_the_stores_and_do_not_grow_with_them() {
        let plan = |side| TilePlan::new(&cube(side, &[0, 1, 2], 2, &[64, 96]), 80 * GIB).unwrap();
        for side in [1000, 100_000] {
            assert!(plan(side).extents.iter().all(|&extent| extent % 192 == 0 || extent == side));
            assert!(plan(side).slot_bytes <= LARGEST_TILE_BYTES);
        }
        // Here one of the store's chunks spans the axis.
        assert!(extents(&cube(1024, &[2], 0, &[1024]), 80 * GIB)[0] <= 32);
    }

    #[test]
    fn any_budget_is_kept_or_refused() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut request =
                cube(rng.usize(..300), &[0, 1, 2][rng.usize(..3)..], 0, &[rng.usize(..70)]);
            for axis in &mut request.axes {
                axis.scale = (rng.usize(1..4), rng.usize(1..4));
                axis.halo = [0, 1, 5, usize::MAX / 3][rng.usize(..4)] * axis.scale.1;
            }
            let budget = 1 << rng.usize(10..34);
            let Ok(plan) = TilePlan::new(&request, budget) else {
                let least = Vec::from_iter(request.axes.iter().map(|axis| axis.scale.1));
                assert!(COPIES * request.slot_bytes(&least) > budget);
                continue;
            };
            assert!(plan.budget() <= budget);
            for (axis, extent) in request.axes.iter().zip(plan.extents) {
                assert!(extent > 0 && (extent % axis.scale.1 == 0 || extent >= axis.extent));
            }
        }
    }
}
