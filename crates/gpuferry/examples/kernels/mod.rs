//! The kernels that the examples share: PTX on a GPU, and closures on the CPU device.
#![allow(dead_code, reason = "no example uses them all")]

use std::time::Duration;

use gpuferry::{Device, DeviceKind, DeviceViewMut, Kernel, Result, Stream};

pub struct Kernels {
    twice: Kernel,
    pause: Kernel,
}

impl Kernels {
    pub fn load(gpu: &Device) -> Result<Self> {
        if gpu.info().kind == DeviceKind::Cuda {
            let module = gpu.load_ptx(include_str!("kernels.ptx"))?;
            return Ok(Self { twice: module.kernel("twice")?, pause: module.kernel("pause")? });
        }
        let twice = Kernel::from_fn("twice", |call| {
            call.write::<f32>(0)?.iter_mut().for_each(|x| *x *= 2.0);
            Ok(())
        });
        let pause = Kernel::from_fn("pause", |call| {
            call.value(0).map(Duration::from_nanos).map(std::thread::sleep)
        });
        Ok(Self { twice, pause })
    }

    /// Queues doubling every element.
    pub fn twice(&self, stream: &Stream, x: DeviceViewMut<'_, f32>) -> Result<()> {
        let n = x.len();
        // SAFETY: the arguments match the signature, and the kernel stays within `n` elements.
        unsafe { stream.launch(&self.twice).threads(n).write(x).value(n as u64).submit() }
    }

    /// Keeps a stream busy.
    pub fn pause(&self, stream: &Stream, length: Duration) -> Result<()> {
        let launch = stream.launch(&self.pause).grid(1).block(1).value(length.as_nanos() as u64);
        // SAFETY: the argument matches the signature, and the kernel touches no memory.
        unsafe { launch.submit() }
    }
}
