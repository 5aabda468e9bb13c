//! A kernel of a chosen length, whose result shows that every block ran.

use std::time::Duration;

use anyhow::Result;
use gpuferry::{Device, DeviceBuffer, DeviceKind, Kernel, Stream};

/// The most that a block may have, so that few blocks fit the GPU at once.
const THREADS: u32 = 1024;

pub struct Spin {
    kernel: Kernel,
    marks: DeviceBuffer<u32>,
    mark: u32,
    block_time: Duration,
}

impl Spin {
    pub fn new(device: &Device, blocks: u32, block_time: Duration) -> Result<Self> {
        let kernel = match device.info().kind {
            DeviceKind::Cuda => device.load_ptx(include_str!("spin.ptx"))?.kernel("spin")?,
            _ => Kernel::from_fn("spin", |call| {
                std::thread::sleep(Duration::from_nanos(call.value(2)?));
                call.write::<u32>(0)?.fill(call.value(1)?);
                Ok(())
            }),
        };
        Ok(Self { kernel, marks: device.zeros(blocks as usize)?, mark: 0, block_time })
    }

    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        self.mark += 1;
        let launch = stream.launch(&self.kernel).grid(self.marks.len() as u32).block(THREADS);
        let launch =
            launch.write(&mut self.marks).value(self.mark).value(self.block_time.as_nanos() as u64);
        // SAFETY: this is the signature in `spin.cu`, and there is a mark for each block.
        Ok(unsafe { launch.submit() }?)
    }

    /// Waits for the last launch, and checks it.
    pub fn has_run(&self, stream: &Stream) -> Result<bool> {
        Ok(stream.download(&self.marks)?.iter().all(|&mark| mark == self.mark))
    }
}
