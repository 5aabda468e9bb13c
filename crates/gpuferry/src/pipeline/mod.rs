//! Streams host arrays through a kernel in chunks, whose upload, compute and download overlap.

mod arrays;
mod chunk;
mod chunk_layout;
pub mod files;
mod frames;
mod operand;
mod plan;
mod results;
mod run;
mod summary;
#[cfg(test)]
mod tests;
mod tile_plan;
pub mod tiles;
mod tracer;

use std::marker::PhantomData;
use std::ops::Range;
use std::time::Instant;

use bytemuck::Pod;

use self::arrays::Arrays;
pub use self::chunk::Chunk;
pub use self::frames::FramePipeline;
use self::operand::{Operand, Role};
use self::plan::Settings;
use self::run::Run;
pub use self::summary::PipelineSummary;
use crate::backend::origin::Origin;
use crate::device::Device;
use crate::error::Result;
use crate::route::RouteChoice;
use crate::stream::Priority;
use crate::transfer::{Destination, Endpoint, Source};

/// Takes host arrays of any size through the device, a chunk at a time.
///
/// Each operand may be pinned or pageable memory, and have its own element type and layout. All are
/// cut at the same rows. By default those are the first axis if an operand has a shape, and otherwise
/// single elements.
///
/// ```
/// use gpuferry::{AddKernel, Device, Pipeline};
///
/// let gpu = Device::auto()?;
/// let (a, b) = (vec![1.5f32; 1000], vec![2.0f32; 1000]);
/// let mut c = vec![0.0f32; 1000];
/// let add = AddKernel::<f32>::new(&gpu)?;
/// Pipeline::new(&gpu).input(&a).input(&b).output(&mut c).run(|chunk| add.launch(chunk))?;
/// assert_eq!(c, [3.5; 1000]);
/// # Ok::<(), gpuferry::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "nothing moves until `run`"]
pub struct Pipeline<'a> {
    device: &'a Device,
    /// A bad one is reported by `run`.
    operands: Vec<Result<Operand>>,
    settings: Settings,
    priority: Priority,
    route: RouteChoice,
    borrows: PhantomData<&'a mut [u8]>,
}

impl<'a> Pipeline<'a> {
    /// A pipeline with no operands yet.
    pub fn new(device: &'a Device) -> Self {
        Self {
            device,
            operands: Vec::new(),
            settings: Settings::default(),
            priority: Priority::Normal,
            route: RouteChoice::Auto,
            borrows: PhantomData,
        }
    }

    /// Adds an array that is uploaded.
    pub fn input<T: Pod>(self, values: impl Source<'a, T>) -> Self {
        self.with::<T>(Role::Input, values.endpoint())
    }

    /// Adds an array that is downloaded. Each of its chunks starts as zeros on the device.
    pub fn output<T: Pod>(self, mut values: impl Destination<'a, T>) -> Self {
        self.with::<T>(Role::Output, values.endpoint())
    }

    /// Adds an array that is uploaded, changed on the device, and downloaded to where it was.
    pub fn in_place<T: Pod>(self, mut values: impl Destination<'a, T>) -> Self {
        self.with::<T>(Role::InPlace, values.endpoint())
    }

    fn with<T: Pod>(mut self, role: Role, memory: Result<Endpoint<'_>>) -> Self {
        self.operands.push(memory.and_then(|memory| Operand::new::<T>(role, &memory)));
        self
    }

    /// Treats each operand as `count` rows, so that operands may differ in their elements to a row.
    /// No chunk splits a row. Without this or a shape, all operands must be equally long.
    pub fn rows(mut self, count: usize) -> Self {
        self.settings.rows = Some(count);
        self
    }

    /// Gives each chunk of every input up to `rows` neighbouring rows on each side, and none beyond
    /// the array's ends, so that a stencil gives its unchunked result. [`Chunk::halo_before`] and
    /// [`Chunk::halo_after`] count them. Outputs and in-place operands have the chunk's own rows alone.
    pub fn halo(mut self, rows: usize) -> Self {
        self.settings.halo = rows;
        self
    }

    /// Works on this range of the rows alone. The others are never written, and are read only as a
    /// halo. [`Chunk::row_offset`] still counts from the operands' start. Where an index of
    /// [`IndexedRows`](crate::IndexedRows) repeats, only the range with the last of them writes that row.
    pub fn only_rows(mut self, rows: Range<usize>) -> Self {
        self.settings.only_rows = Some(rows);
        self
    }

    /// Fixes the rows in a chunk; the last may have fewer. By default they follow from the sizes.
    pub fn chunk_rows(mut self, rows: usize) -> Self {
        self.settings.chunk_rows = Some(rows);
        self
    }

    /// Sets the most chunks that are on the device at once. Full overlap takes at least three.
    pub fn depth(mut self, chunks: usize) -> Self {
        self.settings.depth = Some(chunks);
        self
    }

    /// Limits the device memory that the run takes. By default the limit is half the device's, and
    /// the run makes do with less if less is free.
    pub fn device_budget(mut self, bytes: usize) -> Self {
        self.settings.budget = Some(bytes);
        self
    }

    /// Sets the priority of the run's copies and of [`Chunk::stream`].
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// Forces the operands' route, for comparison.
    pub fn route(mut self, route: RouteChoice) -> Self {
        self.route = route;
        self
    }

    /// Calls `compute` once for each chunk, in order and on this thread, and returns when every
    /// result has arrived. `compute` queues work on [`Chunk::stream`] and should not wait for it.
    ///
    /// After an error or a panic no work on a chunk is left running, and outputs may be partly written.
    #[track_caller]
    pub fn run(self, compute: impl FnMut(&Chunk<'_>) -> Result<()>) -> Result<PipelineSummary> {
        let (started, _origin) = (Instant::now(), Origin::caller(None).attribute());
        let routed = |operand: Result<Operand>| Ok(operand?.routed(self.device, self.route));
        let operands = self.operands.into_iter().map(routed).collect::<Result<_>>()?;
        let mut arrays = Arrays::new(self.device, operands, &self.settings)?;
        let depth = arrays.depth().max(1);
        // SAFETY: the operands are borrowed for `'a`, exclusively where they are written, or their adder
        // has vouched for them. Chunks overlap only where they are read, and the run ends with this statement.
        let summary =
            unsafe { Run::new(self.device, &mut arrays, depth, self.priority) }?.run(compute)?;
        Ok(PipelineSummary {
            depth: arrays.depth(),
            device_bytes: arrays.device_bytes(),
            routes: arrays.operands.iter().map(|operand| operand.route).collect(),
            elapsed: started.elapsed(),
            ..summary
        })
    }
}
