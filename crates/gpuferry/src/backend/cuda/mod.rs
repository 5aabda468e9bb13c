//! The CUDA backend: one driver call for each method, in the GPU's primary context.

mod allocator;
mod code;
mod context;
mod driver;
pub(crate) mod nvrtc;
mod table;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_uint, c_void};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use self::allocator::Allocator;
use self::context::Context;
pub(crate) use self::context::device_count;
use self::driver::call;
use super::pinned_ranges::PinnedRanges;
use super::{
    Backend, Code, Direction, EventHandle, Function, HostKind, Invocation, ModuleHandle, Pattern,
    RawCopy, SharedBackend, StreamHandle,
};
use crate::error::{Error, Result};
use crate::info::DeviceInfo;

/// The backend of a GPU. There is one for each, and it lives as long as the process, since the
/// driver may not be called once the process is exiting.
pub(crate) fn open(ordinal: usize) -> Result<SharedBackend> {
    static OPEN: Mutex<BTreeMap<usize, SharedBackend>> = Mutex::new(BTreeMap::new());
    let mut open = OPEN.lock();
    if let Some(backend) = open.get(&ordinal) {
        return Ok(backend.clone());
    }
    let context = Context::retain(ordinal)?;
    let info = context.describe()?;
    let allocator =
        context.enter().and_then(|_current| Allocator::new(&context, info.total_memory))?;
    Ok(open
        .entry(ordinal)
        .or_insert(Arc::new(Cuda { context, info, allocator, pinned: PinnedRanges::default() }))
        .clone())
}

/// Describes a GPU without keeping its context, which takes memory on it.
pub(crate) fn describe(ordinal: usize) -> Result<DeviceInfo> {
    Context::retain(ordinal)?.describe()
}

struct Cuda {
    context: Context,
    info: DeviceInfo,
    allocator: Allocator,
    pinned: PinnedRanges,
}

/// [`call!`], with the backend's context current.
macro_rules! in_context {
    ($cuda:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $cuda.context.enter().and_then(|_current| call!($cuda.context.driver, $name($($argument),*)))
    };
}

impl Cuda {
    /// The id of the pinned allocation that holds `address`. The context is current.
    fn pinned_buffer_at(&self, address: usize) -> Option<u64> {
        let (mut memory_type, mut id): (c_uint, u64) = (0, 0);
        let mut attributes = [table::POINTER_MEMORY_TYPE, table::POINTER_BUFFER_ID];
        let mut values: [*mut c_void; 2] = [(&raw mut memory_type).cast(), (&raw mut id).cast()];
        // SAFETY: each value has its attribute's type, and the address is only looked up.
        unsafe {
            call!(
                self.context.driver,
                cuPointerGetAttributes(2, attributes.as_mut_ptr(), values.as_mut_ptr(), address)
            )
        }
        .ok()?;
        (memory_type == table::MEMORY_TYPE_HOST).then_some(id)
    }
}

impl Backend for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: writes two sizes.
        unsafe { in_context!(self, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free)
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: takes no arguments.
        unsafe { in_context!(self, cuCtxSynchronize()) }
    }

    fn create_stream(&self) -> Result<StreamHandle> {
        let mut stream = 0;
        // SAFETY: writes one handle.
        unsafe {
            in_context!(
                self,
                cuStreamCreateWithPriority(&mut stream, table::STREAM_NON_BLOCKING, 0)
            )
        }?;
        Ok(StreamHandle(stream))
    }

    fn destroy_stream(&self, stream: StreamHandle) {
        // SAFETY: the handle is live, and its owner uses it no more.
        let _ = unsafe { in_context!(self, cuStreamDestroy_v2(stream.0)) };
    }

    fn synchronize_stream(&self, stream: StreamHandle) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { in_context!(self, cuStreamSynchronize(stream.0)) }
    }

    fn wait_event(&self, stream: StreamHandle, event: EventHandle) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { in_context!(self, cuStreamWaitEvent(stream.0, event.0, 0)) }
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
        unsafe { in_context!(self, cuEventRecord(event.0, stream.0)) }
    }

    fn query_event(&self, event: EventHandle) -> Result<bool> {
        let driver = self.context.driver;
        let _current = self.context.enter()?;
        // SAFETY: the handle is live.
        match unsafe { (driver.cuEventQuery)(event.0) } {
            table::NOT_READY => Ok(false),
            status => driver.check("cuEventQuery", status).map(|()| true),
        }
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

    fn trim(&self) -> Result<()> {
        self.context.enter().and_then(|_current| self.allocator.trim())
    }

    unsafe fn register(&self, address: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        match unsafe {
            in_context!(self, cuMemHostRegister_v2(address, bytes, table::HOST_REGISTER_PORTABLE))
        } {
            Err(Error::Driver { description, .. }) => {
                Err(Error::PinningRefused { requested: bytes, reason: description })
            }
            other => other.map(|()| self.pinned.insert(address, bytes)),
        }
    }

    fn unregister(&self, address: usize) {
        self.pinned.remove(address);
        // SAFETY: the address is only looked up, and the memory stays mapped.
        let _ = unsafe { in_context!(self, cuMemHostUnregister(address)) };
    }

    fn own_host_kind(&self, address: usize, bytes: usize) -> HostKind {
        self.pinned.kind(address, bytes)
    }

    fn host_kind(&self, address: usize, bytes: usize) -> HostKind {
        if let known @ (HostKind::Pinned | HostKind::Mixed) = self.own_host_kind(address, bytes) {
            return known;
        }
        let _current = self.context.enter();
        match (self.pinned_buffer_at(address), self.pinned_buffer_at(address + bytes - 1)) {
            (None, None) => HostKind::Ordinary,
            (first, last) if first == last => HostKind::Pinned,
            _ => HostKind::Mixed,
        }
    }

    unsafe fn copy(&self, copy: RawCopy, stream: StreamHandle) -> Result<()> {
        let RawCopy { direction, source, destination, bytes } = copy;
        // SAFETY: the caller's promise.
        unsafe {
            match direction {
                Direction::Upload => {
                    in_context!(self, cuMemcpyHtoDAsync_v2(destination, source, bytes, stream.0))
                }
                Direction::Download => {
                    in_context!(self, cuMemcpyDtoHAsync_v2(destination, source, bytes, stream.0))
                }
                Direction::OnDevice => {
                    in_context!(self, cuMemcpyDtoDAsync_v2(destination, source, bytes, stream.0))
                }
            }
        }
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
                    in_context!(self, cuMemsetD8Async(address, byte, bytes, stream.0))
                }
                Pattern::Word(word) => {
                    in_context!(self, cuMemsetD32Async(address, word, bytes / 4, stream.0))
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
        let _current = self.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { code::launch(self.context.driver, *function, &invocation, stream.0) }
    }
}
