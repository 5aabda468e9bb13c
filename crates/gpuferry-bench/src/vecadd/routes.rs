//! The five ways to compute c = a + b from host to host.

use std::time::Duration;

use anyhow::Result;
use gpuferry::{AddKernel, Device, DeviceBuffer, PinnedBuffer, Pipeline, RouteChoice, Stream};

use crate::measure::{Sample, filled, same_bytes, timed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    SerialPageable,
    SerialPinned,
    FourStreams,
    PipelinePinned,
    PipelinePageable,
}

impl Route {
    pub const ALL: [Self; 5] = [
        Self::SerialPageable,
        Self::SerialPinned,
        Self::FourStreams,
        Self::PipelinePinned,
        Self::PipelinePageable,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::SerialPageable => "serial-pageable",
            Self::SerialPinned => "serial-pinned",
            Self::FourStreams => "four-streams",
            Self::PipelinePinned => "pipeline-pinned",
            Self::PipelinePageable => "pipeline-pageable",
        }
    }
}

/// The upload, the kernel and the download of a serial run, by the device's clock.
pub type Stages = [Duration; 3];

pub struct Experiment {
    pageable: [Vec<f32>; 3],
    pinned: [PinnedBuffer<f32>; 3],
    expected: Vec<f32>,
    gpu: Gpu,
}

struct Gpu {
    device: Device,
    add: AddKernel<f32>,
    /// They leave pageable memory to the driver, as a program without gpuferry would.
    streams: Vec<Stream>,
    buffers: [DeviceBuffer<f32>; 3],
}

impl Experiment {
    pub fn new(device: &Device, n: usize) -> Result<Self> {
        let mut pinned =
            [device.pinned_zeros(n)?, device.pinned_zeros(n)?, device.pinned_zeros(n)?];
        let mut pageable = [filled(n, 0.0)?, filled(n, 0.0)?, filled(n, 0.0)?];
        let mut random = fastrand::Rng::with_seed(1);
        for (pageable, pinned) in pageable.iter_mut().zip(&mut pinned).take(2) {
            pageable.fill_with(|| random.f32() * 2000.0 - 1000.0);
            pinned.copy_from_slice(pageable);
        }
        let mut expected = filled(n, 0.0)?;
        for (sum, (a, b)) in expected.iter_mut().zip(pageable[0].iter().zip(&pageable[1])) {
            *sum = a + b;
        }
        let gpu = Gpu {
            device: device.clone(),
            add: AddKernel::new(device)?,
            streams: (0..4)
                .map(|_| device.stream_builder().route(RouteChoice::Driver).build())
                .collect::<Result<_, _>>()?,
            buffers: [device.zeros(n)?, device.zeros(n)?, device.zeros(n)?],
        };
        Ok(Self { pageable, pinned, expected, gpu })
    }

    pub fn run(&mut self, route: Route) -> Result<(Sample, Option<Stages>)> {
        let [a, b, c] = match route {
            Route::SerialPageable | Route::PipelinePageable => {
                self.pageable.each_mut().map(|values| &mut values[..])
            }
            _ => self.pinned.each_mut().map(|values| &mut values[..]),
        };
        let gpu = &mut self.gpu;
        c.fill(f32::NAN);
        gpu.clear()?;
        let (stages, time) = timed(|| match route {
            Route::SerialPageable | Route::SerialPinned => gpu.serial(a, b, c).map(Some),
            Route::FourStreams => gpu.four_streams(a, b, c).map(|()| None),
            Route::PipelinePinned | Route::PipelinePageable => Pipeline::new(&gpu.device)
                .input(a)
                .input(b)
                .output(&mut *c)
                .run(|chunk| gpu.add.launch(chunk))
                .map(|_| None),
        })?;
        Ok((
            Sample {
                time,
                right: same_bytes(bytemuck::cast_slice(c), bytemuck::cast_slice(&self.expected)),
            },
            stages,
        ))
    }
}

impl Gpu {
    fn clear(&mut self) -> gpuferry::Result<()> {
        self.buffers.iter_mut().try_for_each(|buffer| self.streams[0].fill(buffer, f32::NAN))?;
        self.streams[0].synchronize()
    }

    fn serial(&mut self, a: &[f32], b: &[f32], c: &mut [f32]) -> gpuferry::Result<Stages> {
        let (stream, [on_a, on_b, on_c]) = (&self.streams[0], &mut self.buffers);
        let [start, uploaded, added, end] = stream.scope(|s| {
            let start = stream.record()?;
            s.copy(a, &mut *on_a)?;
            s.copy(b, &mut *on_b)?;
            let uploaded = stream.record()?;
            self.add.launch_on(stream, &*on_a, &*on_b, &mut *on_c)?;
            let added = stream.record()?;
            s.copy(&*on_c, c)?;
            Ok([start, uploaded, added, stream.record()?])
        })?;
        Ok([
            uploaded.elapsed_since(&start)?,
            added.elapsed_since(&uploaded)?,
            end.elapsed_since(&added)?,
        ])
    }

    fn four_streams(&mut self, a: &[f32], b: &[f32], c: &mut [f32]) -> gpuferry::Result<()> {
        let quarter = c.len().div_ceil(4).max(1);
        let [on_a, on_b, on_c] = &mut self.buffers;
        let on_host = a.chunks(quarter).zip(b.chunks(quarter)).zip(c.chunks_mut(quarter));
        let on_device =
            on_a.chunks_mut(quarter)?.zip(on_b.chunks_mut(quarter)?).zip(on_c.chunks_mut(quarter)?);
        self.streams[0].scope(|s| {
            for ((((a, b), c), ((mut on_a, mut on_b), mut on_c)), stream) in
                on_host.zip(on_device).zip(&self.streams)
            {
                let s = s.on(stream);
                s.copy(a, &mut on_a)?;
                s.copy(b, &mut on_b)?;
                self.add.launch_on(stream, &on_a, &on_b, &mut on_c)?;
                s.copy(&on_c, c)?;
            }
            Ok(())
        })
    }
}
