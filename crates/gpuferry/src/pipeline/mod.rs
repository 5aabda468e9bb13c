//! Streams host arrays through a kernel in chunks, whose upload, compute and download overlap.

mod chunk;
mod flight;
mod operand;
mod plan;

use std::marker::PhantomData;
use std::time::{Duration, Instant};

use bytemuck::Pod;

pub use self::chunk::Chunk;
use self::flight::Flights;
use self::operand::{Operand, Role};
use self::plan::{Plan, Wishes};
use crate::backend::origin::Origin;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::DeviceBuffer;
use crate::transfer::{Route, RouteChoice};

/// Takes host arrays of any size through the device, a chunk at a time.
///
/// Each operand may be pinned or ordinary memory, and have its own element type. All are cut at
/// the same rows; by default a row is one element.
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
    operands: Vec<Operand>,
    wishes: Wishes,
    route: RouteChoice,
    borrows: PhantomData<&'a mut [u8]>,
}

/// What a [`Pipeline`] chose, and how long it took.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PipelineSummary {
    /// The rows in all.
    pub rows: usize,
    /// The number of chunks, and so of calls to the closure.
    pub chunks: usize,
    /// The rows in the longest chunk.
    pub chunk_rows: usize,
    /// The most chunks that were on the device at once.
    pub depth: usize,
    /// The device memory that it used.
    pub device_bytes: usize,
    /// The route of each operand, in the order in which they were added.
    pub routes: Vec<Route>,
    /// Staging could not pin its slots, so the run was slower than it could be.
    pub pinning_refused: bool,
    /// The bytes that went to the device.
    pub bytes_uploaded: usize,
    /// The bytes that came back.
    pub bytes_downloaded: usize,
    /// The length of the call to `run`, by the host's clock.
    pub elapsed: Duration,
}

impl<'a> Pipeline<'a> {
    /// A pipeline with no operands yet.
    pub fn new(device: &'a Device) -> Self {
        Self {
            device,
            operands: Vec::new(),
            wishes: Wishes::default(),
            route: RouteChoice::Auto,
            borrows: PhantomData,
        }
    }

    /// Adds an array that is uploaded.
    pub fn input<T: Pod>(mut self, values: &'a [T]) -> Self {
        self.operands.push(Operand::new(Role::Input, values));
        self
    }

    /// Adds an array that is downloaded. Each of its chunks starts as zeros on the device.
    pub fn output<T: Pod>(mut self, values: &'a mut [T]) -> Self {
        self.operands.push(Operand::new(Role::Output, &raw mut *values));
        self
    }

    /// Adds an array that is uploaded, changed on the device, and downloaded to where it was.
    pub fn in_place<T: Pod>(mut self, values: &'a mut [T]) -> Self {
        self.operands.push(Operand::new(Role::InPlace, &raw mut *values));
        self
    }

    /// Treats each operand as `count` rows, so that operands may differ in their elements to a row.
    /// No chunk splits a row. Without this, all operands must be equally long.
    pub fn rows(mut self, count: usize) -> Self {
        self.wishes.rows = Some(count);
        self
    }

    /// Fixes the rows in a chunk; the last may have fewer. By default they follow from the sizes.
    pub fn chunk_rows(mut self, rows: usize) -> Self {
        self.wishes.chunk_rows = Some(rows);
        self
    }

    /// Sets the most chunks that are on the device at once. Full overlap takes at least three.
    pub fn depth(mut self, chunks: usize) -> Self {
        self.wishes.depth = Some(chunks);
        self
    }

    /// Limits the device memory that the run takes. By default the limit is half the device's, and
    /// the run makes do with less if less is free.
    pub fn device_budget(mut self, bytes: usize) -> Self {
        self.wishes.budget = Some(bytes);
        self
    }

    /// Forces the route of operands in ordinary memory, for comparison.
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
        let (started, _serving) = (Instant::now(), Origin::caller(None).serve());
        let routes: Vec<_> = self
            .operands
            .iter()
            .map(|operand| operand.route(self.route, self.device.shared.backend.as_ref()))
            .collect();
        let (plan, mut memory) = self.plan_and_allocate(routes.contains(&Route::Staged))?;
        // SAFETY: the operands are borrowed for `'a`, exclusively where they are written, and the
        // flights are dropped by the end of this statement.
        let pinning_refused = unsafe {
            Flights::new(self.device, &self.operands, &routes, &plan, memory.as_view_mut())
        }?
        .run(compute)?;
        let bytes = |moves: fn(Role) -> bool| {
            self.operands.iter().filter(|operand| moves(operand.role)).map(Operand::bytes).sum()
        };
        Ok(PipelineSummary {
            rows: plan.rows,
            chunks: plan.chunks(),
            chunk_rows: plan.chunk_rows,
            depth: plan.depth,
            device_bytes: plan.device_bytes(),
            routes,
            pinning_refused,
            bytes_uploaded: bytes(Role::is_uploaded),
            bytes_downloaded: bytes(Role::is_downloaded),
            elapsed: started.elapsed(),
        })
    }

    fn plan_and_allocate(&self, staged: bool) -> Result<(Plan, DeviceBuffer<u8>)> {
        let plan_within = |budget| Plan::new(&self.operands, &self.wishes, budget, staged);
        let mut plan =
            plan_within(self.wishes.budget.unwrap_or(self.device.info().total_memory / 2))?;
        loop {
            match DeviceBuffer::unwritten(&self.device.shared.memory, plan.device_bytes()) {
                Err(error @ Error::OutOfDeviceMemory { .. }) => {
                    plan = plan_within(plan.device_bytes() / 2).map_err(|_| error)?
                }
                memory => return Ok((plan, memory?)),
            }
        }
    }
}
