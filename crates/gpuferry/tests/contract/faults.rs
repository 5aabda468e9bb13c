//! A kernel fault reaches every waiter.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use gpuferry::{Device, Error, Kernel, Pipeline, Result};

use crate::rig::{MIB, Rig, assert_error, block_on, is_alone, panic_quietly};

crate::cases![
    a_fault_in_a_pipeline_reaches_every_waiter,
    a_closures_failure_is_named_and_hangs_nobody
];

fn a_fault_in_a_pipeline_reaches_every_waiter(rig: &Rig) -> Result<()> {
    // A fault ruins a GPU's context for the whole process.
    if rig.on_gpu() && !is_alone() {
        return rig.passes_alone(&[]);
    }

    let recording = rig.device.start_trace("fault")?;
    let (mut values, buffer) = (vec![1u32; 16 * MIB], rig.device.zeros::<u8>(8 * MIB)?);
    let (waiter, (tell, told)) = (rig.device.stream()?, channel());
    let (mut tell, mut result, mut pending) =
        (Some(tell), Some(rig.device.pinned_zeros(8 * MIB)?), None);
    let mut futures = None;
    std::thread::scope(|scope| {
        let bystander = scope.spawn(|| {
            std::iter::repeat_with(|| rig.stream.download(&buffer)).find(Result::is_err).unwrap()
        });
        let run =
            Pipeline::new(&rig.device).in_place(&mut values).chunk_rows(MIB).run(
                |chunk| match chunk.index() {
                    5 => {
                        rig.delay(chunk.stream())?;
                        // SAFETY: the kernel takes no arguments and touches no memory.
                        unsafe { chunk.stream().launch(&rig.fault).grid(1).block(1).submit() }?;
                        let tell = tell.take().unwrap();
                        chunk.stream().callback(move || tell.send(()).unwrap())?;
                        waiter.wait_event(&chunk.stream().record()?)?;
                        pending = Some(waiter.start_download(&buffer, result.take().unwrap())?);
                        futures = Some((
                            waiter.upload_async(vec![1u8; 9])?,
                            waiter.record()?.into_future(),
                        ));
                        Ok(())
                    }
                    _ => rig.affine_chunk(chunk),
                },
            );
        assert_error!(run, DeviceLost, if rig.on_gpu() { "restart" } else { "open a new device" });
        assert_error!(bystander.join().unwrap(), DeviceLost);
    });
    assert_eq!(told.recv_timeout(Duration::from_secs(20)), Err(RecvTimeoutError::Disconnected));
    let (error, returned) = pending.unwrap().wait().unwrap_err().into_parts();
    assert!(matches!(error, Error::DeviceLost { .. }) && returned.is_some());
    let (upload, event) = futures.unwrap();
    let (error, returned) = block_on(upload).unwrap_err().into_parts();
    assert!(matches!(error, Error::DeviceLost { .. }) && returned.unwrap().1.is_empty());
    assert_error!(block_on(event), DeviceLost);
    assert_error!(rig.stream.synchronize(), DeviceLost);
    assert_error!(rig.stream.upload(&values), DeviceLost);
    assert_error!(rig.stream.scope(|_| Ok(())), DeviceLost);
    assert!(recording.finish()?.dropped > 0);
    Ok(())
}

fn a_closures_failure_is_named_and_hangs_nobody(_rig: &Rig) -> Result<()> {
    #[derive(Debug)]
    struct Unprintable;
    impl std::error::Error for Unprintable {}
    impl std::fmt::Display for Unprintable {
        fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            panic_quietly()
        }
    }
    for (error, words) in [
        (Error::user("no luck"), "`mine` failed (no luck)"),
        (Error::user(Unprintable), "panicked"),
    ] {
        let (stream, kernel) =
            (Device::cpu()?.stream()?, Kernel::from_fn("mine", move |_| Err(error.clone())));
        // SAFETY: the closure touches no memory.
        let launched = unsafe { stream.launch(&kernel).grid(1).submit() };
        assert_error!(launched.and_then(|()| stream.synchronize()), DeviceLost, words);
    }
    Ok(())
}
