//! Living in one process with another CUDA library.

use cudarc::driver::{CudaContext, DevicePtr, result, sys};
use gpuferry::{Device, Result, Route, RouteChoice, StreamKind};
use gpuferry_cudarc::CudarcStream;

use crate::placement::{CHOICES, Placement};
use crate::rig::{KIB, MIB, RACE_SIZES, Rig, assert_error, assert_same, random};

crate::cases![
    memory_that_others_pinned_is_copied_whole_or_in_part,
    shapes_in_memory_that_others_pinned_are_exact,
    pitches_are_the_drivers,
    the_current_context_stays,
    streams_that_a_capture_involves_refuse_work,
    idle_device_memory_goes_back_to_the_others,
    registering_what_others_pinned_harms_nobody,
    a_cudarc_stream_and_buffer_can_be_borrowed,
    cudarcs_slices_are_copied_after_their_work_on_any_stream,
    a_graph_capture_elsewhere_is_unharmed
];

fn memory_that_others_pinned_is_copied_whole_or_in_part(rig: &Rig) -> Result<()> {
    let _context = CudaContext::new(rig.device.info().ordinal.unwrap()).unwrap();
    let mut values = random::<u8>(24 * MIB, 1);
    let first = values.as_ptr().align_offset(4 * KIB) + 8 * MIB;
    let (last, start) = (first + 8 * MIB, values[first..].as_mut_ptr().cast());
    // SAFETY: the range lies within `values`, which outlives the registration.
    unsafe { sys::cuMemHostRegister_v2(start, last - first, 0) }.result().unwrap();

    let (inside, leaving, entering) =
        (first + 1..first + KIB, last - KIB..last + KIB, first - KIB..first + KIB);
    for range in
        [inside.clone(), leaving, entering, first..last, first..last + MIB, 0..values.len()]
    {
        let (expected, part) = (values[range.clone()].to_vec(), &mut values[range]);
        let buffer = rig.stream.upload(&*part)?;
        part.fill(0);
        rig.stream.copy(&buffer, &mut *part)?;
        assert_same(part, &expected);
    }
    let mut buffer = rig.device.zeros(inside.len())?;
    assert_eq!(rig.stream.scope(|s| s.copy(&values[inside], &mut buffer))?.route, Route::Pinned);
    // SAFETY: no copy uses the range any more.
    unsafe { sys::cuMemHostUnregister(start) }.result().unwrap();
    Ok(())
}

fn registering_what_others_pinned_harms_nobody(rig: &Rig) -> Result<()> {
    let theirs = CudaContext::new(rig.device.info().ordinal.unwrap()).unwrap().default_stream();
    let mut values = random::<u8>(3 * MIB, 4);
    let start = values[MIB..].as_mut_ptr().cast();
    // SAFETY: the range lies within `values`, which outlives the registration.
    unsafe { sys::cuMemHostRegister_v2(start, MIB, 0) }.result().unwrap();
    rig.stream.scope(|s| {
        assert_error!(s.register(&values), PinnedOverlap);
        s.register(&values[MIB..2 * MIB]).and(s.register(&values[MIB + 1..MIB + 9]))
    })?;
    let middle = &values[MIB..2 * MIB];
    assert_same(&theirs.clone_dtoh(&theirs.clone_htod(middle).unwrap()).unwrap(), middle);
    theirs.synchronize().unwrap();
    // SAFETY: no copy uses the range any more. It fails if gpuferry has unregistered it.
    unsafe { sys::cuMemHostUnregister(start) }.result().unwrap();
    Ok(())
}

fn cudarcs_slices_are_copied_after_their_work_on_any_stream(rig: &Rig) -> Result<()> {
    let context = CudaContext::new(rig.device.info().ordinal.unwrap()).unwrap();
    let [busy, theirs] = [(); 2].map(|()| context.new_stream().unwrap());
    // SAFETY: `busy` outlives it, and captures no graph.
    let stalled = unsafe { rig.device.foreign_stream(busy.cu_stream().cast()) }?;
    assert_error!(CudarcStream::new(&Device::cpu()?, theirs.clone()), User, "Device::cuda");
    let stream = CudarcStream::new(&rig.device, theirs.clone())?;
    for size in RACE_SIZES {
        let (values, mut back) = (random::<u8>(size, 1), vec![1; size]);
        let [mut slice, mut copy] = [(); 2].map(|()| theirs.alloc_zeros::<u8>(size).unwrap());
        rig.delay(&stalled)?;
        busy.memset_zeros(&mut slice).unwrap();
        stream.copy_to_device(&values, &mut slice)?;
        rig.delay(&stalled)?;
        busy.memcpy_dtod(&slice, &mut copy).unwrap();
        stream.copy_to_host(&copy, &mut back)?;
        assert_same(&back, &values);
        assert_error!(stream.copy_to_host(&copy.slice(1..), &mut back), LengthMismatch);
    }

    let mut slice = theirs.alloc_zeros::<u8>(1).unwrap();
    theirs.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
    assert_error!(stream.copy_to_device(&[1], &mut slice), User, "captured");
    // SAFETY: the stream is live, and the graph is destroyed once.
    unsafe { result::graph::destroy(result::stream::end_capture(theirs.cu_stream()).unwrap()) }
        .unwrap();

    let other = CudaContext::new_non_primary(context.ordinal(), 0).unwrap();
    assert_error!(CudarcStream::new(&rig.device, other.default_stream()), User, "primary context");
    Ok(())
}

fn a_cudarc_stream_and_buffer_can_be_borrowed(rig: &Rig) -> Result<()> {
    let context = CudaContext::new(rig.device.info().ordinal.unwrap()).unwrap();
    let urgent = context.new_stream_with_priority(-1).unwrap();
    for (theirs, kind) in
        [(context.default_stream(), StreamKind::Legacy), (urgent, StreamKind::NonBlocking)]
    {
        let values = random::<u8>(8 * MIB, 5);
        // SAFETY: their stream outlives ours.
        let stream = unsafe { rig.device.foreign_stream(theirs.cu_stream().cast()) }?;
        assert_eq!((stream.kind(), stream.is_urgent()), (kind, kind != StreamKind::Legacy));
        rig.delay(&stream)?;
        let slice = theirs.alloc_zeros::<u8>(values.len()).unwrap();
        // SAFETY: the slice outlives the blocking copy, and all work on it is on one stream.
        let mut buffer =
            unsafe { rig.device.foreign_buffer(slice.device_ptr(&theirs).0, values.len(), ()) }?;
        assert_eq!(stream.copy(&values, &mut buffer)?.route, Route::Staged);
        assert_same(&theirs.clone_dtoh(&slice).unwrap(), &values);
    }
    Ok(())
}

fn idle_device_memory_goes_back_to_the_others(rig: &Rig) -> Result<()> {
    let theirs = CudaContext::new(rig.device.info().ordinal.unwrap()).unwrap();
    let (bytes, free) = (rig.device.free_memory()? / 4, || theirs.mem_get_info().unwrap().0);
    let buffer = rig.device.zeros::<u8>(bytes)?;
    let before = free();
    drop(buffer);
    rig.stream.synchronize()?;
    assert!(free() > before + bytes / 2, "{} of {bytes} came back", free() - before);

    // With no wait of ours, the driver takes idle memory back when they need it.
    let most = 3 * bytes;
    drop(rig.device.zeros::<u8>(most)?);
    // SAFETY: the memory is freed unused.
    unsafe { result::free_sync(result::malloc_sync(most).unwrap()) }.unwrap();
    Ok(())
}

fn streams_that_a_capture_involves_refuse_work(rig: &Rig) -> Result<()> {
    let _context = CudaContext::new(rig.device.info().ordinal.unwrap()).unwrap();
    let theirs = result::stream::create(result::stream::StreamKind::Default).unwrap();
    let (buffer, mode) =
        (rig.device.zeros::<u8>(9)?, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL);
    // SAFETY: their stream is live until the end, and the graph is ours to destroy.
    unsafe {
        let streams = [rig.device.legacy_stream(), rig.device.foreign_stream(theirs.cast())?];
        result::stream::begin_capture(theirs, mode).unwrap();
        assert_error!(rig.device.foreign_stream(theirs.cast()), StreamCaptured);
        for stream in &streams {
            assert_error!(stream.download(&buffer), StreamCaptured);
            assert_error!(stream.scope(|_| Ok(())), StreamCaptured);
        }
        result::graph::destroy(result::stream::end_capture(theirs).unwrap()).unwrap();
        for stream in streams {
            assert_eq!(stream.download(&buffer)?, [0; 9]);
        }
        result::stream::destroy(theirs).unwrap();
    }
    Ok(())
}

fn shapes_in_memory_that_others_pinned_are_exact(rig: &Rig) -> Result<()> {
    let _context = CudaContext::new(rig.device.info().ordinal.unwrap()).unwrap();
    let (mut memory, original) = (vec![0u8; 4 * MIB], random::<u8>(4 * MIB, 1));
    let first = memory.as_ptr().align_offset(4 * KIB) + MIB;
    let start = memory[first..].as_mut_ptr().cast();
    // SAFETY: the range lies within `memory`, which outlives the registration.
    unsafe { sys::cuMemHostRegister_v2(start, MIB, 0) }.result().unwrap();
    // Within the pinned part, up to its very end, across each end, and around it.
    let ends = [first + 9000, first + MIB, first + 100, first + MIB + 100];
    let small = ends.map(|end| ([5, 200], [256, 1], end - 1224));
    let others = [([3, 5], [MIB as isize, 1], first - 9), ([300, 200], [1, 300], first + 1)];
    for (shape, strides, skipped) in small.into_iter().chain(others) {
        for choice in
            CHOICES.into_iter().filter(|&choice| strides[0] > 1 || choice != RouteChoice::Driver)
        {
            let stream = rig.device.stream_builder().route(choice).build()?;
            let place = Placement::<u8>::new(&shape, &strides, [skipped, 0]);
            memory.copy_from_slice(&original);
            let buffer = stream.upload(place.layout.over(&memory[skipped..]))?;
            memory.fill(0);
            stream.copy(&buffer, place.layout.over(&mut memory[skipped..]))?;
            assert_same(&memory, &place.written(&vec![0; 4 * MIB], &place.read(&original)));
        }
    }
    // SAFETY: no copy uses the range any more.
    unsafe { sys::cuMemHostUnregister(start) }.result().unwrap();
    Ok(())
}

fn pitches_are_the_drivers(rig: &Rig) -> Result<()> {
    let _context = CudaContext::new(rig.device.info().ordinal.unwrap()).unwrap();
    for width in [1, 50, 128, 129, 100_001] {
        let (mut address, mut pitch) = (0, 0);
        // SAFETY: the first call writes both values, and the second frees what it allocated.
        unsafe {
            sys::cuMemAllocPitch_v2(&mut address, &mut pitch, 4 * width, 3, 4).result().unwrap();
            result::free_sync(address).unwrap();
        }
        assert_eq!(rig.device.pitched_zeros::<f32>([3, width])?.pitch_bytes(), pitch);
    }
    Ok(())
}

fn the_current_context_stays(rig: &Rig) -> Result<()> {
    let on_a_new_thread = || {
        let values = random::<u8>(8 * MIB, 2);
        assert_same(&rig.stream.download(&rig.stream.upload(&values)?)?, &values);
        assert_eq!(result::ctx::get_current().unwrap(), None);
        Ok(())
    };
    std::thread::scope(|scope| scope.spawn(on_a_new_thread).join().unwrap())
}

fn a_graph_capture_elsewhere_is_unharmed(rig: &Rig) -> Result<()> {
    let theirs =
        CudaContext::new(rig.device.info().ordinal.unwrap()).unwrap().new_stream().unwrap();
    let by_driver = rig.device.stream_builder().route(RouteChoice::Driver).build()?;
    theirs.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    for stream in [&rig.stream, &by_driver] {
        for len in [KIB, MIB, 8 * MIB] {
            let values = random::<u8>(len, 3);
            assert_same(&stream.download(&stream.upload(&values)?)?, &values);
        }
    }
    // SAFETY: the stream is capturing, and the graph is ours to destroy.
    unsafe { result::graph::destroy(result::stream::end_capture(theirs.cu_stream()).unwrap()) }
        .unwrap();
    Ok(())
}
