//! One launch: its shape, its arguments and their checks.

use std::fmt;

use bytemuck::Pod;

use super::Kernel;
use crate::backend::{Access, Argument, Invocation};
use crate::error::{Error, Result};
use crate::memory::{DeviceView, DeviceViewMut};
use crate::order::{Region, Use};
use crate::stream::Stream;
use crate::trace::SpanKind;

const DEFAULT_BLOCK: u32 = 256;
const LARGEST_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const LARGEST_BLOCK: [u32; 3] = [1024, 1024, 64];

/// The size of a grid or a block. It converts from `x`, `(x, y)` and `(x, y, z)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "they are CUDA's axes")]
pub struct Dimensions {
    pub x: u32,
    pub y: u32,
    pub z: u32,
}

impl From<u32> for Dimensions {
    fn from(x: u32) -> Self {
        Self { x, y: 1, z: 1 }
    }
}

impl From<(u32, u32)> for Dimensions {
    fn from((x, y): (u32, u32)) -> Self {
        Self { x, y, z: 1 }
    }
}

impl From<(u32, u32, u32)> for Dimensions {
    fn from((x, y, z): (u32, u32, u32)) -> Self {
        Self { x, y, z }
    }
}

#[derive(Clone, Copy)]
enum Grid {
    Blocks(Dimensions),
    Threads(usize),
}

/// A launch in the making, from [`Stream::launch`]. Add the arguments in the kernel's order.
#[must_use = "nothing runs until `submit`"]
pub struct Launch<'a> {
    stream: &'a Stream,
    kernel: &'a Kernel,
    grid: Option<Grid>,
    block: Option<Dimensions>,
    shared_bytes: usize,
    arguments: Vec<Argument>,
    uses: Vec<Use<'a>>,
}

impl Stream {
    /// Begins a launch of `kernel` on this stream.
    ///
    /// ```no_run
    /// # let gpu = gpuferry::Device::auto()?;
    /// # let stream = gpu.stream()?;
    /// let source = "__global__ void scale(float* x, float factor, unsigned long long n) {
    ///     unsigned long long i = blockIdx.x * (unsigned long long)blockDim.x + threadIdx.x;
    ///     if (i < n) x[i] *= factor;
    /// }";
    /// let scale = gpu.compile(source)?.kernel("scale")?;
    /// let mut x = stream.upload(&[1.0f32, 2.0, 3.0])?;
    /// let launch = stream.launch(&scale).threads(3).write(&mut x).value(2.0f32).value(3u64);
    /// // SAFETY: the arguments match the signature, and the kernel stays within `n` elements.
    /// unsafe { launch.submit() }?;
    /// # Ok::<(), gpuferry::Error>(())
    /// ```
    pub fn launch<'a>(&'a self, kernel: &'a Kernel) -> Launch<'a> {
        Launch {
            stream: self,
            kernel,
            grid: None,
            block: None,
            shared_bytes: 0,
            arguments: Vec::new(),
            uses: Vec::new(),
        }
    }
}

impl<'a> Launch<'a> {
    /// Sets the number of blocks. An empty grid runs nothing.
    pub fn grid(mut self, blocks: impl Into<Dimensions>) -> Self {
        self.grid = Some(Grid::Blocks(blocks.into()));
        self
    }

    /// Sets the grid to the fewest blocks that give `count` threads along x.
    pub fn threads(mut self, count: usize) -> Self {
        self.grid = Some(Grid::Threads(count));
        self
    }

    /// Sets the threads in a block: by default 256, or fewer if the kernel can't have so many.
    pub fn block(mut self, threads: impl Into<Dimensions>) -> Self {
        self.block = Some(threads.into());
        self
    }

    /// Sets each block's dynamic shared memory, up to the most that the GPU has.
    pub fn shared_memory(mut self, bytes: usize) -> Self {
        self.shared_bytes = bytes;
        self
    }

    /// Adds a pointer to memory that the kernel only reads.
    pub fn read<T: Pod>(self, memory: impl Into<DeviceView<'a, T>>) -> Self {
        self.memory(memory.into().0.region, Access::Read)
    }

    /// Adds a pointer to memory that the kernel writes, and may read.
    pub fn write<T: Pod>(self, memory: impl Into<DeviceViewMut<'a, T>>) -> Self {
        self.memory(memory.into().0.region, Access::Write)
    }

    /// Adds a number or a `#[repr(C)]` struct, passed by value.
    pub fn value<T: Pod>(self, value: T) -> Self {
        self.value_bytes(bytemuck::bytes_of(&value))
    }

    /// Adds a value whose type is known only at run time.
    pub fn value_bytes(mut self, bytes: &[u8]) -> Self {
        self.arguments.push(Argument::Value(bytes.to_vec()));
        self
    }

    fn memory(mut self, region: Region<'a>, access: Access) -> Self {
        self.arguments.push(Argument::Memory {
            address: region.address,
            bytes: region.bytes,
            access,
        });
        self.uses.push(region.used(access));
        self
    }

    /// Queues the kernel after the pending work on its arguments, and returns at once.
    ///
    /// The shape is checked first. With CUDA 12.4 or later, so are the arguments' number and sizes.
    ///
    /// # Safety
    /// The arguments match the kernel's parameters. The kernel stays within the memory that it is
    /// given and writes only what was added with [`write`](Self::write). Any other memory that it
    /// uses stays valid, and free of conflicting work, until it has ended.
    #[track_caller]
    pub unsafe fn submit(mut self) -> Result<()> {
        let _origin = self.stream.attribute();
        let (grid, block) = self.shape()?;
        self.check_arguments()?;
        if let Some(module) = &self.kernel.module {
            self.uses.push(module.used_on(self.stream.queue.backend())?);
        }
        let invocation =
            Invocation { grid, block, shared_bytes: self.shared_bytes, arguments: self.arguments };
        let queued = self.stream.queue.submit(&self.uses, |backend, stream| {
            if grid.contains(&0) {
                return Ok(());
            }
            let label = self.stream.tag.label(SpanKind::Kernel, self.kernel.name());
            let _timer = label.map(|label| label.time_stream(stream));
            // SAFETY: the caller vouches for the kernel, and the trackers order it and keep its
            // memory and its module alive.
            unsafe { backend.launch(&self.kernel.function.code, invocation, stream) }
        });
        queued.map(drop)
    }

    fn shape(&self) -> Result<([u32; 3], [u32; 3])> {
        let (name, limits) = (self.kernel.name(), &self.kernel.function);
        let axes = |Dimensions { x, y, z }| [x, y, z];
        let fits = |size: [u32; 3], largest: [u32; 3]| {
            size.iter().zip(largest).all(|(&size, largest)| size <= largest)
        };

        let block = axes(self.block.unwrap_or(DEFAULT_BLOCK.min(limits.max_threads).into()));
        if !fits(block, LARGEST_BLOCK)
            || !(1..=limits.max_threads).contains(&block.iter().product())
        {
            let problem = format!(
                "{block:?} does not suit `{name}`; use 1 to {} threads, within {LARGEST_BLOCK:?}",
                limits.max_threads
            );
            return Err(Error::invalid("block", problem));
        }
        let grid = match self.grid {
            Some(Grid::Blocks(blocks)) => axes(blocks),
            Some(Grid::Threads(count)) => {
                [count.div_ceil(block[0] as usize).try_into().unwrap_or(u32::MAX), 1, 1]
            }
            None => {
                return Err(Error::invalid(
                    "grid",
                    format!("the launch of `{name}` has none; call grid or threads"),
                ));
            }
        };
        if !fits(grid, LARGEST_GRID) {
            return Err(Error::invalid(
                "grid",
                format!(
                    "{grid:?} exceeds {LARGEST_GRID:?}; let each thread loop over more elements"
                ),
            ));
        }
        if self.shared_bytes > limits.max_shared_bytes {
            let problem = format!(
                "{} bytes are too many for `{name}`; use at most {}",
                self.shared_bytes, limits.max_shared_bytes
            );
            return Err(Error::invalid("shared memory", problem));
        }
        Ok((grid, block))
    }

    fn check_arguments(&self) -> Result<()> {
        let Some(expected) = &self.kernel.function.parameter_sizes else { return Ok(()) };
        let sizes = self.arguments.iter().map(|argument| match argument {
            Argument::Memory { .. } => size_of::<u64>(),
            Argument::Value(bytes) => bytes.len(),
        });
        if sizes.clone().eq(expected.iter().copied()) {
            return Ok(());
        }
        let (name, given) = (self.kernel.name(), sizes.collect::<Vec<_>>());
        let problem = format!(
            "`{name}` takes parameters of {expected:?} bytes but got {given:?}; match their number and types"
        );
        Err(Error::invalid("kernel arguments", problem))
    }
}

impl fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch")
            .field("kernel", self.kernel)
            .field("arguments", &self.arguments)
            .finish_non_exhaustive()
    }
}
