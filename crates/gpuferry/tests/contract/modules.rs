//! Loading and compiling GPU code. These cases need NVRTC.

use gpuferry::{CudaSource, Result};

use crate::rig::{Rig, assert_error};

crate::cases![
    source_compiles_with_headers_and_options,
    large_shared_memory_needs_no_setup,
    errors_hold_the_log,
    kernels_are_found_by_name,
    wrong_arguments_are_refused,
    a_module_outlives_its_queued_kernels,
];

const SET: &str = "__global__ void set(int* x, int value) { *x = value; }";

fn source_compiles_with_headers_and_options(rig: &Rig) -> Result<()> {
    let source =
        CudaSource::new("#include \"base.h\"\n__global__ void f(int* x) { *x = BASE + EXTRA; }");
    let kernel = rig
        .device
        .compile(source.header("base.h", "#define BASE 40").option("-DEXTRA=2"))?
        .kernel("f")?;
    let mut x = rig.device.zeros::<i32>(1)?;
    // SAFETY: the kernel writes one element.
    unsafe { rig.stream.launch(&kernel).grid(1).block(1).write(&mut x).submit() }?;
    assert_eq!(rig.stream.download(&x)?, [42]);
    Ok(())
}

fn large_shared_memory_needs_no_setup(rig: &Rig) -> Result<()> {
    let source = "__global__ void f(int* x) {
        extern __shared__ volatile int dynamic[];
        __shared__ volatile int fixed[3000];
        dynamic[12999] = 4; fixed[2999] = 5; *x = dynamic[12999] * fixed[2999];
    }";
    let (kernel, mut x) = (rig.device.compile(source)?.kernel("f")?, rig.device.zeros::<i32>(1)?);
    // SAFETY: the kernel writes one element, and stays within this much shared memory.
    unsafe {
        rig.stream.launch(&kernel).grid(1).block(1).shared_memory(52_000).write(&mut x).submit()
    }?;
    assert_eq!(rig.stream.download(&x)?, [20]);
    Ok(())
}

fn errors_hold_the_log(rig: &Rig) -> Result<()> {
    let broken = CudaSource::new("\n__global__ void f() { missing(); }").name("mine.cu");
    assert_error!(rig.device.compile(broken), Compile, "mine.cu(2)", "missing");
    assert_error!(rig.device.compile("a\0b"), InvalidArgument, "NUL");
    assert_error!(
        rig.device.load_ptx(&include_str!("kernels.ptx").replace("trap", "nonsense")),
        Compile,
        "nonsense"
    );
    assert_error!(rig.device.load_ptx("\x7fELF and no more"), Compile);
    assert_error!(rig.device.load_ptx(""), Compile);
    // SAFETY: it has no sections.
    assert_error!(unsafe { rig.device.load_cubin(b"\x7fELF") }, InvalidArgument, "4 bytes");
    rig.stream.synchronize()
}

fn kernels_are_found_by_name(rig: &Rig) -> Result<()> {
    let source = "__device__ __noinline__ int helper(int x) { return x * x; }
        __global__ void plain(int* x) { *x = helper(*x); }
        __global__ void twice(int) {}
        __global__ void twice(float) {}";
    let module = rig.device.compile(source)?;
    let mut names = module.kernel_names();
    names.sort();
    assert_eq!(names, ["_Z5twicef", "_Z5twicei", "plain"]);
    assert_eq!(module.kernel("_Z5plainPi")?.name(), "_Z5plainPi");
    assert_error!(module.kernel("twice"), NoSuchKernel, "plain", "_Z5twicef");
    assert_error!(module.kernel("a\0"), NoSuchKernel);
    Ok(())
}

fn wrong_arguments_are_refused(rig: &Rig) -> Result<()> {
    let (set, mut x) = (rig.device.compile(SET)?.kernel("set")?, rig.device.zeros::<i32>(1)?);
    if rig
        .device
        .info()
        .driver_version
        .is_some_and(|version| (version.major, version.minor) >= (12, 4))
    {
        // SAFETY: this driver reports the parameters, so neither launch is queued.
        unsafe {
            assert_error!(
                rig.stream.launch(&set).grid(1).write(&mut x).submit(),
                InvalidArgument,
                "[8, 4]",
                "[8]"
            );
            assert_error!(
                rig.stream.launch(&set).grid(1).write(&mut x).value(1u64).submit(),
                InvalidArgument,
                "[8, 8]"
            );
        }
    }
    assert_eq!(rig.stream.download(&x)?, [0]);
    Ok(())
}

fn a_module_outlives_its_queued_kernels(rig: &Rig) -> Result<()> {
    let (set, mut x) = (rig.device.compile(SET)?.kernel("set")?, rig.device.zeros::<i32>(1)?);
    rig.delay(&rig.stream)?;
    // SAFETY: the kernel writes one element.
    unsafe { rig.stream.launch(&set).grid(1).block(1).write(&mut x).value(6i32).submit() }?;
    drop(set);
    assert_eq!(rig.stream.download(&x)?, [6]);
    Ok(())
}
