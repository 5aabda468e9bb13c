//! One stream uploads, and another waits for its event, computes and downloads.

mod kernels;

use gpuferry::Device;

fn main() -> gpuferry::Result<()> {
    let gpu = Device::auto()?;
    let kernels = kernels::Kernels::load(&gpu)?;
    let (loader, worker) = (gpu.stream()?, gpu.stream()?);
    let input = gpu.pinned_from(&(0..1 << 24).map(|i| i as f32).collect::<Vec<_>>())?;
    let (output, mut x) = (gpu.pinned_zeros(input.len())?, gpu.zeros(input.len())?);

    // Every call here returns at once. Each copy holds its host buffer until it has ended.
    let start = loader.record()?;
    let upload = loader.start_upload(input, &mut x)?;
    let uploaded = loader.record()?;
    // gpuferry would add this wait by itself, since both streams use `x`. An event also orders
    // what it can't see, such as another library's work.
    worker.wait_event(&uploaded)?;
    kernels.twice(&worker, x.as_view_mut())?;
    let download = worker.start_download(&x, output)?;
    let end = worker.record()?;

    let (input, output) = (upload.wait()?, download.wait()?);
    assert!(output.iter().zip(input.iter()).all(|(y, x)| *y == 2.0 * x));
    let (first, second) = (uploaded.elapsed_since(&start)?, end.elapsed_since(&uploaded)?);
    println!("upload {first:?}, kernel and download {second:?}, on {gpu}");
    Ok(())
}
