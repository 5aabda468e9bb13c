//! Kernels that run on every device and are safe to launch: `kernels.cu`, and its CPU twins.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::{Kernel, KernelCall};
use crate::device::Device;
use crate::error::{Result, check_lengths};
use crate::info::DeviceKind;
use crate::memory::{DeviceView, DeviceViewMut};
use crate::stream::Stream;

const PTX: &str = include_str!("kernels.ptx");
/// Enough to fill any GPU; the kernels loop over the rest.
const MOST_THREADS: usize = 1 << 22;

fn load(device: &Device, name: &str, twin: fn(&KernelCall<'_>) -> Result<()>) -> Result<Kernel> {
    match device.info().kind {
        DeviceKind::Cuda => device.load_ptx(PTX)?.kernel(name),
        DeviceKind::Cpu => Ok(Kernel::from_fn(name, twin)),
    }
}

/// The element types of [`AddKernel`]: the integers of 8 to 64 bits, `f32` and `f64`.
pub trait Addable: Pod + sealed::Sum {}

mod sealed {
    pub trait Sum {
        const KERNEL: &'static str;
        fn sum(a: Self, b: Self) -> Self;
    }
}

macro_rules! addable {
    ($($element:ty: $kernel:literal, $sum:expr;)*) => {$(
        impl Addable for $element {}

        impl sealed::Sum for $element {
            const KERNEL: &'static str = $kernel;

            fn sum(a: Self, b: Self) -> Self {
                $sum(a, b)
            }
        }
    )*};
}
addable! {
    u8: "add_u8", Self::wrapping_add;
    i8: "add_u8", Self::wrapping_add;
    u16: "add_u16", Self::wrapping_add;
    i16: "add_u16", Self::wrapping_add;
    u32: "add_u32", Self::wrapping_add;
    i32: "add_u32", Self::wrapping_add;
    u64: "add_u64", Self::wrapping_add;
    i64: "add_u64", Self::wrapping_add;
    f32: "add_f32", std::ops::Add::add;
    f64: "add_f64", std::ops::Add::add;
}

/// Adds two arrays, element by element. Integers wrap.
#[derive(Clone, Debug)]
pub struct AddKernel<T> {
    kernel: Kernel,
    element: PhantomData<T>,
}

impl<T: Addable> AddKernel<T> {
    /// Loads the kernel. The driver may wait for the whole GPU to do that, so keep the result.
    pub fn new(device: &Device) -> Result<Self> {
        let kernel = load(device, T::KERNEL, |call| {
            let pairs = call.read::<T>(0)?.iter().zip(call.read::<T>(1)?);
            call.write::<T>(2)?
                .iter_mut()
                .zip(pairs)
                .for_each(|(sum, (&a, &b))| *sum = T::sum(a, b));
            Ok(())
        })?;
        Ok(Self { kernel, element: PhantomData })
    }

    /// Queues `sum = a + b` and returns at once. The lengths must be equal.
    #[track_caller]
    pub fn launch_on<'a>(
        &self,
        stream: &Stream,
        a: impl Into<DeviceView<'a, T>>,
        b: impl Into<DeviceView<'a, T>>,
        sum: impl Into<DeviceViewMut<'a, T>>,
    ) -> Result<()> {
        let (a, b, sum) = (a.into(), b.into(), sum.into());
        let len = sum.len();
        check_lengths(a.len(), len)?;
        check_lengths(b.len(), len)?;
        let launch = stream
            .launch(&self.kernel)
            .threads(len.min(MOST_THREADS))
            .read(a)
            .read(b)
            .write(sum)
            .value(len as u64);
        // SAFETY: this is the signature in `kernels.cu`, and each array has `len` elements.
        unsafe { launch.submit() }
    }
}

/// Copies an array of any type with a kernel, rather than a copy engine.
#[derive(Clone, Debug)]
pub struct CopyKernel {
    kernel: Kernel,
}

impl CopyKernel {
    /// Loads the kernel. The driver may wait for the whole GPU to do that, so keep the result.
    pub fn new(device: &Device) -> Result<Self> {
        let kernel = load(device, "copy", |call| {
            call.write::<u8>(1)?.copy_from_slice(call.read(0)?);
            Ok(())
        })?;
        Ok(Self { kernel })
    }

    /// Queues the copy and returns at once. The lengths must be equal.
    #[track_caller]
    pub fn launch_on<'a, T: Pod>(
        &self,
        stream: &Stream,
        source: impl Into<DeviceView<'a, T>>,
        destination: impl Into<DeviceViewMut<'a, T>>,
    ) -> Result<()> {
        let (source, destination) = (source.into(), destination.into());
        check_lengths(source.len(), destination.len())?;
        let bytes = source.len() * size_of::<T>();
        // Each thread moves 16 bytes at a time.
        let threads = bytes.div_ceil(16).min(MOST_THREADS);
        let launch = stream
            .launch(&self.kernel)
            .threads(threads)
            .read(source)
            .write(destination)
            .value(bytes as u64);
        // SAFETY: this is the signature in `kernels.cu`, and both arrays have `bytes` bytes.
        unsafe { launch.submit() }
    }
}
