//! A pipeline whose inputs stay in their files, and whose output is handed over a chunk at a time. It
//! serves `gpuferry run`, and may change in any release.

use std::fs::File;
use std::ops::{DerefMut, Range};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::PipelineSummary;
use super::arrays::Arrays;
use super::chunk::Chunk;
use super::chunk_layout::{ChunkLayout, ChunkSource, Part};
use super::operand::{Operand, Role, raw_endpoint};
use super::plan::{DEPTH, Settings};
use super::results::result_memory;
use super::run::Run;
use crate::backend::origin::Origin;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::input_file::InputFile;
use crate::layout::RawArray;
use crate::order::Region;
use crate::route::RouteChoice;
use crate::stream::Priority;
use crate::transfer::Endpoint;

/// For all operands of a default chunk together. It bounds the host's memory, whatever the files' size.
const LARGEST_CHUNK_BYTES: usize = 32 << 20;

/// Row-major elements at `offset` in an open file. Errors call the file by `path`.
pub fn array_in_file(
    file: &File,
    path: &Path,
    offset: usize,
    shape: &[usize],
    element_bytes: usize,
) -> Result<RawArray> {
    let file = file.try_clone().map_err(|error| Error::unreadable(path, error))?;
    Ok(RawArray::in_file(Arc::new(InputFile::new(file, path)?), offset, shape, element_bytes))
}

/// The settings mean what they do for a [`Pipeline`](crate::Pipeline).
#[derive(Debug)]
pub struct FilePipeline {
    /// Arrays in files. A chunk has each as `u8`.
    pub inputs: Vec<RawArray>,
    /// The size of the whole output.
    pub output_bytes: usize,
    /// The rows of each input, and of the output.
    pub rows: usize,
    /// The further rows of an input on each side of a chunk.
    pub halo: usize,
    /// The rows in a chunk, if they are fixed.
    pub chunk_rows: Option<usize>,
    /// The most device memory to take.
    pub device_budget: Option<usize>,
}

impl FilePipeline {
    /// Calls `compute` for each chunk, and later `deliver` with its rows and its output, which is
    /// aligned for any number. All calls are in order and on this thread.
    #[track_caller]
    pub fn run(
        &self,
        device: &Device,
        compute: impl FnMut(&Chunk<'_>) -> Result<()>,
        deliver: impl FnMut(Range<usize>, &[u8]) -> Result<()>,
    ) -> Result<PipelineSummary> {
        let (started, _origin) = (Instant::now(), Origin::caller(None).attribute());
        // The output has no address yet. `load` gives each chunk's part one.
        let output = raw_endpoint(&RawArray::on_host(0, &[self.output_bytes], 1), Role::Output)?;
        let mut operands = vec![Operand::new::<u8>(Role::Output, &output)?];
        for input in &self.inputs {
            operands.push(Operand::from_file(input)?);
        }
        let settings = Settings {
            rows: Some(self.rows),
            halo: self.halo,
            chunk_rows: self.chunk_rows,
            largest_chunk_bytes: Some(LARGEST_CHUNK_BYTES),
            depth: Some(DEPTH),
            budget: self.device_budget,
            only_rows: None,
        };
        let arrays = Arrays::new(device, operands, &settings)?;
        let depth = arrays.depth().max(1);
        let mut files = Files { device, arrays, results: Vec::new(), deliver };
        // SAFETY: the inputs are files, which the operands keep open. Each chunk's output is in
        // `results`, which is left alone from its loading to its delivery, and outlives the run.
        let summary =
            unsafe { Run::new(device, &mut files, depth, Priority::Normal) }?.run(compute)?;
        let device_bytes = files.arrays.device_bytes();
        Ok(PipelineSummary { device_bytes, elapsed: started.elapsed(), ..summary })
    }
}

struct Files<'a, D> {
    device: &'a Device,
    /// Its first operand is the output.
    arrays: Arrays,
    /// One for each device slot.
    results: Vec<ChunkResult>,
    deliver: D,
}

struct ChunkResult {
    memory: Box<dyn DerefMut<Target = [u64]>>,
    rows: Range<usize>,
    bytes: usize,
}

impl<D: FnMut(Range<usize>, &[u8]) -> Result<()>> ChunkSource for Files<'_, D> {
    fn load(&mut self, chunk: usize) -> Result<Option<ChunkLayout>> {
        let Some(mut layout) = self.arrays.load(chunk)? else { return Ok(None) };
        let (bytes, depth) = (layout.parts[0].operand.len, self.arrays.depth());
        if chunk < depth {
            // No later chunk is longer.
            let memory = result_memory(self.device, bytes.div_ceil(size_of::<u64>()))?;
            self.results.push(ChunkResult { memory, rows: 0..0, bytes });
        }
        let result = &mut self.results[chunk % depth];
        (result.rows, result.bytes) = (layout.rows.clone(), bytes);
        let memory = &mut bytemuck::cast_slice_mut::<_, u8>(&mut result.memory[..])[..bytes];
        let output = Operand::new::<u8>(Role::Output, &Endpoint::writing(memory))?;
        let output = output.routed(self.device, RouteChoice::Auto);
        layout.parts[0] = Part::new(&output, 0..bytes, self.arrays.slot(chunk), 0);
        Ok(Some(layout))
    }

    fn slot(&self, chunk: usize) -> Region<'_> {
        self.arrays.slot(chunk)
    }

    fn deliver(&mut self, chunk: usize) -> Result<()> {
        let ChunkResult { memory, rows, bytes } = &self.results[chunk % self.arrays.depth()];
        (self.deliver)(rows.clone(), &bytemuck::cast_slice(&memory[..])[..*bytes])
    }
}
