//! Fills a cudarc buffer, on a cudarc stream, through gpuferry's staging, and reads it back.

use cudarc::driver::{CudaContext, DevicePtrMut};
use gpuferry::Device;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let gpu = Device::auto()?;
    let Some(ordinal) = gpu.info().ordinal else {
        println!("skipped: cudarc needs a GPU, and this is the {gpu}");
        return Ok(());
    };
    let values: Vec<f32> = (0..1 << 24).map(|i| i as f32).collect();
    let their_stream = CudaContext::new(ordinal)?.new_stream()?;
    let mut their_buffer = their_stream.alloc_zeros::<f32>(values.len())?;

    // SAFETY: `their_stream` outlives `stream`, and captures no graph.
    let stream = unsafe { gpu.foreign_stream(their_stream.cu_stream().cast()) }?;
    {
        // While it lives, the guard tells cudarc that its buffer is written on this stream.
        let (pointer, _guard) = their_buffer.device_ptr_mut(&their_stream);
        // SAFETY: the memory outlives these blocking copies, and all work on it is on one stream.
        let mut buffer = unsafe { gpu.foreign_buffer(pointer, values.len(), ()) }?;
        let report = stream.copy(&values, &mut buffer)?;
        assert!(stream.download(&buffer)? == values);
        println!(
            "{} bytes took the {} route to a cudarc buffer on {gpu}",
            report.bytes, report.route
        );
    }

    assert!(their_stream.clone_dtoh(&their_buffer)? == values);
    Ok(())
}
