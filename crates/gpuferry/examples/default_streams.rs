//! Which streams wait while a long kernel runs on the legacy default stream.

mod kernels;

use std::time::{Duration, Instant};

use gpuferry::{Device, StreamKind};

fn main() -> gpuferry::Result<()> {
    let gpu = Device::auto()?;
    let kernels = kernels::Kernels::load(&gpu)?;
    let (legacy, per_thread) = (gpu.legacy_stream(), gpu.per_thread_stream());
    let (non_blocking, blocking) = (gpu.stream()?, gpu.stream_builder().blocking(true).build()?);
    let values = non_blocking.upload(&[1, 2, 3])?;

    println!("a download beside a 200 ms kernel on the legacy stream of {gpu}:");
    for stream in [&non_blocking, &blocking, &per_thread, &legacy] {
        kernels.pause(&legacy, Duration::from_millis(200))?;
        let (kernel_end, start) = (legacy.record()?, Instant::now());
        assert_eq!(stream.download(&values)?, [1, 2, 3]);
        println!("  {:?}: {:?}", stream.kind(), start.elapsed());
        // Only a non-blocking stream may get past it.
        assert!(kernel_end.is_complete()? || stream.kind() == StreamKind::NonBlocking);
        legacy.synchronize()?;
    }
    Ok(())
}
