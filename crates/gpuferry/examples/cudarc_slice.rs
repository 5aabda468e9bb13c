//! Copies to and from cudarc's slices with no `unsafe`, through the crate gpuferry-cudarc.
#![forbid(unsafe_code)]

use cudarc::driver::CudaContext;
use gpuferry::{Device, Layout};
use gpuferry_cudarc::CudarcStream;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let gpu = Device::auto()?;
    let Some(ordinal) = gpu.info().ordinal else {
        println!("skipped: cudarc needs a GPU, and this is the {gpu}");
        return Ok(());
    };
    let theirs = CudaContext::new(ordinal)?.new_stream()?;
    let stream = CudarcStream::new(&gpu, theirs.clone())?;

    let image: Vec<u32> = (0..2048 * 2048).collect();
    let mut slice = theirs.alloc_zeros::<u32>(image.len())?;
    stream
        .copy_to_device(Layout::contiguous([2048, 2048])?.transpose().over(&image), &mut slice)?;
    assert_eq!(theirs.clone_dtoh(&slice.slice(..2))?, [0, 2048]);

    let mut column = vec![0; 2048];
    let report = stream.copy_to_host(&slice.slice(2048..4096), &mut column)?;
    assert!(column.iter().eq(image[1..].iter().step_by(2048)));
    println!("{} bytes came from a cudarc slice on {gpu}", report.bytes);
    Ok(())
}
