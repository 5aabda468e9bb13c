//! Host callbacks run in order, and can't harm the device.

use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use gpuferry::{CopyKernel, Device, DeviceSelector, Error, Pipeline, Result};

use crate::rig::{MIB, Rig, assert_error, panic_quietly};

crate::cases![
    callbacks_run_between_earlier_and_later_work,
    calls_from_a_callback_are_refused,
    anything_may_be_dropped_in_a_callback,
    a_panic_is_reported_once_and_the_stream_goes_on,
    a_device_that_a_callback_dropped_holds_up_no_other,
];

fn callbacks_run_between_earlier_and_later_work(rig: &Rig) -> Result<()> {
    let other = rig.device.stream()?;
    rig.on_each_kind(|stream| {
        let (tell, told) = channel();
        let note = |number| {
            let tell = tell.clone();
            move || tell.send(number).unwrap()
        };
        let gate = rig.gate(stream)?;
        stream.callback(note(1))?;
        stream.callback(note(2))?;
        other.wait_event(&stream.record()?)?;
        other.callback(note(3))?;
        let early: Vec<_> = told.try_iter().collect();
        assert!(!gate.open() || early.is_empty());
        other.synchronize()?;
        assert!(early.into_iter().chain(told.try_iter()).eq([1, 2, 3]));
        Ok(())
    })
}

fn calls_from_a_callback_are_refused(rig: &Rig) -> Result<()> {
    let (device, stream) = (rig.device.clone(), rig.device.stream()?);
    let (event, mut buffer) = (stream.record()?, stream.upload(&[0u8; 9])?);
    let registered = device.register(vec![0u8; MIB])?;
    let pending = stream.start_upload(device.pinned_zeros(9)?, &mut buffer)?;
    let (tell, told) = channel();
    rig.stream.callback(move || {
        let outcomes = [
            stream.synchronize(),
            stream.is_idle().map(drop),
            stream.fill(&mut buffer, 1),
            stream.download(&buffer).map(drop),
            stream.upload(&[0u8; 9]).map(drop),
            stream.start_upload(vec![0; 9], &mut buffer).map(drop).map_err(Error::from),
            stream.scope(|_| Ok(())),
            stream.callback(|| ()),
            stream.wait_event(&event),
            event.synchronize(),
            pending.is_complete().map(drop),
            pending.wait().map(drop).map_err(Error::from),
            registered.into_inner().map(drop).map_err(Error::from),
            device.stream().map(drop),
            device.zeros::<u8>(1).map(drop),
            device.pinned_zeros::<u8>(1).map(drop),
            device.register(vec![0u8; 9]).map(drop).map_err(Error::from),
            device.trim(),
            Pipeline::new(&device).input(&[0u8; 9]).run(|_| Ok(())).map(drop),
        ];
        tell.send(outcomes).unwrap();
    })?;
    for (index, outcome) in told.recv().unwrap().into_iter().enumerate() {
        assert!(matches!(outcome, Err(Error::InCallback { .. })), "call {index}: {outcome:?}");
    }
    rig.stream.synchronize()
}

fn anything_may_be_dropped_in_a_callback(rig: &Rig) -> Result<()> {
    struct Witnessed(Vec<u8>, #[allow(dead_code)] Arc<()>);
    impl AsMut<[u8]> for Witnessed {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }
    let (witness, in_use) = (Arc::new(()), rig.device.memory_stats().device_in_use);
    // The last handles to a whole device are among them.
    let device = rig.open(Device::builder())?;
    let stream = device.stream()?;
    let mut buffer = stream.upload(&vec![1u8; 4 * MIB])?;
    let values = (
        stream.start_upload(device.pinned_zeros(4 * MIB)?, &mut buffer)?,
        device.register(Witnessed(vec![0; MIB], witness.clone()))?,
        CopyKernel::new(&device)?,
        stream.record()?,
        rig.device.zeros::<u8>(MIB)?,
        (buffer, stream, device),
    );
    rig.stream.callback(move || drop(values))?;
    rig.stream.synchronize()?;
    // Any thread's next call may be the one that catches up.
    let since = Instant::now();
    while Arc::strong_count(&witness) > 1 || rig.device.memory_stats().device_in_use > in_use {
        assert!(since.elapsed() < Duration::from_secs(60), "something was never released");
        rig.device.trim()?;
    }
    Ok(())
}

fn a_panic_is_reported_once_and_the_stream_goes_on(rig: &Rig) -> Result<()> {
    let mut buffer = rig.device.zeros::<u8>(9)?;
    rig.stream.callback(|| panic_quietly())?;
    rig.stream.fill(&mut buffer, 7)?;
    assert_error!(
        rig.stream.synchronize(),
        CallbackPanicked,
        "as the test asked",
        rig.stream.name()
    );
    rig.stream.synchronize()?;
    assert_eq!(rig.stream.download(&buffer)?, [7; 9]);

    assert_error!(rig.stream.scope(|s| s.stream().callback(|| panic_quietly())), CallbackPanicked);
    rig.device.legacy_stream().callback(|| panic_quietly())?;
    assert_error!(rig.device.legacy_stream().synchronize(), CallbackPanicked, "legacy");
    rig.device.stream()?.callback(|| panic_quietly())?;
    assert_error!(rig.device.synchronize(), CallbackPanicked);
    let pipeline = Pipeline::new(&rig.device).input(&[0u8; 9]);
    assert_error!(
        pipeline.run(|chunk| chunk.stream().callback(|| panic_quietly())),
        CallbackPanicked
    );
    Ok(())
}

fn a_device_that_a_callback_dropped_holds_up_no_other(rig: &Rig) -> Result<()> {
    let stalled = Device::builder().shuffle(None).open(DeviceSelector::Cpu)?.stream()?;
    let (mut last, (open, opened)) = (stalled.device().zeros::<u8>(9)?, channel::<()>());
    let (tell, told) = channel();
    stalled.callback(move || tell.send(opened.recv_timeout(Duration::from_secs(20))).unwrap())?;
    stalled.fill(&mut last, 1)?;
    drop(stalled);
    rig.stream.callback(move || drop(last))?;
    rig.stream.synchronize()?;
    open.send(()).unwrap();
    assert_eq!(told.recv().unwrap(), Ok(()));
    Ok(())
}
