//! Chooses the chunks, and lays them out in device memory.
#![forbid(unsafe_code)]

use std::ops::Range;

use super::chunk_layout::{ChunkLayout, Part};
use super::operand::{Operand, Role};
use crate::error::{Error, Result};
use crate::order::Region;
use crate::route::Route;

/// Each operand's part of a chunk is aligned as an allocation of its own would be.
pub(super) const ALIGNMENT: usize = 256;
/// One chunk each for upload, compute and download, and one queued.
pub(super) const DEPTH: usize = 4;
/// Staged copies are posted only when they can run, so it takes more chunks to keep both ways busy.
pub(super) const STAGED_DEPTH: usize = 8;

/// What the link could move in the time that one operand's calls take for each chunk.
const FIXED_COST_BYTES: usize = 256 << 10;
/// Staging adds a hand-over between the host and the device at each end.
pub(super) const STAGED_FIXED_COST_BYTES: usize = 1 << 20;
/// Long chunks are multiples of this many rows, so that they start aligned and fill their blocks.
pub(super) const ROUND_ROWS: usize = 1024;

/// A chunk has this many rows for each row of halo on a side, if it can, as halos travel twice.
pub(super) const ROWS_PER_HALO_ROW: usize = 16;

/// What the user fixed.
#[derive(Clone, Debug, Default)]
pub(super) struct Settings {
    pub(super) rows: Option<usize>,
    pub(super) only_rows: Option<Range<usize>>,
    pub(super) halo: usize,
    pub(super) chunk_rows: Option<usize>,
    /// For all operands of a default chunk together, unless that is shorter than the halo.
    pub(super) largest_chunk_bytes: Option<usize>,
    pub(super) depth: Option<usize>,
    pub(super) budget: Option<usize>,
}

/// Device memory is `depth` device slots. A device slot holds one chunk of every operand, outputs first.
#[derive(Debug)]
pub(super) struct Plan {
    pub(super) depth: usize,
    pub(super) slot_bytes: usize,
    all_rows: usize,
    /// The ones to work on.
    rows: Range<usize>,
    halo: usize,
    chunk_rows: usize,
    output_bytes: usize,
    /// Where each operand lies in a device slot.
    offsets: Vec<usize>,
}

impl Plan {
    pub(super) fn new(operands: &[Operand], settings: &Settings, budget: usize) -> Result<Self> {
        check_not_zero("chunk rows", settings.chunk_rows)?;
        check_not_zero("pipeline depth", settings.depth)?;
        let all_rows = count_rows(operands, settings.rows)?;
        if settings.halo > 0 && operands.iter().all(|operand| operand.role != Role::Input) {
            let problem = format!(
                "a halo of {} rows is for inputs, and there is none; read an input and write an output, as a stencil can't work in place",
                settings.halo
            );
            return Err(Error::invalid("pipeline", problem));
        }
        let rows = settings.only_rows.clone().unwrap_or(0..all_rows);
        if rows.start > rows.end || rows.end > all_rows {
            let problem = format!(
                "the rows {rows:?} don't lie within the operands' {all_rows}; give Pipeline::only_rows a range that does"
            );
            return Err(Error::invalid("pipeline", problem));
        }
        let mut plan = Self {
            depth: settings.depth.unwrap_or(if any_staged(operands) {
                STAGED_DEPTH
            } else {
                DEPTH
            }),
            slot_bytes: 0,
            all_rows,
            rows,
            halo: settings.halo.min(all_rows),
            chunk_rows: 0,
            output_bytes: 0,
            offsets: vec![0; operands.len()],
        };
        let largest = settings.largest_chunk_bytes.unwrap_or(usize::MAX);
        let chunk_rows = settings
            .chunk_rows
            .unwrap_or_else(|| plan.choose_chunk_rows(operands, budget, largest));
        plan.chunk_rows = chunk_rows.min(plan.rows.len());
        plan.lay_out(operands);
        if plan.slot_bytes > budget {
            return Err(Error::ChunkTooLarge { needed: plan.slot_bytes, budget });
        }
        let affordable = budget.checked_div(plan.slot_bytes).unwrap_or(usize::MAX);
        Ok(Self { depth: plan.depth.min(plan.chunks()).min(affordable), ..plan })
    }

    fn choose_chunk_rows(&self, operands: &[Operand], budget: usize, largest: usize) -> usize {
        let bytes_of = |rows| {
            operands
                .iter()
                .map(|operand| self.part_bytes(operand, rows))
                .fold(0, usize::saturating_add)
        };
        let row_bytes = operands.iter().map(|operand| self.row_bytes(operand));
        let (row_bytes, halo_bytes) = (row_bytes.fold(0, usize::saturating_add), bytes_of(0));
        if row_bytes == 0 {
            return self.rows.len();
        }
        // Rather fewer device slots than ones that hold little but halo.
        let slot = (budget / self.depth).max(halo_bytes.saturating_mul(2)).min(budget);
        let affordable =
            slot.saturating_sub(halo_bytes).saturating_sub(operands.len() * ALIGNMENT) / row_bytes;
        let fixed_cost =
            if any_staged(operands) { STAGED_FIXED_COST_BYTES } else { FIXED_COST_BYTES };
        let best = best_chunk_rows(self.rows.len(), row_bytes, fixed_cost * operands.len())
            .max(self.halo.saturating_mul(ROWS_PER_HALO_ROW))
            .min((largest / row_bytes).max(self.halo));
        let step = if best.min(affordable) >= 64 * ROUND_ROWS { ROUND_ROWS } else { 1 };
        (best.div_ceil(step).min(affordable / step) * step).max(1)
    }

    fn lay_out(&mut self, operands: &[Operand]) {
        for outputs in [true, false] {
            for (position, operand) in operands.iter().enumerate() {
                if (operand.role == Role::Output) == outputs && self.chunk_rows > 0 {
                    let bytes = self.part_bytes(operand, self.chunk_rows);
                    self.offsets[position] = self.slot_bytes;
                    self.slot_bytes = self
                        .slot_bytes
                        .saturating_add(bytes.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT));
                }
            }
            if outputs {
                self.output_bytes = self.slot_bytes;
            }
        }
    }

    fn row_bytes(&self, operand: &Operand) -> usize {
        operand.upload.bytes().checked_div(self.all_rows).unwrap_or(0)
    }

    /// The most that an operand has in a chunk of `rows`.
    fn part_bytes(&self, operand: &Operand, rows: usize) -> usize {
        let halo = if operand.role == Role::Input { self.halo.saturating_mul(2) } else { 0 };
        rows.saturating_add(halo).min(self.all_rows) * self.row_bytes(operand)
    }

    pub(super) fn chunks(&self) -> usize {
        self.rows.len().div_ceil(self.chunk_rows.max(1))
    }

    pub(super) fn layout(
        &self,
        chunk: usize,
        operands: &[Operand],
        slot: Region<'_>,
    ) -> ChunkLayout {
        let start = self.rows.start + chunk * self.chunk_rows;
        let end = start + self.chunk_rows.min(self.rows.end - start);
        let halo = [start, self.all_rows - end].map(|room| room.min(self.halo));
        let part = |(operand, &offset): (&Operand, _)| {
            let [before, after] = if operand.role == Role::Input { halo } else { [0; 2] };
            let row_len = operand.len / self.all_rows;
            Part::new(operand, (start - before) * row_len..(end + after) * row_len, slot, offset)
        };
        let parts = operands.iter().zip(&self.offsets).map(part).collect();
        let neighbours = [chunk, self.chunks() - chunk - 1];
        ChunkLayout { rows: start..end, halo, neighbours, output_bytes: self.output_bytes, parts }
    }

    pub(super) fn device_bytes(&self) -> usize {
        self.depth * self.slot_bytes
    }
}

fn any_staged(operands: &[Operand]) -> bool {
    operands.iter().any(|operand| operand.route == Route::Staged)
}

pub(super) fn check_not_zero(what: &'static str, setting: Option<usize>) -> Result<()> {
    if setting == Some(0) { Err(Error::invalid(what, "it is 0; use at least 1")) } else { Ok(()) }
}

fn count_rows(operands: &[Operand], requested: Option<usize>) -> Result<usize> {
    let first = operands.first().ok_or_else(|| {
        Error::invalid(
            "pipeline",
            "it has no operands; add an input, an output or an in-place array",
        )
    })?;
    let name = |position: usize| {
        let role = operands[position].role;
        let index = operands[..position].iter().filter(|other| other.role == role).count();
        format!("{} {index}", role.name())
    };
    let shaped = operands.iter().position(|operand| operand.rows.is_some());
    let count = requested.or(shaped.and_then(|position| operands[position].rows));
    for (position, Operand { len, rows: own, .. }) in operands.iter().enumerate() {
        let problem = match (count, own.zip(shaped).filter(|_| requested.is_none())) {
            (Some(rows), Some((own, shaped))) if own != rows => format!(
                "has {own} rows along its first axis but {} has {rows}; make them equal",
                name(shaped)
            ),
            (Some(rows), _) if !len.is_multiple_of(rows) => {
                format!("has {len} elements, which don't make {rows} equal rows; check the count")
            }
            (None, _) if *len != first.len => format!(
                "has {len} elements but {} has {}; make them equal, or give the number of rows with Pipeline::rows",
                name(0),
                first.len
            ),
            _ => continue,
        };
        return Err(Error::invalid("pipeline", format!("{} {problem}", name(position))));
    }
    Ok(count.unwrap_or(first.len))
}

/// With n chunks a run pays n fixed costs, and one chunk's transfer that nothing overlaps.
/// The sum is least where the two are equal.
pub(super) fn best_chunk_rows(rows: usize, row_bytes: usize, fixed_cost_bytes: usize) -> usize {
    let chunks = (rows.saturating_mul(row_bytes) / fixed_cost_bytes).isqrt();
    rows.div_ceil(chunks.max(1))
}
