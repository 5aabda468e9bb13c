//! Runs the library's pipeline over tiles of NumPy arrays.

use std::cell::RefCell;
use std::collections::VecDeque;

use gpuferry::tiles::{TileAxis, TilePipeline, TileRequest};
use gpuferry::{Chunk, Layout, Priority, RawArray};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::device::Device;
use crate::error::{Result, bad_argument, carrying_exceptions};
use crate::interpreter::call;
use crate::operand::{Operand, elements_of};
use crate::process::Local;
use crate::stream::Stream;

/// Whether few enough of the array's axes are left after merging.
#[pyfunction]
pub(crate) fn fits_pipeline(array: Operand<'_>) -> Result<bool> {
    Ok(Layout::of_raw(&*elements_of(&array)?).is_ok())
}

/// The fields of a `TileAxis`, in their order.
type Axis = (usize, usize, Option<usize>, (usize, usize), usize, Vec<usize>);

/// The tiles' extents, and their device memory until they have run.
#[pyclass(frozen, module = "gpuferry._native")]
pub(crate) struct Tiles {
    pipeline: Mutex<Local<TilePipeline>>,
    #[pyo3(get)]
    extents: Vec<usize>,
    #[pyo3(get)]
    depth: usize,
}

#[pymethods]
impl Tiles {
    #[new]
    fn new(
        py: Python<'_>,
        device: &Device,
        axes: Vec<Axis>,
        cell_bytes: [Vec<usize>; 2],
        has_stores: bool,
        budget: Option<usize>,
    ) -> Result<Self> {
        let axis = |(extent, halo, chunk, scale, stride, store_chunks)| TileAxis {
            extent,
            halo,
            chunk,
            scale,
            stride,
            store_chunks,
        };
        let (axes, [inputs, outputs]) = (axes.into_iter().map(axis).collect(), cell_bytes);
        let (request, device) =
            (TileRequest { axes, inputs, outputs, has_stores, budget }, device.inner()?);
        let pipeline = py.detach(|| TilePipeline::new(device, &request))?;
        let (extents, depth) = (pipeline.extents().into(), pipeline.depth());
        Ok(Self { pipeline: Mutex::new(Local::new(pipeline)), extents, depth })
    }

    /// For each of `count` tiles, `load` gives lists of its inputs and its outputs. `compute` gets the
    /// addresses of their packed copies, for work on `stream`, and `deliver` is called once the outputs
    /// have arrived. Without a level the copies have the highest priority.
    fn run(
        &self,
        py: Python<'_>,
        stream: &Stream,
        count: usize,
        level: Option<i32>,
        steps: (Py<PyAny>, Py<PyAny>, Py<PyAny>),
    ) -> Result<()> {
        let pipeline = self.pipeline.lock().take();
        let pipeline = pipeline.ok_or_else(|| bad_argument("these tiles have run".into()))?;
        let (stream, (load, compute, deliver)) = (stream.inner()?, &steps);
        let priority = level.map_or(Priority::High, Priority::Level);
        // The arrays of the tiles in flight, which outlive the run.
        let held = Mutex::new(VecDeque::<[Vec<Py<PyAny>>; 2]>::new());
        let run = |carry: &mut dyn FnMut(PyErr) -> gpuferry::Error| {
            let carry = RefCell::new(carry);
            let carried = |error| carry.borrow_mut()(error);
            let mut load = |tile| {
                Python::attach(|py| {
                    let arrays: [Vec<Py<PyAny>>; 2] = call(load.bind(py), (tile,))?.extract()?;
                    let described = [describe(py, &arrays[0])?, describe(py, &arrays[1])?];
                    held.lock().push_back(arrays);
                    Ok(described)
                })
                .map_err(carried)
            };
            let compute = |chunk: &Chunk<'_>| {
                let counts = held.lock()[0].each_ref().map(Vec::len);
                stream.with_raw(|raw| {
                    let read = (0..counts[0]).map(|index| raw.read(chunk.input::<u8>(index)?));
                    let written = (0..counts[1]).map(|index| raw.write(chunk.output::<u8>(index)?));
                    let arguments =
                        (chunk.index(), read.chain(written).collect::<gpuferry::Result<Vec<_>>>()?);
                    Python::attach(|py| call(compute.bind(py), arguments).map(drop))
                        .map_err(carried)
                })
            };
            let mut deliver = |tile| {
                let arrays = held.lock().pop_front();
                Python::attach(|py| call(deliver.bind(py), (tile,)).map(|_| drop(arrays)))
                    .map_err(carried)
            };
            // SAFETY: `held` references each tile's arrays. The package has checked that the outputs
            // are writable and apart, and share elements only with the inputs of their own tile.
            unsafe { pipeline.run(count, priority, &mut load, compute, &mut deliver) }
        };
        py.detach(|| carrying_exceptions(run))
    }
}

fn describe(py: Python<'_>, arrays: &[Py<PyAny>]) -> Result<Vec<RawArray>> {
    arrays.iter().map(|array| Ok(elements_of(array.bind(py))?.into_owned())).collect()
}
