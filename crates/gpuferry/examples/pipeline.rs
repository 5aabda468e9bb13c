//! Adds two pageable vectors on the GPU, with upload, kernel and download overlapped.

use gpuferry::{AddKernel, Device, Pipeline};

fn main() -> gpuferry::Result<()> {
    let gpu = Device::auto()?;
    let a: Vec<f32> = (0..1 << 24).map(|i| i as f32).collect();
    let b = vec![0.5f32; a.len()];

    // There and back, at the speed of the link.
    let stream = gpu.stream()?;
    let on_gpu = stream.upload(&a)?;
    assert!(stream.download(&on_gpu)? == a);

    // Through a kernel, in chunks whose upload, kernel and download overlap.
    let add = AddKernel::<f32>::new(&gpu)?;
    let mut c = vec![0.0f32; a.len()];
    let pipeline = Pipeline::new(&gpu).input(&a).input(&b).output(&mut c);
    let summary = pipeline.run(|chunk| add.launch(chunk))?;
    assert!(c.iter().zip(&a).all(|(c, a)| *c == a + 0.5));
    println!("{} chunks in {:?} on {gpu}", summary.chunks, summary.elapsed);
    Ok(())
}
