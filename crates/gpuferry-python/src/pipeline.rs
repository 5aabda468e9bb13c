//! Runs the library's pipeline over NumPy arrays.

use gpuferry::{Chunk, Error, Pipeline};
use pyo3::prelude::*;

use crate::error::Result;
use crate::pairing::Pairing;
use crate::stream::Stream;
use crate::view::{HostArray, host_bytes, host_bytes_mut, host_elements};

/// A chunk's work has ended when the chunk this many later begins.
pub(crate) const DEPTH: usize = 8;

/// Whether few enough of the array's axes are left after merging.
#[pyfunction]
pub(crate) fn fits_pipeline(array: HostArray<'_>) -> Result<bool> {
    Ok(Pairing::with_packed(&host_elements(&array))?.fits_layouts())
}

/// Takes the rows from `rows.0` to the end, which is `rows.1`, through `step`. That gets a chunk's length, its halos before
/// and after, and the addresses of its packed inputs and outputs, for work on `stream`.
#[pyfunction]
pub(crate) fn run_pipeline(
    stream: &Stream,
    inputs: Vec<HostArray<'_>>,
    outputs: Vec<HostArray<'_>>,
    rows: (usize, usize),
    halo: usize,
    chunk_rows: Option<usize>,
    step: Bound<'_, PyAny>,
) -> Result<()> {
    let (py, stream, step) = (step.py(), stream.inner()?, step.unbind());
    let (first, count) = rows;
    let mut pipeline =
        Pipeline::new(stream.device()).rows(count).only_rows(first..count).halo(halo).depth(DEPTH);
    if let Some(rows) = chunk_rows {
        pipeline = pipeline.chunk_rows(rows);
    }
    for input in &inputs {
        let (start, layout) = Pairing::with_packed(&host_elements(input))?.side(0)?;
        // SAFETY: the array is referenced for the call.
        pipeline =
            pipeline.input(layout.over(unsafe { host_bytes(start, layout.required_bytes()) }));
    }
    for output in &outputs {
        let (start, layout) = Pairing::with_packed(&host_elements(output))?.side(0)?;
        // SAFETY: so is this, and the package has checked that it is writable. It shares elements with
        // an input only row for row, and a chunk comes down after it went up. The pipeline keeps only
        // the addresses of these slices, so no two that overlap are ever in use at once.
        let memory = unsafe { host_bytes_mut(start, layout.required_bytes()) };
        pipeline = pipeline.output(layout.over(memory));
    }

    let (counts, mut raised) = ([inputs.len(), outputs.len()], None);
    let compute = |chunk: &Chunk<'_>| {
        stream.with_raw(|raw| {
            let read = (0..counts[0]).map(|index| raw.read(chunk.input::<u8>(index)?));
            let written = (0..counts[1]).map(|index| raw.write(chunk.output::<u8>(index)?));
            let addresses = read.chain(written).collect::<gpuferry::Result<Vec<_>>>()?;
            let arguments = (chunk.rows(), chunk.halo_before(), chunk.halo_after(), addresses);
            Python::attach(|py| step.call1(py, arguments).map(drop)).map_err(|error| {
                raised = Some(error);
                Error::user("an exception")
            })
        })
    };
    let ended = py.detach(|| pipeline.run(compute));
    raised.map_or(Ok(()), Err)?;
    Ok(ended.map(drop)?)
}
