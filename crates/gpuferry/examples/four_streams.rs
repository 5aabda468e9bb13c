//! The textbook overlap, by hand and in place: four chunks of one pinned buffer, a stream for each.
//! `in_place` does the same job as a pipeline.

mod kernels;

use std::time::Instant;

use gpuferry::Device;

fn main() -> gpuferry::Result<()> {
    let gpu = Device::auto()?;
    let kernels = kernels::Kernels::load(&gpu)?;
    let streams = [gpu.stream()?, gpu.stream()?, gpu.stream()?, gpu.stream()?];
    let mut values = gpu.pinned_from(&(0..1 << 24).map(|i| i as f32).collect::<Vec<_>>())?;
    let (mut on_gpu, quarter) = (gpu.zeros(values.len())?, values.len().div_ceil(4));

    let start = Instant::now();
    streams[0].scope(|s| {
        // Lent memory can be both the source and the destination of the scope's copies.
        let chunks = s.lend(&mut values).chunks(quarter)?.zip(on_gpu.chunks_mut(quarter)?);
        for ((host, mut x), stream) in chunks.zip(&streams) {
            s.on(stream).copy(&host, &mut x)?;
            kernels.twice(stream, x.as_view_mut())?;
            s.on(stream).copy(&x, &host)?;
        }
        Ok(())
    })?;
    println!("four streams took {:?} on {gpu}", start.elapsed());

    assert!(values.iter().enumerate().all(|(i, x)| *x == 2.0 * i as f32));
    Ok(())
}
