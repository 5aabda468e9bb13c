//! One input, one output and a kernel of adjustable length between them, with the result checked.
//!
//! Each run reads another part of one random array and has another addend, so no stale byte passes.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpuferry::trace::MemoryKind;
use gpuferry::{
    Device, DeviceBuffer, DeviceKind, DeviceView, DeviceViewMut, Kernel, PinnedBuffer, Pipeline,
    Stream,
};

use crate::measure::{Sample, all_in_parallel, contest, filled, ratio, same_bytes, timed};

pub const ELEMENT: usize = size_of::<u32>();
/// How many elements the input can move.
const SLACK: usize = 1 << 18;
const FACTOR: u32 = 1_664_525;

pub struct Workload {
    pub churn: Churn,
    /// For the kernel's input and output.
    on_device: [DeviceBuffer<u32>; 2],
    streams: [Stream; 2],
    pageable: [Vec<u32>; 2],
    pinned: [PinnedBuffer<u32>; 2],
    random: fastrand::Rng,
}

pub struct Churn {
    kernel: Kernel,
    pub steps: u32,
    addend: u32,
}

/// What a program works with. It leaves the kernel's result in `output`, and returns its time.
pub struct Run<'a> {
    pub churn: &'a Churn,
    pub input: &'a [u32],
    pub output: &'a mut [u32],
    pub on_input: DeviceViewMut<'a, u32>,
    pub on_output: DeviceViewMut<'a, u32>,
    pub streams: &'a [Stream; 2],
}

impl Workload {
    pub fn new(device: &Device, most_bytes: usize) -> Result<Self> {
        Self::allocate(device, most_bytes / ELEMENT)
            .context("can't set the benchmark up (--quick needs less memory)")
    }

    fn allocate(device: &Device, len: usize) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(5);
        let mut input = filled(len + SLACK, 0)?;
        random.fill(bytemuck::cast_slice_mut(&mut input));
        Ok(Self {
            churn: Churn::new(device)?,
            on_device: [device.zeros(len)?, device.zeros(len)?],
            streams: [device.stream()?, device.stream()?],
            pinned: [device.pinned_from(&input)?, device.pinned_zeros(len)?],
            pageable: [input, filled(len, 1)?],
            random,
        })
    }

    pub fn prepare(&mut self, memory: MemoryKind, bytes: usize) -> Result<Run<'_>> {
        let (len, offset) = (bytes / ELEMENT, self.random.usize(..SLACK / 64) * 64);
        self.churn.addend = self.random.u32(..);
        let [input, output] = match memory {
            MemoryKind::Pinned => self.pinned.each_mut().map(|values| &mut values[..]),
            _ => self.pageable.each_mut().map(|values| &mut values[..]),
        };
        let [on_input, on_output] = self.on_device.each_mut().map(|buffer| buffer.slice_mut(..len));
        Ok(Run {
            churn: &self.churn,
            input: &input[offset..][..len],
            output: &mut output[..len],
            on_input: on_input?,
            on_output: on_output?,
            streams: &self.streams,
        })
    }

    pub fn sample(
        &mut self,
        memory: MemoryKind,
        bytes: usize,
        program: impl FnOnce(&mut Run<'_>) -> Result<Duration>,
    ) -> Result<Sample> {
        let mut run = self.prepare(memory, bytes)?;
        Ok(Sample { time: program(&mut run)?, right: run.churn.gave(run.input, run.output) })
    }

    /// The steps that make the kernel as long as the upload from pinned memory.
    pub fn steps_of_an_upload(&mut self, bytes: usize) -> Result<u32> {
        let time = |workload: &mut Self, program: fn(&mut Run<'_>) -> Result<Duration>| {
            anyhow::Ok(
                contest(&[()], 3, |()| workload.sample(MemoryKind::Pinned, bytes, program))?[0]
                    .median,
            )
        };
        let upload = time(self, |run| run.upload_alone())?;
        self.churn.steps = 16;
        // The first guess is bound by memory rather than by its steps.
        for _ in 0..4 {
            let kernel = time(self, |run| run.kernel_alone())?;
            self.churn.steps =
                (f64::from(self.churn.steps) * ratio(upload, kernel)).clamp(1.0, 1e6) as u32;
        }
        Ok(self.churn.steps)
    }
}

impl Churn {
    fn new(device: &Device) -> Result<Self> {
        let kernel = match device.info().kind {
            DeviceKind::Cuda => device.load_ptx(include_str!("churn.ptx"))?.kernel("churn")?,
            _ => Kernel::from_fn("churn", |call| {
                let (steps, factor, addend) =
                    (call.value::<u32>(3)?, call.value(4)?, call.value(5)?);
                let step = |x: u32, _| x.wrapping_mul(factor).wrapping_add(addend);
                let pairs = call.write::<u32>(1)?.iter_mut().zip(call.read::<u32>(0)?);
                pairs.for_each(|(out, &x)| *out = (0..steps).fold(x, step));
                Ok(())
            }),
        };
        Ok(Self { kernel, steps: 1, addend: 0 })
    }

    pub fn launch<'a>(
        &'a self,
        stream: &'a Stream,
        input: impl Into<DeviceView<'a, u32>>,
        output: impl Into<DeviceViewMut<'a, u32>>,
    ) -> gpuferry::Result<()> {
        let (input, output) = (input.into(), output.into());
        let len = input.len().min(output.len());
        let launch = stream.launch(&self.kernel).threads(len).read(input).write(output);
        let launch = launch.value(len as u64).value(self.steps).value(FACTOR).value(self.addend);
        // SAFETY: this is the signature in `churn.cu`, and both arrays have `len` elements.
        unsafe { launch.submit() }
    }

    /// All the steps together are one multiplication and one addition.
    fn gave(&self, input: &[u32], output: &[u32]) -> bool {
        let factor = FACTOR.wrapping_pow(self.steps);
        let addend =
            (0..self.steps).fold(0u32, |sum, _| sum.wrapping_mul(FACTOR).wrapping_add(self.addend));
        all_in_parallel(input.len(), ELEMENT, |part| {
            let pairs = input[part.clone()].iter().zip(&output[part]);
            pairs
                .fold(true, |all, (x, &y)| all & (x.wrapping_mul(factor).wrapping_add(addend) == y))
        })
    }
}

impl Run<'_> {
    pub fn device(&self) -> Device {
        self.streams[0].device().clone()
    }

    fn upload(&mut self, stream: &Stream) -> gpuferry::Result<()> {
        stream.copy(self.input, &mut self.on_input).map(drop)
    }

    fn compute(&mut self, stream: &Stream) -> gpuferry::Result<()> {
        self.churn.launch(stream, &self.on_input, &mut self.on_output)?;
        stream.synchronize()
    }

    pub fn compute_and_download(&mut self, stream: &Stream) -> gpuferry::Result<()> {
        self.churn.launch(stream, &self.on_input, &mut self.on_output)?;
        stream.copy(&self.on_output, &mut *self.output).map(drop)
    }

    pub fn upload_alone(&mut self) -> Result<Duration> {
        let stream = &self.streams[0];
        let ((), time) = timed(|| self.upload(stream))?;
        Ok(self.compute_and_download(stream).map(|()| time)?)
    }

    pub fn kernel_alone(&mut self) -> Result<Duration> {
        let stream = &self.streams[0];
        self.upload(stream)?;
        let ((), time) = timed(|| self.compute(stream))?;
        stream.copy(&self.on_output, &mut *self.output)?;
        Ok(time)
    }

    pub fn both_ways(&mut self) -> Result<Duration> {
        let [up, down] = self.streams;
        up.copy(self.input, &mut self.on_output)?;
        let (_, time) = timed(|| {
            up.scope(|s| {
                s.copy(self.input, &mut self.on_input)?;
                s.on(down).copy(&self.on_output, &mut *self.output)
            })
        })?;
        let [sent, returned] = [self.input, self.output].map(bytemuck::cast_slice);
        ensure!(same_bytes(sent, returned), "a download gave wrong bytes; please report this");
        Ok(self.compute_and_download(up).map(|()| time)?)
    }

    /// Upload, kernel and download, queued at once on one stream.
    pub fn serial(&mut self) -> Result<Duration> {
        let stream = &self.streams[0];
        let work = || {
            stream.scope(|s| {
                s.copy(self.input, &mut self.on_input)?;
                self.churn.launch(stream, &self.on_input, &mut self.on_output)?;
                s.copy(&self.on_output, &mut *self.output)
            })
        };
        Ok(timed(work)?.1)
    }

    pub fn blocking(&mut self, stream: &Stream) -> Result<Duration> {
        Ok(timed(|| self.upload(stream).and_then(|()| self.compute_and_download(stream)))?.1)
    }

    /// Also gives the number of chunks.
    pub fn pipeline_on(
        &mut self,
        device: &Device,
        settle: impl FnOnce(Pipeline<'_>) -> Pipeline<'_>,
    ) -> Result<(usize, Duration)> {
        let (summary, time) = timed(|| {
            settle(Pipeline::new(device).input(self.input).output(&mut *self.output))
                .run(|chunk| self.churn.launch(chunk.stream(), chunk.input(0)?, chunk.output(0)?))
        })?;
        Ok((summary.chunks, time))
    }

    pub fn pipeline(&mut self) -> Result<Duration> {
        Ok(self.pipeline_on(&self.device(), |pipeline| pipeline)?.1)
    }

    pub fn in_chunks_of(&mut self, bytes: usize) -> Result<Duration> {
        Ok(self.pipeline_on(&self.device(), |pipeline| pipeline.chunk_rows(bytes / ELEMENT))?.1)
    }
}
