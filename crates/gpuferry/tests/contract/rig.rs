//! What the cases share: a device, data, and kernels that run on either kind.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use gpuferry::{
    Chunk, CopyFuture, Device, DeviceBuilder, DeviceKind, DeviceSelector, DeviceViewMut, Event,
    Kernel, KernelCall, PinnedBuffer, Pod, Priority, Result, Stream,
};
use proptest::test_runner::{Config, RngSeed, TestRunner};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// Small copies pass races by luck, and large ones take other routes.
pub const RACE_SIZES: [usize; 3] = [4 * KIB, MIB, 64 * MIB];

/// Asserts that a call failed with this variant, and that the message holds each text.
macro_rules! assert_error {
    ($result:expr, $variant:ident $(, $text:expr)*) => {
        match $result {
            Err(_error @ gpuferry::Error::$variant { .. }) => {
                $(assert!(_error.to_string().contains($text), "`{_error}` lacks `{}`", $text);)*
            }
            other => panic!("expected {}, got {:?}", stringify!($variant), other.map(|_| ())),
        }
    };
}
pub(crate) use assert_error;

pub struct Rig {
    pub device: Device,
    pub stream: Stream,
    pub affine: Kernel,
    /// Like `affine`, but its memory is a bare pointer.
    raw_affine: Kernel,
    pub shape: Kernel,
    pub fault: Kernel,
    pub case: String,
    stall: Kernel,
    selector: DeviceSelector,
}

impl Rig {
    pub fn new(builder: DeviceBuilder, selector: DeviceSelector, case: String) -> Result<Self> {
        let device = builder.open(selector)?;
        let on_gpu = device.info().kind == DeviceKind::Cuda;
        let module = on_gpu.then(|| device.load_ptx(include_str!("kernels.ptx"))).transpose()?;
        let kernel = |name, twin: fn(&KernelCall<'_>) -> Result<()>| {
            module.as_ref().map_or(Ok(Kernel::from_fn(name, twin)), |module| module.kernel(name))
        };
        Ok(Self {
            stream: device.stream()?,
            affine: kernel("affine", affine)?,
            raw_affine: kernel("affine", raw_affine)?,
            shape: kernel("shape", shape)?,
            fault: kernel("fault", |_| panic_quietly())?,
            stall: kernel("stall", stall)?,
            device,
            case,
            selector,
        })
    }

    /// This case on a device of the same kind, with other settings.
    pub fn reopen(&self, builder: DeviceBuilder) -> Result<Self> {
        Self::new(builder, self.selector, self.case.clone())
    }

    /// This case on a new CPU device that shuffles its work and checks for races.
    pub fn fresh_checked(&self, seed: u64) -> Result<Self> {
        Self::new(checked(seed), DeviceSelector::Cpu, self.case.clone())
    }

    pub fn on_gpu(&self) -> bool {
        self.device.info().kind == DeviceKind::Cuda
    }

    /// A device of the same kind, with other settings.
    pub fn open(&self, builder: DeviceBuilder) -> Result<Device> {
        builder.open(self.selector)
    }

    /// Runs this case in a process of its own, where `is_alone`, and gives whether that
    /// succeeded, and all that it printed.
    pub fn run_alone(&self, variables: &[(&str, &str)]) -> (bool, String) {
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output = child
            .args(["--exact", &self.case])
            .env(ALONE, "1")
            .envs(variables.iter().copied())
            .output()
            .unwrap();
        (
            output.status.success(),
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
        )
    }

    /// Asserts that this case passes in a process of its own.
    pub fn passes_alone(&self, variables: &[(&str, &str)]) -> Result<()> {
        let (succeeded, output) = self.run_alone(variables);
        assert!(succeeded && output.contains("1 passed"), "{output}");
        Ok(())
    }

    /// A stream of each kind that may be shared between threads.
    pub fn streams(&self) -> Result<[Stream; 4]> {
        let builder = || self.device.stream_builder();
        Ok([
            self.device.stream()?,
            builder().blocking(true).build()?,
            builder().priority(Priority::High).build()?,
            self.device.legacy_stream(),
        ])
    }

    /// A second handle to a stream, as another library would lend it. It must not outlive `stream`.
    pub fn borrow(&self, stream: &Stream) -> Result<Stream> {
        // SAFETY: every case keeps the stream for longer.
        unsafe { self.device.foreign_stream(stream.as_raw()) }
    }

    /// Runs `case` on every kind of stream.
    pub fn on_each_kind(&self, mut case: impl FnMut(&Stream) -> Result<()>) -> Result<()> {
        self.streams()?.iter().try_for_each(&mut case)?;
        case(&self.device.per_thread_stream())?;
        case(&self.borrow(&self.stream)?)
    }

    /// Keeps a stream busy for long enough that a missing wait shows.
    pub fn delay(&self, stream: &Stream) -> Result<()> {
        self.launch_stall(stream, 0, Duration::from_millis(if self.on_gpu() { 200 } else { 100 }))
    }

    /// Keeps a stream busy until the gate is opened.
    pub fn gate(&self, stream: &Stream) -> Result<Gate> {
        let mut flag = self.device.pinned_zeros::<u32>(1)?;
        let address = flag.as_mut_ptr().expose_provenance();
        self.launch_stall(
            stream,
            address,
            Duration::from_millis(if is_serialized() { 100 } else { 20_000 }),
        )?;
        Ok(Gate { address, passed: stream.record()?, _flag: flag })
    }

    fn launch_stall(&self, stream: &Stream, flag: usize, limit: Duration) -> Result<()> {
        let launch = stream
            .launch(&self.stall)
            .grid(1)
            .block(1)
            .value(flag as u64)
            .value(limit.as_nanos() as u64);
        // SAFETY: the signature matches, and the flag is null or outlives the kernel.
        unsafe { launch.submit() }
    }

    pub fn launch_affine(
        &self,
        stream: &Stream,
        x: DeviceViewMut<'_, u32>,
        factor: u32,
        first: usize,
    ) -> Result<()> {
        let n = x.len();
        let launch = stream
            .launch(&self.affine)
            .threads(n)
            .write(x)
            .value(factor)
            .value(first as u64)
            .value(n as u64);
        // SAFETY: the signature matches, and the kernel stays within `n` elements.
        unsafe { launch.submit() }
    }

    /// Triples `n` elements and adds their positions, unseen by gpuferry's ordering.
    ///
    /// # Safety
    /// As for `KernelCall::write_raw`.
    #[track_caller]
    pub unsafe fn launch_raw_affine(&self, stream: &Stream, x: u64, n: usize) -> Result<()> {
        let launch = stream.launch(&self.raw_affine).threads(n).value(x).value(3u32).value(0u64);
        // SAFETY: the signature matches, and the caller answers for the memory.
        unsafe { launch.value(n as u64).submit() }
    }

    /// Triples a chunk's first in-place operand, and adds each element's position in the whole.
    pub fn affine_chunk(&self, chunk: &Chunk<'_>) -> Result<()> {
        let x = chunk.in_place::<u32>(0)?;
        let first = chunk.row_offset() * (x.len() / chunk.rows());
        self.launch_affine(chunk.stream(), x, 3, first)
    }
}

/// Settings for a CPU device that shuffles its work and checks for races.
pub fn checked(seed: u64) -> DeviceBuilder {
    Device::builder().check_races(true).shuffle(Some(seed))
}

const ALONE: &str = "GPUFERRY_TEST_ALONE";

pub fn is_alone() -> bool {
    std::env::var_os(ALONE).is_some()
}

/// Whether a tool such as `compute-sanitizer` makes calls wait that otherwise wouldn't.
pub fn is_serialized() -> bool {
    std::env::var_os("GPUFERRY_TEST_SERIALIZED").is_some()
}

pub struct Gate {
    address: usize,
    passed: Event,
    _flag: PinnedBuffer<u32>,
}

impl Gate {
    /// Asserts that nothing so far has waited for the gated stream, and lets that go on.
    /// Returns whether the stream really was still held.
    #[track_caller]
    pub fn open(self) -> bool {
        let held = !self.passed.is_complete().unwrap();
        assert!(held || is_serialized(), "something waited for the gated stream");
        held
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        // SAFETY: the flag is alive and aligned, and the host accesses it only atomically.
        unsafe { AtomicU32::from_ptr(self.address as *mut u32) }.store(1, Ordering::SeqCst);
        let _ = self.passed.synchronize();
    }
}

fn stall(call: &KernelCall<'_>) -> Result<()> {
    let (flag, limit) = (call.value::<u64>(0)?, Duration::from_nanos(call.value(1)?));
    // SAFETY: a `Gate` keeps its flag alive until this kernel has ended.
    let flag = unsafe { (flag as *const AtomicU32).as_ref() };
    let is_set = || flag.is_some_and(|flag| flag.load(Ordering::SeqCst) != 0);
    let start = Instant::now();
    while !is_set() && start.elapsed() < limit {
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

fn affine(call: &KernelCall<'_>) -> Result<()> {
    apply_affine(call.write(0)?, call.value(1)?, call.value::<u64>(2)? as usize);
    Ok(())
}

fn raw_affine(call: &KernelCall<'_>) -> Result<()> {
    // SAFETY: the promise of `launch_raw_affine`'s caller.
    let x = unsafe { call.write_raw(call.value(0)?, call.value::<u64>(3)? as usize) }?;
    apply_affine(x, call.value(1)?, 0);
    Ok(())
}

/// What `launch_raw_affine` makes of `values`.
pub fn tripled(values: &[u32]) -> Vec<u32> {
    let mut values = values.to_vec();
    apply_affine(&mut values, 3, 0);
    values
}

fn shape(call: &KernelCall<'_>) -> Result<()> {
    let (grid, block) = (call.grid(), call.block());
    call.write(0)?.copy_from_slice(&[grid.x, grid.y, grid.z, block.x, block.y, block.z]);
    Ok(())
}

pub fn apply_affine(values: &mut [u32], factor: u32, first: usize) {
    for (x, position) in values.iter_mut().zip(first..) {
        *x = x.wrapping_mul(factor).wrapping_add(position as u32);
    }
}

pub fn random<T: Pod>(len: usize, seed: u64) -> Vec<T> {
    let mut values = vec![T::zeroed(); len];
    fastrand::Rng::with_seed(seed).fill(bytemuck::cast_slice_mut(&mut values));
    values
}

/// Like `assert_eq!`, without printing megabytes.
#[track_caller]
pub fn assert_same<T: Pod>(actual: &[T], expected: &[T]) {
    let [actual, expected] = [actual, expected].map(bytemuck::cast_slice::<T, u8>);
    assert_eq!(actual.len(), expected.len());
    if actual != expected {
        let first = actual.iter().zip(expected).position(|(a, b)| a != b).unwrap();
        panic!("byte {first} of {} is {}, not {}", actual.len(), actual[first], expected[first]);
    }
}

/// Says which of many inputs a case was at, if it fails before this is dropped.
pub struct Context(pub String);

impl Drop for Context {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("at {}", self.0);
        }
    }
}

pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future.into_future())
}

struct Call<F>(F);

impl<F: Fn() + Send + Sync> Wake for Call<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

pub fn call_at_end<B>(future: &CopyFuture<B>, call: impl Fn() + Send + Sync + 'static) {
    future.wake_at_end(&Waker::from(Arc::new(Call(call))));
}

/// Unwinds without printing, as the test expects it.
pub fn panic_quietly() -> ! {
    std::panic::resume_unwind(Box::new("as the test asked"))
}

/// A seeded property-test runner.
pub fn runner(cases: u32) -> TestRunner {
    TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 64,
        ..Config::default()
    })
}
