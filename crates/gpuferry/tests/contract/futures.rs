//! Copies that own their operands and return at once.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use gpuferry::{
    Device, Error, HostMemory, HostSlices, Layout, OwnedDestination, OwnedSource, Priority, Result,
    Route, RouteChoice,
};

use crate::rig::{
    KIB, MIB, RACE_SIZES, Rig, assert_error, assert_same, block_on, call_at_end, panic_quietly,
    random, tripled,
};

crate::cases![
    pageable_copies_start_at_once_and_follow_the_stream,
    a_copy_follows_other_streams_work_on_its_buffer,
    every_kind_of_memory_goes_and_comes_back,
    strided_memory_keeps_its_padding,
    a_held_copy_holds_up_no_other,
    pending_copies_and_events_are_awaited,
    dropping_or_forgetting_a_future_neither_waits_nor_frees,
    a_device_outlasts_its_futures,
    many_futures_use_bounded_pinned_memory_in_any_order,
    a_pinned_upload_is_taken_in_stream_order,
    a_refusal_gives_the_operands_back,
    a_waker_may_panic_or_copy,
    a_waker_is_woken_even_if_the_device_goes_first,
    pending_copies_share_their_scratch_memory,
    a_pinned_allocation_waits_only_for_abandoned_copies,
    an_operand_may_wait_for_the_device,
];

const LONG: Duration = Duration::from_secs(60);

fn pageable_copies_start_at_once_and_follow_the_stream(rig: &Rig) -> Result<()> {
    let round_trip = |stream: &gpuferry::Stream, size: usize| {
        let values = random::<u32>(size / 4, size as u64);
        let (mut written, mut read) = (rig.device.zeros(values.len())?, stream.upload(&values)?);
        let gate = rig.gate(stream)?;
        rig.launch_affine(stream, written.as_view_mut(), 3, 0)?;
        rig.launch_affine(stream, read.as_view_mut(), 3, 0)?;
        let (up, down) = (stream.copy_async(values, written)?, stream.download_async(read)?);
        let have_ended = [up.wait_timeout(Duration::from_millis(2))?, down.is_complete()?];
        assert!(!gate.open() || have_ended == [false; 2]);
        let ((values, written), (_, back)) = (block_on(up)?, block_on(down)?);
        assert_same(&stream.download(&written)?, &values);
        assert_same(&back, &tripled(&values));
        Ok(())
    };
    RACE_SIZES.into_iter().try_for_each(|size| round_trip(&rig.stream, size))?;
    rig.on_each_kind(|stream| round_trip(stream, 3 * MIB))
}

fn a_copy_follows_other_streams_work_on_its_buffer(rig: &Rig) -> Result<()> {
    let (other, values) = (rig.device.stream()?, random::<u32>(MIB, 1));
    let mut buffer = rig.stream.upload(&values)?;
    rig.delay(&other)?;
    rig.launch_affine(&other, buffer.as_view_mut(), 3, 0)?;
    let (buffer, back) = rig.stream.download_async(buffer)?.wait()?;
    assert_same(&back, &tripled(&values));

    let result = rig.device.pinned_zeros(MIB)?;
    rig.delay(&other)?;
    let reader = other.start_download(&buffer, result)?;
    rig.stream.copy_async(values, buffer)?.wait()?;
    assert_same(&reader.wait()?, &back);
    Ok(())
}

fn every_kind_of_memory_goes_and_comes_back(rig: &Rig) -> Result<()> {
    fn through<D: OwnedDestination<u32>>(
        rig: &Rig,
        source: impl OwnedSource<u32>,
        destination: D,
    ) -> Result<D> {
        let (_, buffer) = block_on(rig.stream.upload_async(source)?)?;
        Ok(block_on(rig.stream.copy_async(buffer, destination)?)?.1)
    }
    let device = &rig.device;
    assert_eq!(through(rig, [1, 2, 3], [0; 3])?, [1, 2, 3]);
    for len in [0, 9, MIB + 1] {
        let (values, zeros) = (random::<u32>(len, 2), || vec![0; len]);
        let check = |back: &[u32]| assert_same(back, &values);
        check(&through(rig, values.clone(), zeros().into_boxed_slice())?);
        check(&through(rig, Arc::<[u32]>::from(&values[..]), device.pinned_zeros(len)?)?);
        check(&through(rig, device.pinned_from(&values)?, device.register(zeros())?)?);
        check(&through(rig, device.register(values.clone())?, HostMemory(zeros()))?.0);
        let slices = |all: &[u32], size| HostSlices(all.chunks(size).map(Vec::from).collect());
        check(&through(rig, slices(&values, 999), slices(&zeros(), 7777))?.0.concat());
        let on_device = through(rig, HostMemory(values.clone()), device.zeros(len)?)?;
        check(&rig.stream.download_async(Arc::new(on_device))?.wait()?.1);
    }
    Ok(())
}

fn strided_memory_keeps_its_padding(rig: &Rig) -> Result<()> {
    for (rows, pitch, width) in [(9, 7, 5), (1100, 1024, 1000), (200_000, 4, 1)] {
        let (values, columns) = (random::<u32>(rows * pitch, 3), ..width);
        let rectangle = Layout::contiguous([rows, pitch])?.slice(1, columns)?;
        for layout in [rectangle, rectangle.transpose(), rectangle.step(0, -1)?] {
            let expected = rig.stream.download(&rig.stream.upload(layout.over(&values))?)?;
            let (_, buffer) = rig.stream.upload_async(layout.over(values.clone()))?.wait()?;
            assert_same(&rig.stream.download(&buffer)?, &expected);
            let down = rig.stream.copy_async(buffer, layout.over(vec![0; values.len()]))?;
            let kept = (0..values.len()).map(|at| if at % pitch < width { values[at] } else { 0 });
            assert_same(&down.wait()?.1.into_inner(), &Vec::from_iter(kept));
        }
    }
    Ok(())
}

fn a_held_copy_holds_up_no_other(rig: &Rig) -> Result<()> {
    // A shuffled device runs one operation at a time.
    let rig = rig.reopen(Device::builder())?;
    let (values, free) = (Arc::new(random::<u8>(9 * MIB, 4)), rig.device.stream()?);
    let (gate, (sender, ended)) = (rig.gate(&rig.stream)?, channel());
    let held = [(); 9].map(|()| rig.stream.upload_async(values.clone()));
    let unattended = free.upload_async(values.clone())?;
    call_at_end(&unattended, move || sender.send(()).unwrap());
    ended.recv_timeout(LONG).unwrap();
    assert!(unattended.is_complete()? && unattended.report().route == Route::Staged);
    assert_same(&free.download(&unattended.wait()?.1)?, &values);
    gate.open();
    for upload in held {
        assert_same(&free.download(&upload?.wait()?.1)?, &values);
    }
    Ok(())
}

fn pending_copies_and_events_are_awaited(rig: &Rig) -> Result<()> {
    let values = random::<u32>(MIB, 5);
    let (buffer, result) = (rig.stream.upload(&values)?, rig.device.pinned_zeros(MIB)?);
    let gate = rig.gate(&rig.stream)?;
    let (event, pending) = (rig.stream.record()?, rig.stream.start_download(&buffer, result)?);
    block_on(async {
        let (waiter, download) = ((&event).into_future(), pending.into_future());
        let (waiter, download) = (tokio::spawn(waiter), tokio::spawn(download));
        // Both are polled here, on this one thread.
        tokio::task::yield_now().await;
        let have_ended = [waiter.is_finished(), download.is_finished()];
        assert!(!gate.open() || have_ended == [false; 2]);
        waiter.await.unwrap()?;
        assert!(event.is_complete()?);
        assert_same(&download.await.unwrap()?, &values);
        event.await
    })
}

/// Host memory that sends its contents when it is dropped.
struct Witness(Vec<u32>, Sender<Vec<u32>>);

impl AsMut<[u32]> for Witness {
    fn as_mut(&mut self) -> &mut [u32] {
        &mut self.0
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.1.send(std::mem::take(&mut self.0)).unwrap();
    }
}

fn dropping_or_forgetting_a_future_neither_waits_nor_frees(rig: &Rig) -> Result<()> {
    let (values, (sender, dropped)) = (random::<u32>(MIB, 6), channel());
    let (buffer, gate) = (Arc::new(rig.stream.upload(&values)?), rig.gate(&rig.stream)?);
    let start =
        || rig.stream.copy_async(buffer.clone(), HostMemory(Witness(vec![0; MIB], sender.clone())));
    drop(start()?);
    std::mem::forget(start()?);
    drop(rig.device.pinned_zeros::<u8>(KIB)?);
    let early = Vec::from_iter(dropped.try_iter());
    assert!(!gate.open() || early.is_empty());
    rig.device.synchronize()?;
    assert!(early.into_iter().chain(dropped.try_iter()).eq([values]));
    Ok(())
}

fn a_device_outlasts_its_futures(rig: &Rig) -> Result<()> {
    let (own, values) = (rig.reopen(Device::builder())?, random::<u32>(3 * MIB, 7));
    let buffer = Arc::new(own.stream.upload(&values)?);
    own.delay(&own.stream)?;
    drop(own.stream.download_async(buffer.clone())?);
    let kept = own.stream.download_async(buffer)?;
    drop(own);
    assert_same(&std::thread::spawn(|| block_on(kept)).join().unwrap()?.1, &values);
    Ok(())
}

fn many_futures_use_bounded_pinned_memory_in_any_order(rig: &Rig) -> Result<()> {
    let device = rig.open(Device::builder().pinned_budget(8 * MIB))?;
    let streams = [device.stream()?, device.stream_builder().priority(Priority::High).build()?];
    let (mut rng, mut pending) = (fastrand::Rng::with_seed(8), Vec::new());
    for seed in 0..200 {
        let (values, stream) = (random::<u8>(rng.usize(..MIB), seed), &streams[rng.usize(..2)]);
        let down = stream.download_async(stream.upload(&values)?)?;
        pending.push((stream.upload_async(values)?, down));
    }
    rng.shuffle(&mut pending);
    for (up, down) in pending {
        let ((_, back), (values, buffer)) = (down.wait()?, block_on(up)?);
        assert_same(&back, &values);
        assert_same(&streams[0].download(&buffer)?, &values);
    }
    let stats = device.memory_stats();
    assert!(stats.staging_pinned <= 4 * MIB && stats.staging_refusals == 0, "{stats:?}");
    Ok(())
}

fn a_pinned_upload_is_taken_in_stream_order(rig: &Rig) -> Result<()> {
    let (values, consumer) = (random::<u32>(MIB, 9), rig.device.stream()?);
    let (pinned, buffer) = (rig.device.pinned_from(&values)?, rig.device.zeros(MIB)?);
    let (address, gate) = (buffer.device_ptr(), rig.gate(&rig.stream)?);
    let (upload, pageable) =
        (rig.stream.copy_async(pinned, buffer)?, rig.stream.upload_async(values.clone())?);
    assert!(upload.order_before(&consumer)?);
    let is_ordered = pageable.order_before(&consumer)?;
    // SAFETY: the kernel comes after the upload, and the buffer is kept until it has ended.
    unsafe { rig.launch_raw_affine(&consumer, address, MIB) }?;
    assert!(!gate.open() || !is_ordered);
    consumer.synchronize()?;
    assert_same(&consumer.download(&upload.wait()?.1)?, &tripled(&values));
    Ok(pageable.wait().map(drop)?)
}

fn a_refusal_gives_the_operands_back(rig: &Rig) -> Result<()> {
    let refused = rig.stream.copy_async(vec![1, 2, 3], rig.device.zeros(4)?).unwrap_err();
    let (error, (values, buffer)) = (refused.error().clone(), refused.into_parts().1.unwrap());
    assert_error!(Err::<(), _>(error), LengthMismatch, "3", "4");
    assert_eq!((&values[..], buffer.len()), (&[1, 2, 3][..], 4));
    let on_host = rig.stream.copy_async(values, vec![0; 3]).map_err(Error::from);
    assert_error!(on_host, InvalidArgument, "both sides");
    assert_error!(rig.stream.upload_async(buffer).map_err(Error::from), InvalidArgument, "copy");
    let too_short = Layout::contiguous([2, 3])?.over(vec![0u8; 5]);
    assert_eq!(
        rig.stream.upload_async(too_short).unwrap_err().into_parts().1.unwrap().into_inner(),
        [0; 5]
    );
    Ok(())
}

fn a_waker_may_panic_or_copy(rig: &Rig) -> Result<()> {
    let (values, (sender, results)) = (random::<u8>(3 * MIB, 10), channel());
    let (stream, gate) = (rig.device.stream()?, rig.gate(&rig.stream)?);
    let [first, second] = [(); 2].map(|()| rig.stream.upload_async(values.clone()).unwrap());
    let ([first, second], source) = ([&first, &second], values.clone());
    if !first.is_complete()? {
        call_at_end(first, || panic_quietly());
    }
    call_at_end(second, move || {
        let (_, buffer) = stream.upload_async(source.clone()).unwrap().wait().unwrap();
        sender.send(stream.download(&buffer).unwrap()).unwrap();
    });
    gate.open();
    assert_same(&results.recv_timeout(LONG).unwrap(), &values);
    assert!(first.wait_timeout(LONG)?);
    Ok(())
}

fn a_waker_is_woken_even_if_the_device_goes_first(rig: &Rig) -> Result<()> {
    for _ in 0..20 {
        let (stream, (sender, ended)) = (rig.open(Device::builder())?.stream()?, channel());
        call_at_end(&stream.upload_async(vec![1u8; MIB])?, move || sender.send(()).unwrap());
        drop(stream);
        ended.recv_timeout(LONG).unwrap();
    }
    Ok(())
}

fn pending_copies_share_their_scratch_memory(rig: &Rig) -> Result<()> {
    let (rig, values) = (rig.reopen(Device::builder())?, random::<u32>(64 * KIB, 11));
    let stream = rig.device.stream_builder().route(RouteChoice::Repacked).build()?;
    let turned = Layout::contiguous([256, 256])?.transpose();
    let buffer = Arc::new(stream.upload(turned.over(&values))?);
    let gate = rig.gate(&stream)?;
    let start = |_| stream.copy_async(buffer.clone(), turned.over(vec![0; values.len()])).unwrap();
    let pending = Vec::from_iter((0..100).map(start));
    assert!(rig.device.memory_stats().device_in_use < 4 * MIB);
    gate.open();
    for download in pending {
        assert_same(&download.wait()?.1.into_inner(), &values);
    }
    Ok(())
}

fn a_pinned_allocation_waits_only_for_abandoned_copies(rig: &Rig) -> Result<()> {
    let rig = rig.reopen(Device::builder().pinned_budget(8 * MIB))?;
    let (gate, pinned) = (rig.gate(&rig.stream)?, rig.device.pinned_zeros::<u8>(3 * MIB)?);
    let (upload, event) = (rig.stream.upload_async(pinned)?, rig.stream.record()?.into_future());
    drop(event);
    assert_error!(rig.device.pinned_zeros::<u8>(3 * MIB), PinnedBudgetExceeded);
    gate.open();
    let (pinned, _) = upload.wait()?;
    rig.delay(&rig.stream)?;
    drop(rig.stream.upload_async(pinned)?);
    rig.device.pinned_zeros::<u8>(3 * MIB).map(drop)
}

fn an_operand_may_wait_for_the_device(rig: &Rig) -> Result<()> {
    struct Waiting(Device);
    impl AsRef<[u8]> for Waiting {
        fn as_ref(&self) -> &[u8] {
            self.0.synchronize().unwrap();
            &[1, 2, 3]
        }
    }
    let (_, buffer) = rig.stream.upload_async(HostMemory(Waiting(rig.device.clone())))?.wait()?;
    assert_eq!(rig.stream.download(&buffer)?, [1, 2, 3]);
    Ok(())
}
