//! The CUDA backend: one driver call for each method, in one context.

mod allocator;
mod code;
mod context;
mod copies;
mod driver;
mod memcpy;
pub(crate) mod nvrtc;
mod pointers;
mod program;
mod properties;
mod repack;
mod streams;
mod table;
mod toolkit;

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use self::allocator::Allocator;
use self::context::Context;
pub(crate) use self::context::device_count;
use self::driver::call;
pub use self::memcpy::{Memcpy, MemcpySide, MemoryType};
pub(crate) use self::pointers::Memory;
pub(crate) use self::program::ProgramContext;
pub(crate) use self::properties::describe;
use super::pinned_ranges::PinnedRanges;
use super::{
    Access, Backend, Callback, Code, Direction, EventHandle, Function, HostKind, Invocation,
    ModuleHandle, Pattern, Run, SharedBackend, StreamHandle, StreamTraits,
};
use crate::error::{Error, Result};
use crate::host::{dma_pages, process};
use crate::info::DeviceInfo;
use crate::layout::Block;

/// Memory is pinned for all GPUs at once, so they share what is known about it.
static PINNED: PinnedRanges = PinnedRanges::new();
/// Keeps host memory mapped between a look at it and the launch of a kernel that uses it. From then
/// on, unregistering waits for the kernel.
static UNPINNING: RwLock<()> = RwLock::new(());

/// The backend of a GPU. There is one for each, and it lives as long as the process, since the
/// driver may not be called once the process is exiting.
pub(crate) fn open(ordinal: usize) -> Result<SharedBackend> {
    static OPEN: Mutex<BTreeMap<usize, SharedBackend>> = Mutex::new(BTreeMap::new());
    device_count()?;
    let mut open = OPEN.lock();
    if let Some(backend) = open.get(&ordinal) {
        return Ok(backend.clone());
    }
    let context = Context::retain(ordinal)?;
    let info = properties::describe_open(&context, ordinal)?;
    let allocator =
        context.enter().and_then(|_current| Allocator::new(&context, info.total_memory))?;
    // Loading may wait for the whole GPU, which no copy may do.
    let repack_kernels = context.enter().and_then(|_current| repack::load(&context));
    let backend = Arc::new(Cuda {
        context,
        info,
        allocator,
        repack_kernels,
        urgent_streams: AtomicUsize::new(0),
    });
    Ok(open.entry(ordinal).or_insert(backend).clone())
}

/// A backend in a program's own context. It makes no memory pool, which would outlive that, and loads
/// no kernels, which may wait for work that in turn waits for the copy.
///
/// # Safety
/// Once the context has ended, `is_destroyed` is set before the backend is used or dropped.
pub(crate) unsafe fn borrow(
    program: ProgramContext,
    is_destroyed: Arc<AtomicBool>,
) -> Result<SharedBackend> {
    let context = program.borrow(is_destroyed)?;
    Ok(Arc::new(Cuda {
        info: properties::describe_open(&context, program.ordinal)?,
        allocator: Allocator::without_pool(context.driver),
        repack_kernels: Err(Error::Unsupported { what: "repacking", remedy: "copy whole rows" }),
        urgent_streams: AtomicUsize::new(0),
        context,
    }))
}

struct Cuda {
    context: Context,
    info: DeviceInfo,
    allocator: Allocator,
    /// A driver that can't compile PTX still serves every other route.
    repack_kernels: Result<repack::Kernels>,
    urgent_streams: AtomicUsize,
}

/// [`call!`], with the backend's context current, or that of a stream.
macro_rules! in_context {
    ($cuda:expr, on $stream:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $cuda.context.enter_for($stream).and_then(|_current| call!($cuda.context.driver, $name($($argument),*)))
    };
    ($cuda:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $cuda.context.enter().and_then(|_current| call!($cuda.context.driver, $name($($argument),*)))
    };
}

impl Backend for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        self.finish_frees()?;
        // SAFETY: writes two sizes.
        unsafe { in_context!(self, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free)
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: takes no arguments.
        unsafe { in_context!(self, cuCtxSynchronize()) }
    }

    fn finish_frees(&self) -> Result<()> {
        if !self.allocator.has_unsettled_frees() {
            return Ok(());
        }
        self.context.enter().and_then(|_current| self.allocator.settle())
    }

    fn urgent_streams(&self) -> &AtomicUsize {
        &self.urgent_streams
    }

    fn create_stream(&self, _name: &str, traits: StreamTraits) -> Result<StreamHandle> {
        let mut stream = 0;
        let flags = if traits.blocking { 0 } else { table::STREAM_NON_BLOCKING };
        // SAFETY: writes one handle.
        unsafe {
            in_context!(self, cuStreamCreateWithPriority(&mut stream, flags, traits.priority))
        }?;
        Ok(StreamHandle(stream))
    }

    fn current_legacy_stream(&self) -> StreamHandle {
        self.context.current_green().map_or(StreamHandle::LEGACY, StreamHandle::legacy_of)
    }

    unsafe fn inspect_stream(&self, stream: StreamHandle) -> Result<StreamTraits> {
        let _current = self.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { streams::inspect(&self.context, stream.0) }
    }

    fn destroy_stream(&self, stream: StreamHandle) {
        // SAFETY: the handle is live, and its owner uses it no more.
        let _ = unsafe { in_context!(self, cuStreamDestroy_v2(stream.0)) };
    }

    fn synchronize_stream(&self, stream: StreamHandle) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { in_context!(self, on stream, cuStreamSynchronize(stream.raw())) }
    }

    fn query_stream(&self, stream: StreamHandle) -> Result<bool> {
        let (driver, _current) = (self.context.driver, self.context.enter_for(stream)?);
        // SAFETY: the handle is live.
        driver.is_ready("cuStreamQuery", unsafe { (driver.cuStreamQuery)(stream.raw()) })
    }

    fn is_captured(&self, stream: StreamHandle) -> bool {
        let mut capturing = 0;
        // SAFETY: the handle is live, and the call writes one integer.
        let asked = unsafe {
            in_context!(self, on stream, cuStreamIsCapturing(stream.raw(), &mut capturing))
        };
        capturing != 0 || matches!(asked, Err(Error::Driver { code: table::CAPTURE_IMPLICIT, .. }))
    }

    fn add_callback(&self, stream: StreamHandle, callback: Callback) -> Result<()> {
        let _current = self.context.enter_for(stream)?;
        streams::add_callback(self.context.driver, stream.raw(), callback)
    }

    fn wait_event(&self, stream: StreamHandle, event: EventHandle) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { in_context!(self, on stream, cuStreamWaitEvent(stream.raw(), event.0, 0)) }
    }

    fn create_event(&self, timed: bool) -> Result<EventHandle> {
        let mut event = 0;
        let flags = if timed { 0 } else { table::EVENT_DISABLE_TIMING };
        // SAFETY: writes one handle.
        unsafe { in_context!(self, cuEventCreate(&mut event, flags)) }?;
        Ok(EventHandle(event))
    }

    fn destroy_event(&self, event: EventHandle) {
        // SAFETY: the handle is live, and its owner uses it no more.
        let _ = unsafe { in_context!(self, cuEventDestroy_v2(event.0)) };
    }

    fn record_event(&self, event: EventHandle, stream: StreamHandle) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { in_context!(self, on stream, cuEventRecord(event.0, stream.raw())) }
    }

    fn record_after_all(&self, event: EventHandle) -> Result<bool> {
        let (driver, _current) = (self.context.driver, self.context.enter()?);
        let Some(record) = driver.cuCtxRecordEvent else { return Ok(false) };
        // SAFETY: both handles are live.
        driver
            .check("cuCtxRecordEvent", unsafe { record(self.context.handle, event.0) })
            .map(|()| true)
    }

    fn query_event(&self, event: EventHandle) -> Result<bool> {
        let (driver, _current) = (self.context.driver, self.context.enter()?);
        // SAFETY: the handle is live.
        driver.is_ready("cuEventQuery", unsafe { (driver.cuEventQuery)(event.0) })
    }

    fn synchronize_event(&self, event: EventHandle) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { in_context!(self, cuEventSynchronize(event.0)) }
    }

    fn elapsed(&self, start: EventHandle, end: EventHandle) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: both handles are live, and the call writes one float.
        unsafe { in_context!(self, cuEventElapsedTime(&mut milliseconds, start.0, end.0)) }?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        let out_of_memory =
            || Err(Error::OutOfDeviceMemory { requested: bytes, free: self.free_memory()? });
        if bytes > self.info.total_memory {
            return out_of_memory();
        }
        let _current = self.context.enter()?;
        match self.allocator.allocate(bytes) {
            Err(Error::Driver { code: table::OUT_OF_MEMORY, .. }) => out_of_memory(),
            other => other,
        }
    }

    unsafe fn free(&self, address: usize, bytes: usize) {
        // SAFETY: the caller's promise. A free fails only on a lost device, where it doesn't matter.
        let _ = self
            .context
            .enter()
            .and_then(|_current| unsafe { self.allocator.free(address, bytes) });
    }

    fn free_stalls(&self) -> bool {
        !self.allocator.is_pooled()
    }

    fn may_hold(&self, address: usize) -> bool {
        let current = self.context.enter();
        current.is_ok_and(|_current| {
            pointers::device_at(self.context.driver, address) == self.info.ordinal
        })
    }

    fn trim(&self) -> Result<()> {
        self.context.enter().and_then(|_current| self.allocator.trim())
    }

    unsafe fn register(&self, address: usize, bytes: usize, access: Access) -> Result<()> {
        // SAFETY: the caller's promise. The driver refuses a range that it can't map as asked.
        let register =
            |flags| unsafe { in_context!(self, cuMemHostRegister_v2(address, bytes, flags)) };
        // A page may hold other ranges too, so it is mapped read-only only if it has to be.
        let registered = register(table::HOST_REGISTER_PORTABLE).or_else(|error| match access {
            Access::Read => {
                register(table::HOST_REGISTER_PORTABLE | table::HOST_REGISTER_READ_ONLY)
                    .map_err(|_| error)
            }
            Access::Write => Err(error),
        });
        match registered {
            Err(Error::Driver { code: table::ALREADY_REGISTERED, .. }) => {
                Err(Error::PinnedOverlap { address, bytes })
            }
            Err(Error::Driver { description, .. }) => {
                Err(Error::PinningRefused { requested: bytes, reason: description })
            }
            other => other.map(|()| {
                // A user's pages can't be kept out of a fork, so after one they may have to be staged.
                let stays = dma_pages::contains(address) || process::fork_keeps_pinned_pages();
                PINNED.insert(address, bytes, (!stays).then(dma_pages::children));
            }),
        }
    }

    fn unregister(&self, address: usize) {
        PINNED.remove(address);
        let _unpinning = UNPINNING.write();
        // SAFETY: the address is only looked up, and the memory stays mapped.
        let _ = unsafe { in_context!(self, cuMemHostUnregister(address)) };
    }

    fn own_host_kind(&self, address: usize, bytes: usize) -> HostKind {
        PINNED.kind(address, bytes, dma_pages::children())
    }

    fn host_kind(&self, address: usize, bytes: usize) -> HostKind {
        if let known @ (HostKind::Pinned | HostKind::Mixed) = self.own_host_kind(address, bytes) {
            return known;
        }
        let Ok(_current) = self.context.enter() else { return HostKind::Pageable };
        pointers::host_kind(self.context.driver, address, bytes)
    }

    fn is_registered(&self, address: usize, bytes: usize) -> bool {
        let by_driver = |_current| pointers::host_kind(self.context.driver, address, bytes);
        self.own_host_kind(address, bytes) == HostKind::Pinned
            || self.context.enter().is_ok_and(|current| by_driver(current) == HostKind::Pinned)
    }

    unsafe fn copy(&self, direction: Direction, block: &Block, stream: StreamHandle) -> Result<()> {
        let _current = self.context.enter_to_queue(stream)?;
        // SAFETY: the caller's promise.
        unsafe { copies::queue(self.context.driver, direction, block, stream.raw()) }
    }

    fn can_repack(&self) -> bool {
        self.repack_kernels.is_ok()
    }

    unsafe fn repack(
        &self,
        direction: Direction,
        block: &Block,
        stream: StreamHandle,
    ) -> Result<bool> {
        let (driver, _current) = (self.context.driver, self.context.enter_for(stream)?);
        let (kernels, mut mapped) = (self.repack_kernels.clone()?, *block);
        let _stays_mapped = direction.host_side().map(|_| UNPINNING.read());
        if let Some(host) = direction.host_side() {
            let span = block.span(host);
            let Some(start) = pointers::mapping_of(driver, span.clone()) else { return Ok(false) };
            mapped.addresses[host as usize] = start + (block.address(host) - span.start);
        }
        // SAFETY: the caller's promise, and host memory is mapped.
        unsafe { repack::launch(driver, kernels, direction, &mapped, stream.raw()) }.map(|()| true)
    }

    unsafe fn copy_runs(&self, runs: &[Run], stream: StreamHandle) -> Result<()> {
        let (kernel, _current) =
            (self.repack_kernels.clone()?.copy_runs, self.context.enter_for(stream)?);
        // SAFETY: the caller's promise.
        unsafe { repack::launch_runs(self.context.driver, kernel, runs, stream.raw()) }
    }

    unsafe fn fill(
        &self,
        address: usize,
        bytes: usize,
        pattern: Pattern,
        stream: StreamHandle,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match pattern {
                Pattern::Byte(byte) => {
                    in_context!(self, on stream, cuMemsetD8Async(address, byte, bytes, stream.raw()))
                }
                Pattern::Word(word) => {
                    in_context!(self, on stream, cuMemsetD32Async(address, word, bytes / 4, stream.raw()))
                }
            }
        }
    }

    unsafe fn load_module(&self, image: &[u8]) -> Result<ModuleHandle> {
        let _current = self.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { code::load(self.context.driver, image) }.map(ModuleHandle)
    }

    fn unload_module(&self, module: ModuleHandle) {
        // SAFETY: the handle is live, and its owner uses it no more.
        let _ = unsafe { in_context!(self, cuModuleUnload(module.0)) };
    }

    fn function(&self, module: ModuleHandle, name: &CStr) -> Result<Option<Function>> {
        let _current = self.context.enter()?;
        code::function(&self.context, module.0, name)
    }

    unsafe fn launch(
        &self,
        code: &Code,
        invocation: Invocation,
        stream: StreamHandle,
    ) -> Result<()> {
        let Code::Gpu(function) = code else {
            return Err(Error::Unsupported {
                what: "running a closure as a kernel",
                remedy: "a GPU runs PTX, cubins and CUDA source; closures run on the CPU device",
            });
        };
        let _current = self.context.enter_for(stream)?;
        // SAFETY: the caller's promise.
        unsafe { code::launch(self.context.driver, *function, &invocation, stream.raw()) }
    }
}
