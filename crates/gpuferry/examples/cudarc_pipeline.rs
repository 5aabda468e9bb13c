//! Launches a cudarc kernel on each chunk of a pipeline, with weights that stay on the GPU.

use cudarc::driver::{CudaContext, DevicePtr, result};
use gpuferry::{Device, Error, Pipeline};

const WIDTH: usize = 1000;
const ROWS: usize = 20_000;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let gpu = Device::auto()?;
    let Some(ordinal) = gpu.info().ordinal else {
        println!("skipped: cudarc needs a GPU, and this is the {gpu}");
        return Ok(());
    };
    let context = CudaContext::new(ordinal)?;
    let weigh =
        context.load_module(include_str!("kernels/kernels.ptx").into())?.load_function("weigh")?;
    let weights: Vec<f32> = (0..WIDTH).map(|i| i as f32 / 8.0).collect();
    let their_stream = context.new_stream()?;
    let resident = their_stream.clone_htod(&weights)?;
    // The pipeline's stream knows nothing of that upload.
    their_stream.synchronize()?;
    let (weights_pointer, _guard) = resident.device_ptr(&their_stream);

    let input: Vec<f32> = (0..ROWS * WIDTH).map(|i| i as f32).collect();
    let mut output = vec![0.0f32; input.len()];
    let summary =
        Pipeline::new(&gpu).input(&input).output(&mut output).rows(ROWS).run(|chunk| {
            let (from, to) =
                (chunk.input::<f32>(0)?.device_ptr(), chunk.output::<f32>(0)?.device_ptr());
            let n = chunk.rows() * WIDTH;
            let mut arguments = [from, to, weights_pointer, WIDTH as u64, n as u64];
            let mut pointers = arguments.each_mut().map(|argument| (&raw mut *argument).cast());
            let (grid, stream) = ((n.div_ceil(256) as u32, 1, 1), chunk.stream().as_raw().cast());
            // SAFETY: the arguments match the signature, the pipeline orders work on the chunk's
            // stream, and the weights and the module outlive the run.
            unsafe {
                result::launch_kernel(
                    weigh.cu_function(),
                    grid,
                    (256, 1, 1),
                    0,
                    stream,
                    &mut pointers,
                )
            }
            .map_err(Error::user)
        })?;

    assert!((0..input.len()).all(|i| output[i] == input[i] * weights[i % WIDTH]));
    println!("{} chunks in {:?} on {gpu}", summary.chunks, summary.elapsed);
    Ok(())
}
