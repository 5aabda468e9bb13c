//! A pipeline over a sequence whose length nobody knows.

use std::ops::DerefMut;
use std::time::Instant;

use bytemuck::Pod;

use super::chunk_layout::{ChunkLayout, ChunkSource, Part};
use super::operand::{Operand, Role};
use super::plan::{ALIGNMENT, DEPTH, check_not_zero};
use super::results::result_memory;
use super::run::Run;
use super::{Chunk, PipelineSummary};
use crate::backend::origin::Origin;
use crate::device::Device;
use crate::error::{Error, Result, byte_size};
use crate::layout::{Layout, invalid};
use crate::memory::DeviceBuffer;
use crate::order::Region;
use crate::route::RouteChoice;
use crate::stream::Priority;
use crate::trace::FRAMES;
use crate::transfer::{Endpoint, Source};

/// Takes frames from an iterator through the device, each as one [`Chunk`] with an input and an
/// output, and hands back their results in order.
///
/// It asks for a frame only when fewer than [`depth`](Self::depth) are under way, so a slow
/// consumer holds the source back, and memory stays bounded however long that runs.
///
/// ```
/// use gpuferry::{CopyKernel, Device, FramePipeline};
///
/// let gpu = Device::auto()?;
/// let copy = CopyKernel::new(&gpu)?;
/// let frames = (0..100u8).map(|shade| vec![shade; 640 * 480]);
/// FramePipeline::new(&gpu).run(
///     frames,
///     |chunk| copy.launch(chunk),
///     |frame, result: &[u8]| {
///         assert!(frame == result);
///         Ok(())
///     },
/// )?;
/// # Ok::<(), gpuferry::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "nothing moves until `run`"]
pub struct FramePipeline<'a, T> {
    device: &'a Device,
    layout: Option<Layout<T>>,
    output_len: Option<usize>,
    depth: usize,
    priority: Priority,
    route: RouteChoice,
}

impl<'a, T: Pod> FramePipeline<'a, T> {
    /// A pipeline for frames of `T`, which may differ in length.
    pub fn new(device: &'a Device) -> Self {
        Self {
            device,
            layout: None,
            output_len: None,
            depth: DEPTH,
            priority: Priority::Normal,
            route: RouteChoice::Auto,
        }
    }

    /// Lays this over each frame, such as one with padded rows. Its elements arrive packed, and the
    /// chunk's rows are its first axis.
    pub fn layout(mut self, layout: Layout<T>) -> Self {
        self.layout = Some(layout);
        self
    }

    /// Fixes the elements in each result. By default it has as many as its frame's input.
    pub fn output_len(mut self, len: usize) -> Self {
        self.output_len = Some(len);
        self
    }

    /// Sets the most frames that are under way, by default 4. No result is handed back while the
    /// iterator blocks, so for a live source, 1 gives the least delay.
    pub fn depth(mut self, frames: usize) -> Self {
        self.depth = frames;
        self
    }

    /// Sets the priority of the run's copies and of [`Chunk::stream`].
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// Forces the route of the frames, for comparison.
    pub fn route(mut self, route: RouteChoice) -> Self {
        self.route = route;
        self
    }

    /// Calls `compute` for each frame as [`Pipeline::run`](crate::Pipeline::run) does. Once its
    /// result has arrived, `deliver` gets the frame back, and that result. All calls are in order
    /// and on this thread.
    ///
    /// An error from either closure ends the run, and drops the frames that are under way. A frame that
    /// doesn't fit its layout or the device ends it once those before it have been delivered.
    #[track_caller]
    pub fn run<F: AsRef<[T]>, U: Pod>(
        self,
        frames: impl IntoIterator<Item = F>,
        compute: impl FnMut(&Chunk<'_>) -> Result<()>,
        deliver: impl FnMut(F, &[U]) -> Result<()>,
    ) -> Result<PipelineSummary> {
        let (started, _origin) = (Instant::now(), Origin::caller(None).attribute());
        check_not_zero("pipeline depth", Some(self.depth))?;
        let frames = frames.into_iter();
        let mut source = Frames { settings: &self, frames, deliver, slots: Vec::new(), rows: 0 };
        // SAFETY: a frame and its result stay untouched in their device slot until they are delivered.
        let summary = unsafe { Run::new(self.device, &mut source, self.depth, self.priority) }?
            .run(compute)?;
        Ok(PipelineSummary {
            device_bytes: source.slots.iter().map(|slot| slot.memory.len()).sum(),
            elapsed: started.elapsed(),
            ..summary
        })
    }
}

struct Frames<'a, T, I: Iterator, U, D> {
    settings: &'a FramePipeline<'a, T>,
    frames: I,
    deliver: D,
    slots: Vec<DeviceSlot<I::Item, U>>,
    rows: usize,
}

struct DeviceSlot<F, U> {
    /// Boxed, so that its elements stay where they are.
    frame: Option<Box<F>>,
    memory: DeviceBuffer<u8>,
    /// The result is its first `result_len` elements.
    results: Box<dyn DerefMut<Target = [U]>>,
    result_len: usize,
}

impl<T: Pod, I, U: Pod, D> ChunkSource for Frames<'_, T, I, U, D>
where
    I: Iterator<Item: AsRef<[T]>>,
    D: FnMut(I::Item, &[U]) -> Result<()>,
{
    fn name(&self) -> &'static str {
        FRAMES
    }

    fn load(&mut self, chunk: usize) -> Result<Option<ChunkLayout>> {
        let Some(frame) = self.frames.next() else { return Ok(None) };
        let FramePipeline { device, layout, output_len, depth, route, .. } = *self.settings;
        let allocate = |bytes| DeviceBuffer::unwritten(&device.shared.memory, bytes);
        if chunk < depth {
            let results = Box::new(Vec::new());
            self.slots.push(DeviceSlot {
                frame: None,
                memory: allocate(0)?,
                results,
                result_len: 0,
            });
        }
        let slot = &mut self.slots[chunk % depth];
        let elements: &[T] = (**slot.frame.insert(Box::new(frame))).as_ref();
        let whole = elements.endpoint()?;
        let picked = match &layout {
            Some(layout) => {
                whole.laid_out(&layout.bytes).map_err(|error| in_frame(chunk, error))?
            }
            None => whole,
        };
        let input = Operand::new::<T>(Role::Input, &picked)?.routed(device, route);

        slot.result_len = output_len.unwrap_or(input.len);
        let output_bytes = byte_size::<U>(slot.result_len)?.next_multiple_of(ALIGNMENT);
        let bytes = output_bytes.saturating_add(input.upload.bytes());
        if slot.memory.len() < bytes {
            // The old one goes first, as there may be no room for both.
            slot.memory = allocate(0)?;
            slot.memory = allocate(bytes)?;
        }
        if slot.results.len() < slot.result_len {
            // Doubling keeps frames that grow from filling the pinned pool with outgrown blocks.
            let doubled = slot.results.len().saturating_mul(2);
            slot.results = result_memory(device, slot.result_len.max(doubled))?;
        }
        let result = Endpoint::writing(&mut slot.results[..slot.result_len]);
        let output = Operand::new::<U>(Role::Output, &result)?.routed(device, route);

        let region = slot.memory.elements().region;
        let parts = [(&input, output_bytes), (&output, 0)]
            .map(|(operand, offset)| Part::new(operand, 0..operand.len, region, offset));
        let first_row = self.rows;
        self.rows = first_row.checked_add(input.rows.unwrap_or(input.len)).ok_or_else(|| {
            invalid(format_args!(
                "frame {chunk} takes the count of rows from {first_row} past {}; check the frames' shape",
                usize::MAX
            ))
        })?;
        Ok(Some(ChunkLayout {
            rows: first_row..self.rows,
            halo: [0; 2],
            neighbours: [chunk, usize::MAX],
            output_bytes,
            parts: parts.into(),
        }))
    }

    fn slot(&self, chunk: usize) -> Region<'_> {
        self.slots[chunk % self.settings.depth].memory.elements().region
    }

    fn deliver(&mut self, chunk: usize) -> Result<()> {
        let DeviceSlot { frame, results, result_len, .. } =
            &mut self.slots[chunk % self.settings.depth];
        let frame = frame.take().expect("each chunk is loaded once and delivered once");
        (self.deliver)(*frame, &results[..*result_len])
    }
}

fn in_frame(index: usize, error: Error) -> Error {
    match error {
        Error::InvalidLayout { problem } => invalid(format_args!("in frame {index}, {problem}")),
        other => other,
    }
}
