//! A small upload on a high-priority stream overtakes a large one.

use std::time::Instant;

use gpuferry::{Device, Priority};

fn main() -> gpuferry::Result<()> {
    let gpu = Device::auto()?;
    match &gpu.info().priority_range {
        Some(range) => println!("{gpu} has the priorities {range:?}, the most urgent first"),
        None => println!("{gpu} has no priorities for kernels"),
    }
    let bulk = gpu.stream()?;
    let (large, small) =
        (gpu.pinned_from(&vec![1u8; 128 << 20])?, gpu.pinned_from(&[2u8; 1 << 20])?);
    let (mut large_on_gpu, mut small_on_gpu) = (gpu.zeros(large.len())?, gpu.zeros(small.len())?);

    for priority in [Priority::Normal, Priority::High] {
        // Make it first: only copies that are queued while it exists make way for it.
        let stream = gpu.stream_builder().priority(priority).build()?;
        let waited = bulk.scope(|s| {
            s.copy(&large, &mut large_on_gpu)?;
            let start = Instant::now();
            stream.copy(&small, &mut small_on_gpu)?;
            Ok(start.elapsed())
        })?;
        assert!(bulk.download(&small_on_gpu)? == *small && bulk.download(&large_on_gpu)? == *large);
        println!("1 MiB behind 128 MiB, at {priority:?} priority: {waited:?}");
    }
    Ok(())
}
