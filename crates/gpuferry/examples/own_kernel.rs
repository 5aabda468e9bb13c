//! Runs a kernel of your own over an array in place: CUDA source on a GPU, which needs NVRTC, and
//! a closure on the CPU device.

use gpuferry::{Device, DeviceKind, Kernel, Pipeline};

const SOURCE: &str = "
__global__ void scale(float* x, float factor, unsigned long long n) {
    unsigned long long i = blockIdx.x * (unsigned long long)blockDim.x + threadIdx.x;
    if (i < n) x[i] *= factor;
}";

fn main() -> gpuferry::Result<()> {
    let gpu = Device::auto()?;
    let scale = match gpu.info().kind {
        DeviceKind::Cuda => gpu.compile(SOURCE)?.kernel("scale")?,
        _ => Kernel::from_fn("scale", |call| {
            let factor = call.value::<f32>(1)?;
            call.write::<f32>(0)?.iter_mut().for_each(|x| *x *= factor);
            Ok(())
        }),
    };

    let mut values: Vec<f32> = (0..10_000_000).map(|i| i as f32).collect();
    let summary =
        Pipeline::new(&gpu).in_place(&mut values).device_budget(8 << 20).run(|chunk| {
            let (x, n) = (chunk.in_place::<f32>(0)?, chunk.rows());
            let launch =
                chunk.stream().launch(&scale).threads(n).write(x).value(2f32).value(n as u64);
            // SAFETY: the arguments match the signature, and the kernel stays within `n` elements.
            unsafe { launch.submit() }
        })?;

    assert!(values.iter().enumerate().all(|(i, x)| *x == 2.0 * i as f32));
    println!(
        "{} chunks in {} bytes of device memory on {gpu}",
        summary.chunks, summary.device_bytes
    );
    Ok(())
}
