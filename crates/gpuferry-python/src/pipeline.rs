//! Runs the library's pipeline over NumPy arrays.

use gpuferry::{Chunk, Layout, Pipeline, Priority};
use pyo3::prelude::*;

use crate::error::{Result, carrying_exceptions};
use crate::interpreter::call;
use crate::operand::{Operand, elements_of};
use crate::stream::Stream;

/// A chunk's work has ended when the chunk this many later begins.
pub(crate) const DEPTH: usize = 8;

/// Whether few enough of the array's axes are left after merging.
#[pyfunction]
pub(crate) fn fits_pipeline(array: Operand<'_>) -> Result<bool> {
    Ok(Layout::of_raw(&*elements_of(&array)?).is_ok())
}

/// Takes the rows from `rows.0` to the end, which is `rows.1`, through `step`. That gets a chunk's
/// length, its halos before and after, and the addresses of its packed inputs and outputs, for work
/// on `stream`. Without a level the copies have the highest priority.
#[pyfunction]
pub(crate) fn run_pipeline(
    stream: &Stream,
    arrays: (Vec<Operand<'_>>, Vec<Operand<'_>>),
    rows: (usize, usize),
    halo: usize,
    chunk_rows: Option<usize>,
    level: Option<i32>,
    step: Bound<'_, PyAny>,
) -> Result<()> {
    let (py, stream, step) = (step.py(), stream.inner()?, step.unbind());
    let ((inputs, outputs), (first, count)) = (arrays, rows);
    let mut pipeline =
        Pipeline::new(stream.device()).rows(count).only_rows(first..count).halo(halo).depth(DEPTH);
    pipeline = pipeline.priority(level.map_or(Priority::High, Priority::Level));
    if let Some(rows) = chunk_rows {
        pipeline = pipeline.chunk_rows(rows);
    }
    for input in &inputs {
        let elements = elements_of(input)?;
        // SAFETY: the array is referenced for the call, and the package has checked that it shares
        // elements with an output only row for row, and with no halo.
        pipeline = unsafe { pipeline.raw_input(&elements) };
    }
    for output in &outputs {
        let elements = elements_of(output)?;
        // SAFETY: likewise, and it is writable and apart from the other outputs.
        pipeline = unsafe { pipeline.raw_output(&elements) };
    }

    let counts = [inputs.len(), outputs.len()];
    let compute = |chunk: &Chunk<'_>, carry: &mut dyn FnMut(PyErr) -> gpuferry::Error| {
        stream.with_raw(|raw| {
            let read = (0..counts[0]).map(|index| raw.read(chunk.input::<u8>(index)?));
            let written = (0..counts[1]).map(|index| raw.write(chunk.output::<u8>(index)?));
            let addresses = read.chain(written).collect::<gpuferry::Result<Vec<_>>>()?;
            let arguments = (chunk.rows(), chunk.halo_before(), chunk.halo_after(), addresses);
            Python::attach(|py| call(step.bind(py), arguments).map(drop)).map_err(carry)
        })
    };
    py.detach(|| carrying_exceptions(|carry| pipeline.run(|chunk| compute(chunk, carry)))).map(drop)
}
