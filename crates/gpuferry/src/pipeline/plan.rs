//! Chooses the chunks, and lays them out in device memory.
#![forbid(unsafe_code)]

use std::ops::Range;

use super::operand::{Operand, Role};
use crate::error::{Error, Result};

/// Each operand's part of a chunk is aligned as an allocation of its own would be.
const ALIGNMENT: usize = 256;
/// One chunk each for upload, compute and download, and one queued.
const DEPTH: usize = 4;

/// What the link could move in the time that one operand's calls take for each chunk.
const FIXED_COST_BYTES: usize = 256 << 10;
/// Staging adds a hand-over between the host and the device at each end.
const STAGED_FIXED_COST_BYTES: usize = 1 << 20;
/// Long chunks are multiples of this many rows, so that they start aligned and fill their blocks.
const ROUND_ROWS: usize = 1024;

/// What the user fixed.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Wishes {
    pub(super) rows: Option<usize>,
    pub(super) chunk_rows: Option<usize>,
    pub(super) depth: Option<usize>,
    pub(super) budget: Option<usize>,
}

/// Device memory is `depth` berths. A berth holds one chunk of every operand, outputs first.
#[derive(Debug)]
pub(super) struct Plan {
    pub(super) rows: usize,
    pub(super) chunk_rows: usize,
    pub(super) depth: usize,
    pub(super) berth_bytes: usize,
    /// The front of a berth, which holds the outputs.
    pub(super) output_bytes: usize,
    /// In the order of the operands.
    pub(super) places: Vec<Place>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Place {
    pub(super) offset: usize,
    pub(super) row_len: usize,
    pub(super) row_bytes: usize,
}

impl Plan {
    pub(super) fn new(
        operands: &[Operand],
        wishes: &Wishes,
        budget: usize,
        staged: bool,
    ) -> Result<Self> {
        for (what, wish) in [("chunk rows", wishes.chunk_rows), ("pipeline depth", wishes.depth)] {
            if wish == Some(0) {
                return Err(Error::invalid(what, "it is 0; use at least 1"));
            }
        }
        let rows = count_rows(operands, wishes.rows)?;
        let place = |operand: &Operand| {
            let row_len = operand.len.checked_div(rows).unwrap_or(0);
            Place { offset: 0, row_len, row_bytes: row_len * operand.element_bytes }
        };
        let mut places: Vec<_> = operands.iter().map(place).collect();
        let row_bytes: usize = places.iter().map(|place| place.row_bytes).sum();

        let wanted_depth = wishes.depth.unwrap_or(DEPTH);
        let chunk_rows = wishes.chunk_rows.unwrap_or_else(|| {
            let berth = budget / wanted_depth;
            let affordable = berth.saturating_sub(operands.len() * ALIGNMENT) / row_bytes.max(1);
            let fixed_cost = if staged { STAGED_FIXED_COST_BYTES } else { FIXED_COST_BYTES };
            let best = best_chunk_rows(rows, row_bytes, fixed_cost * operands.len());
            let step = if best.min(affordable) >= 64 * ROUND_ROWS { ROUND_ROWS } else { 1 };
            (best.div_ceil(step).min(affordable / step) * step).max(1)
        });
        let chunk_rows = chunk_rows.min(rows);

        let (mut berth_bytes, mut output_bytes) = (0, 0);
        for outputs in [true, false] {
            for (place, _) in places
                .iter_mut()
                .zip(operands)
                .filter(|(_, operand)| (operand.role == Role::Output) == outputs)
            {
                place.offset = berth_bytes;
                berth_bytes += (chunk_rows * place.row_bytes).next_multiple_of(ALIGNMENT);
            }
            if outputs {
                output_bytes = berth_bytes;
            }
        }
        if berth_bytes > budget {
            return Err(Error::ChunkTooLarge { needed: berth_bytes, budget });
        }
        let plan = Self { rows, chunk_rows, depth: 0, berth_bytes, output_bytes, places };
        Ok(Self {
            depth: wanted_depth
                .min(plan.chunks())
                .min(budget.checked_div(berth_bytes).unwrap_or(usize::MAX)),
            ..plan
        })
    }

    pub(super) fn chunks(&self) -> usize {
        self.rows.div_ceil(self.chunk_rows.max(1))
    }

    pub(super) fn rows_of(&self, chunk: usize) -> Range<usize> {
        let start = chunk * self.chunk_rows;
        start..start + self.chunk_rows.min(self.rows - start)
    }

    pub(super) fn device_bytes(&self) -> usize {
        self.depth * self.berth_bytes
    }
}

fn count_rows(operands: &[Operand], wished: Option<usize>) -> Result<usize> {
    let first = operands.first().ok_or_else(|| {
        Error::invalid(
            "pipeline",
            "it has no operands; add an input, an output or an in-place array",
        )
    })?;
    for (position, Operand { len, role, .. }) in operands.iter().enumerate() {
        let name = || {
            let index = operands[..position].iter().filter(|other| other.role == *role).count();
            format!("{} {index}", role.name())
        };
        let problem = match wished {
            Some(rows) if !len.is_multiple_of(rows) => format!(
                "{} has {len} elements, which don't make {rows} equal rows; check the count",
                name()
            ),
            None if *len != first.len => format!(
                "{} has {len} elements but {} 0 has {}; make them equal, or give the number of rows with Pipeline::rows",
                name(),
                first.role.name(),
                first.len
            ),
            _ => continue,
        };
        return Err(Error::invalid("pipeline", problem));
    }
    Ok(wished.unwrap_or(first.len))
}

/// With n chunks a run pays n fixed costs, and one chunk's transfer that nothing overlaps.
/// The sum is least where the two are equal.
fn best_chunk_rows(rows: usize, row_bytes: usize, fixed_cost_bytes: usize) -> usize {
    let chunks = (rows * row_bytes / fixed_cost_bytes).isqrt();
    rows.div_ceil(chunks.max(1))
}
