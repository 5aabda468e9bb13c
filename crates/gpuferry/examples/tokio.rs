//! Requests go through the GPU on one tokio thread, which keeps serving a timer meanwhile.

mod kernels;

use std::sync::Arc;
use std::time::Duration;

use gpuferry::{Device, Result};

use self::kernels::Kernels;

/// Each request has a stream of its own, so it waits for no other request's kernel.
async fn serve(gpu: Device, kernels: Arc<Kernels>, input: Vec<f32>) -> Result<Vec<f32>> {
    let stream = gpu.stream()?;
    // The upload has to wait for this kernel, but the thread doesn't.
    kernels.pause(&stream, Duration::from_millis(100))?;
    let (input, mut x) = stream.upload_async(input)?.await?;
    kernels.twice(&stream, x.as_view_mut())?;
    let (_x, output) = stream.copy_async(x, input)?.await?;
    Ok(output)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let gpu = Device::auto()?;
    let kernels = Arc::new(Kernels::load(&gpu)?);
    let requests = [1.0, 2.0, 3.0].map(|value| {
        (value, tokio::spawn(serve(gpu.clone(), kernels.clone(), vec![value; 1 << 22])))
    });

    let mut ticks = 0;
    while !requests.iter().all(|(_, request)| request.is_finished()) {
        tokio::time::sleep(Duration::from_millis(5)).await;
        ticks += 1;
    }
    for (value, request) in requests {
        let output = request.await.expect("no request panics")?;
        assert!(output.iter().all(|&y| y == 2.0 * value));
    }
    println!("three requests on {gpu}, while a 5 ms timer ticked {ticks} times");
    Ok(())
}
