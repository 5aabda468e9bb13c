//! Runs the library's pipeline over NumPy arrays.

use gpuferry::{Chunk, Layout, Pipeline, Priority};
use pyo3::prelude::*;

use crate::error::{Result, bad_argument, carrying_exceptions};
use crate::operand::{Operand, elements_of};
use crate::stream::Stream;

/// A chunk's work has ended when the chunk this many later begins.
pub(crate) const DEPTH: usize = 8;

/// Whether few enough of the array's axes are left after merging.
#[pyfunction]
pub(crate) fn fits_pipeline(array: Operand<'_>) -> Result<bool> {
    Ok(Layout::of_raw(&*elements_of(&array)?).is_ok())
}

/// The layout of a host array's bytes, and the memory that it goes over. The library takes only
/// addresses from that, and never touches a gap.
fn memory_of(array: &Operand<'_>) -> Result<(Layout<u8>, *mut [u8])> {
    let elements = elements_of(array)?;
    if elements.is_on_device() {
        return Err(bad_argument(format!("{array} is no host array")));
    }
    let (layout, start) = Layout::of_raw(&elements)?;
    // An empty array may have no address.
    let start = std::ptr::with_exposed_provenance_mut(start.max(1));
    Ok((layout, std::ptr::slice_from_raw_parts_mut(start, layout.required_bytes())))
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
        let (layout, memory) = memory_of(input)?;
        // SAFETY: the array is referenced for the call.
        pipeline = pipeline.input(layout.over(unsafe { &*memory }));
    }
    for output in &outputs {
        let (layout, memory) = memory_of(output)?;
        // SAFETY: so is this, and the package has checked that it is writable. It shares elements with
        // an input only row for row, and a chunk comes down after it went up. The pipeline keeps only
        // the addresses of these slices, so no two that overlap are ever in use at once.
        pipeline = pipeline.output(layout.over(unsafe { &mut *memory }));
    }

    let counts = [inputs.len(), outputs.len()];
    let compute = |chunk: &Chunk<'_>, carry: &mut dyn FnMut(PyErr) -> gpuferry::Error| {
        stream.with_raw(|raw| {
            let read = (0..counts[0]).map(|index| raw.read(chunk.input::<u8>(index)?));
            let written = (0..counts[1]).map(|index| raw.write(chunk.output::<u8>(index)?));
            let addresses = read.chain(written).collect::<gpuferry::Result<Vec<_>>>()?;
            let arguments = (chunk.rows(), chunk.halo_before(), chunk.halo_after(), addresses);
            Python::attach(|py| step.call1(py, arguments).map(drop)).map_err(carry)
        })
    };
    py.detach(|| carrying_exceptions(|carry| pipeline.run(|chunk| compute(chunk, carry)))).map(drop)
}
