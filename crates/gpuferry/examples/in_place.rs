//! The job of `four_streams` as a pipeline, which needs no pinned memory and picks its own chunks.

mod kernels;

use gpuferry::{Device, Pipeline};

fn main() -> gpuferry::Result<()> {
    let gpu = Device::auto()?;
    let kernels = kernels::Kernels::load(&gpu)?;
    let mut values: Vec<f32> = (0..1 << 24).map(|i| i as f32).collect();

    let pipeline = Pipeline::new(&gpu).in_place(&mut values);
    let summary = pipeline.run(|chunk| kernels.twice(chunk.stream(), chunk.in_place(0)?))?;
    println!("{} chunks took {:?} on {gpu}", summary.chunks, summary.elapsed);

    assert!(values.iter().enumerate().all(|(i, x)| *x == 2.0 * i as f32));
    Ok(())
}
