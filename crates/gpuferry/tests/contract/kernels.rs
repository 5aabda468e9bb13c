//! Launches, and the built-in kernels.

use gpuferry::{AddKernel, Addable, CopyKernel, Device, Kernel, Result};

use crate::rig::{MIB, Rig, apply_affine, assert_error, assert_same, random};

crate::cases![
    add_matches_the_host_for_every_type,
    copy_takes_any_alignment,
    built_in_kernels_check_lengths,
    a_kernel_gets_its_arguments_and_its_shape,
    a_kernel_is_ordered_against_other_streams,
    bad_shapes_are_refused_and_do_no_harm,
    each_device_refuses_the_others_code,
    a_cubin_loads_only_whole_and_on_its_architecture,
    a_closure_that_misbehaves_gets_errors,
];

fn add_matches_the_host_for_every_type(rig: &Rig) -> Result<()> {
    fn check<T: Addable>(rig: &Rig, tame: fn(T) -> T, sum: fn(T, T) -> T) -> Result<()> {
        let add = AddKernel::<T>::new(&rig.device)?;
        // The longest has more elements than the grid has threads.
        for len in [0, 1, 1000, 4 * MIB + 77] {
            let [a, b] =
                [1, 2].map(|seed| random::<T>(len, seed).into_iter().map(tame).collect::<Vec<_>>());
            let mut c = rig.device.zeros(len)?;
            add.launch_on(&rig.stream, &rig.stream.upload(&a)?, &rig.stream.upload(&b)?, &mut c)?;
            assert_same(
                &rig.stream.download(&c)?,
                &a.iter().zip(&b).map(|(&a, &b)| sum(a, b)).collect::<Vec<_>>(),
            );
        }
        Ok(())
    }
    macro_rules! integers {
        ($($element:ty),*) => { $(check(rig, |x| x, <$element>::wrapping_add)?;)* };
    }
    integers!(u8, i8, u16, i16, u32, i32, u64, i64);
    // Which NaN a sum gives differs between processors. Subnormal numbers stay in.
    check::<f32>(rig, |x| if x.is_finite() { x } else { 1e-40 }, |a, b| a + b)?;
    check::<f64>(rig, |x| if x.is_finite() { x } else { 1e-310 }, |a, b| a + b)
}

fn copy_takes_any_alignment(rig: &Rig) -> Result<()> {
    let copy = CopyKernel::new(&rig.device)?;
    let values = random::<u8>(100_100, 3);
    let source = rig.stream.upload(&values)?;
    for (from, to, len) in [(0, 0, 0), (0, 0, 15), (0, 16, 100_003), (1, 0, 100_003), (32, 7, 4096)]
    {
        let mut destination = rig.device.zeros(to + len + 20)?;
        copy.launch_on(
            &rig.stream,
            source.slice(from..from + len)?,
            destination.slice_mut(to..to + len)?,
        )?;
        assert_same(
            &rig.stream.download(&destination)?,
            &[&vec![0; to], &values[from..from + len], &[0; 20]].concat(),
        );
    }
    Ok(())
}

fn built_in_kernels_check_lengths(rig: &Rig) -> Result<()> {
    let (short, long, mut sum) =
        (rig.device.zeros::<f32>(3)?, rig.device.zeros(4)?, rig.device.zeros(4)?);
    let add = AddKernel::new(&rig.device)?;
    assert_error!(add.launch_on(&rig.stream, &short, &long, &mut sum), LengthMismatch);
    assert_error!(add.launch_on(&rig.stream, &long, &short, &mut sum), LengthMismatch);
    assert_error!(
        CopyKernel::new(&rig.device)?.launch_on(&rig.stream, &short, &mut sum),
        LengthMismatch
    );
    Ok(())
}

fn a_kernel_gets_its_arguments_and_its_shape(rig: &Rig) -> Result<()> {
    let mut sizes = rig.device.zeros::<u32>(6)?;
    let launch = rig
        .stream
        .launch(&rig.shape)
        .grid((2, 3, 4))
        .block((5, 6))
        .shared_memory(40_000)
        .write(&mut sizes);
    // SAFETY: the kernel writes six elements.
    unsafe { launch.submit() }?;
    assert_eq!(rig.stream.download(&sizes)?, [2, 3, 4, 5, 6, 1]);
    // SAFETY: as above.
    unsafe { rig.stream.launch(&rig.shape).threads(513).write(&mut sizes).submit() }?;
    assert_eq!(rig.stream.download(&sizes)?, [3, 1, 1, 256, 1, 1]);
    Ok(())
}

fn a_kernel_is_ordered_against_other_streams(rig: &Rig) -> Result<()> {
    let (other, mut values) = (rig.device.stream()?, random::<u32>(100_000, 4));
    let mut buffer = rig.stream.upload(&values)?;
    rig.delay(&rig.stream)?;
    for (stream, factor) in [(&rig.stream, 3), (&other, 5), (&rig.stream, 7)] {
        rig.launch_affine(stream, buffer.as_view_mut(), factor, 11)?;
        apply_affine(&mut values, factor, 11);
    }
    assert_same(&other.download(&buffer)?, &values);
    Ok(())
}

fn bad_shapes_are_refused_and_do_no_harm(rig: &Rig) -> Result<()> {
    let launch = || rig.stream.launch(&rig.fault);
    // SAFETY: the kernel takes no arguments and touches no memory.
    unsafe {
        assert_error!(launch().submit(), InvalidArgument, "grid");
        assert_error!(launch().grid((1, 65_536)).submit(), InvalidArgument, "65536", "65535");
        assert_error!(launch().threads(usize::MAX).submit(), InvalidArgument, "grid");
        assert_error!(launch().threads(1).block(0).submit(), InvalidArgument, "block");
        assert_error!(launch().grid(1).block((32, 33)).submit(), InvalidArgument, "1024");
        assert_error!(launch().grid(1).block((u32::MAX, u32::MAX)).submit(), InvalidArgument);
        assert_error!(
            launch().grid(1).shared_memory(1 << 32).submit(),
            InvalidArgument,
            "4294967296"
        );
        launch().grid(0).submit()?;
    }
    rig.stream.synchronize()
}

fn each_device_refuses_the_others_code(rig: &Rig) -> Result<()> {
    let cpu = Device::cpu()?;
    assert_error!(cpu.load_ptx(include_str!("kernels.ptx")), Unsupported, "choose a GPU");
    assert_error!(cpu.compile("__global__ void f() {}"), Unsupported, "choose a GPU");
    if rig.on_gpu() {
        let closure = Kernel::from_fn("closure", |_| Ok(()));
        // SAFETY: neither kernel takes arguments or touches memory.
        unsafe {
            assert_error!(rig.stream.launch(&closure).grid(1).submit(), Unsupported, "CPU device");
            assert_error!(cpu.stream()?.launch(&rig.fault).grid(1).submit(), WrongDevice, "kernel");
        }
    }
    Ok(())
}

fn a_cubin_loads_only_whole_and_on_its_architecture(rig: &Rig) -> Result<()> {
    let cubin = include_bytes!("kernels.cubin");
    // SAFETY: NVRTC wrote it.
    let load = |bytes| unsafe { rig.device.load_cubin(bytes) };
    for len in (0..cubin.len()).step_by(7) {
        assert_error!(load(&cubin[..len]), InvalidArgument, "no whole cubin");
    }
    let loaded = load(cubin);
    match rig.device.info().compute_capability {
        None => assert_error!(loaded, Unsupported),
        Some(version) if version.major != 9 => assert_error!(loaded, Compile, "built for this GPU"),
        Some(_) => assert_eq!(loaded?.kernel_names().len(), 4),
    }
    Ok(())
}

fn a_closure_that_misbehaves_gets_errors(_rig: &Rig) -> Result<()> {
    let stream = std::sync::Arc::new(Device::cpu()?.stream()?);
    let own_stream = stream.clone();
    let kernel = Kernel::from_fn("rude", move |call| {
        assert_error!(own_stream.synchronize(), InCallback);
        assert_error!(own_stream.scope(|_| Ok(())), InCallback);
        assert_error!(own_stream.upload(&[1]), InCallback);
        assert_error!(call.read::<u8>(0), InvalidArgument);
        assert_error!(call.write::<u32>(0), InvalidArgument, "3 bytes");
        assert_error!(call.value::<u8>(1), InvalidArgument, "4 bytes");
        assert_error!(call.value::<u8>(2), InvalidArgument, "missing");
        call.write::<u8>(0)?.fill(8);
        assert_error!(call.write::<u8>(0), InvalidArgument, "taken");
        Ok(())
    });
    let mut buffer = stream.upload(&[0u8; 3])?;
    // SAFETY: the closure reaches memory only through its checked arguments.
    unsafe { stream.launch(&kernel).grid(1).write(&mut buffer).value(1u32).submit() }?;
    assert_eq!(stream.download(&buffer)?, [8; 3]);
    Ok(())
}
