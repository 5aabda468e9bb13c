//! The seam between common code and a device. A backend checks nothing and holds no policy:
//! bounds, ordering and lifetimes are settled above it.
//!
//! A handle is valid from the call that makes it to the call that destroys it. Each has one owner
//! above the seam, which destroys it once, so the calls that only use a handle are safe.

pub(crate) mod callback;
pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod origin;
mod pinned_ranges;
mod stream_kind;

use std::ffi::CStr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::thread::ThreadId;
use std::time::Duration;

pub use self::stream_kind::StreamKind;
use crate::error::{Error, Result};
use crate::info::DeviceInfo;
use crate::layout::{Block, Side};

pub(crate) type SharedBackend = Arc<dyn Backend>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StreamHandle(pub(crate) usize);

/// The default streams have CUDA's handles on every backend, and are never made or destroyed.
impl StreamHandle {
    pub(crate) const LEGACY: Self = Self(1);
    /// It means another stream on each thread.
    pub(crate) const PER_THREAD: Self = Self(2);
    /// No address has this bit.
    const IN_GREEN_CONTEXT: usize = 1 << (usize::BITS - 1);

    /// A green context has a legacy stream of its own, but no handle for that.
    fn legacy_of(green_context: usize) -> Self {
        Self(green_context | Self::IN_GREEN_CONTEXT)
    }

    /// The context that has to be current, if it is not the primary one.
    fn green_context(self) -> Option<usize> {
        self.0.checked_sub(Self::IN_GREEN_CONTEXT)
    }

    /// What the driver calls it.
    pub(crate) fn raw(self) -> usize {
        if self.green_context().is_some() { Self::LEGACY.0 } else { self.0 }
    }
}

/// The same for every value that means one stream: its handle, and the thread of a per-thread one.
pub(crate) type StreamKey = (StreamHandle, Option<ThreadId>);

pub(crate) const DEFAULT_STREAM_TRAITS: StreamTraits = StreamTraits { blocking: true, priority: 0 };
pub(crate) const LEGACY_NAME: &str = "legacy default stream";
pub(crate) const PER_THREAD_NAME: &str = "per-thread default stream";

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StreamTraits {
    /// Whether it takes turns with the legacy stream.
    pub(crate) blocking: bool,
    /// Lower is more urgent.
    pub(crate) priority: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct EventHandle(pub(crate) usize);

#[derive(Clone, Copy, Debug)]
pub(crate) struct ModuleHandle(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Upload,
    Download,
    OnDevice,
}

impl Direction {
    pub(crate) fn host_side(self) -> Option<Side> {
        match self {
            Self::Upload => Some(Side::Source),
            Self::Download => Some(Side::Destination),
            Self::OnDevice => None,
        }
    }
}

/// A copy of contiguous bytes, as the kernel for `copy_runs` takes it.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Run {
    /// By [`Side`].
    pub(crate) addresses: [usize; 2],
    pub(crate) bytes: usize,
}

/// The unit that a fill repeats.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Pattern {
    Byte(u8),
    /// Needs an address and a length that are multiples of four.
    Word(u32),
}

/// What the driver knows about a range of host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HostKind {
    Pageable,
    Pinned,
    /// It crosses the edge of a pinned range, and the driver would reject a copy of it.
    Mixed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    /// May read too.
    Write,
}

#[derive(Clone, Debug)]
pub(crate) enum Argument {
    Memory { address: usize, bytes: usize, access: Access },
    Value(Vec<u8>),
}

/// Everything about one launch except the code.
#[derive(Clone, Debug)]
pub(crate) struct Invocation {
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: usize,
    pub(crate) arguments: Vec<Argument>,
}

/// Work on the CPU device calls this before it touches a range, and stops at an error.
pub(crate) type Declare<'a> = &'a dyn Fn(Range<usize>, Access) -> Result<()>;

pub(crate) type HostKernel = Arc<dyn Fn(&Invocation, Declare<'_>) -> Result<()> + Send + Sync>;

/// Neither running it nor dropping it unwinds.
pub(crate) type Callback = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
pub(crate) enum Code {
    Gpu(usize),
    Cpu { name: Arc<str>, body: HostKernel },
}

/// A kernel and what it accepts.
#[derive(Clone)]
pub(crate) struct Function {
    pub(crate) code: Code,
    pub(crate) max_threads: u32,
    pub(crate) max_shared_bytes: usize,
    /// `None` where the backend can't tell.
    pub(crate) parameter_sizes: Option<Vec<usize>>,
}

pub(crate) trait Backend: Send + Sync {
    fn info(&self) -> &DeviceInfo;
    fn free_memory(&self) -> Result<usize>;
    /// Waits for all work on the device, that of other libraries too.
    fn synchronize(&self) -> Result<()>;

    /// Ends a wait of the user's: completes the frees so far, and returns any race that they showed.
    fn finish_frees(&self) -> Result<()>;

    /// How many urgent streams exist. It is kept here since all devices of one GPU share its link.
    fn urgent_streams(&self) -> &AtomicUsize;

    fn create_stream(&self, name: &str, traits: StreamTraits) -> Result<StreamHandle>;
    /// The stream that other libraries on this thread mean by the legacy one.
    fn current_legacy_stream(&self) -> StreamHandle {
        StreamHandle::LEGACY
    }
    /// Describes a stream that somebody else made, if it is on this device.
    ///
    /// # Safety
    /// The handle is live.
    unsafe fn inspect_stream(&self, stream: StreamHandle) -> Result<StreamTraits>;
    /// Returns at once; queued work still runs.
    fn destroy_stream(&self, stream: StreamHandle);
    fn synchronize_stream(&self, stream: StreamHandle) -> Result<()>;
    fn query_stream(&self, stream: StreamHandle) -> Result<bool>;
    /// Whether work on the stream would go into a graph, or spoil one.
    fn is_captured(&self, _stream: StreamHandle) -> bool {
        false
    }
    fn wait_event(&self, stream: StreamHandle, event: EventHandle) -> Result<()>;
    /// The callback is dropped without running if the device is lost first.
    fn add_callback(&self, stream: StreamHandle, callback: Callback) -> Result<()>;

    fn create_event(&self, timed: bool) -> Result<EventHandle>;
    fn destroy_event(&self, event: EventHandle);
    /// Waits that were queued earlier keep the event's earlier meaning.
    fn record_event(&self, event: EventHandle, stream: StreamHandle) -> Result<()>;
    /// Records an event after all work on the device, that of other libraries too, if it can.
    fn record_after_all(&self, _event: EventHandle) -> Result<bool> {
        Ok(false)
    }
    fn query_event(&self, event: EventHandle) -> Result<bool>;
    /// A query for housekeeping, which no work depends on. It may say no of an event that is complete.
    fn peek_event(&self, event: EventHandle) -> Result<bool> {
        self.query_event(event)
    }
    fn synchronize_event(&self, event: EventHandle) -> Result<()>;
    /// Between two timed events that are complete; zero if `end` came first.
    fn elapsed(&self, start: EventHandle, end: EventHandle) -> Result<Duration>;

    /// Uninitialised memory, aligned to 256 bytes and ready on every stream. `bytes` is not zero.
    fn allocate(&self, bytes: usize) -> Result<usize>;
    /// Says that an allocation was dropped just now, and will be freed after these events.
    fn retire(&self, _address: usize, _after: &mut dyn Iterator<Item = EventHandle>) {}
    /// # Safety
    /// These are the address and size of a live allocation, and all work on it has ended.
    unsafe fn free(&self, address: usize, bytes: usize);
    /// Whether `free` waits for the whole device.
    fn free_stalls(&self) -> bool;
    /// Whether this may be an address in the device's memory.
    fn may_hold(&self, address: usize) -> bool;
    /// Gives idle device memory back.
    fn trim(&self) -> Result<()>;

    /// # Safety
    /// The range allows `access`, and stays mapped until it is unregistered.
    unsafe fn register(&self, address: usize, bytes: usize, access: Access) -> Result<()>;
    /// May wait for the whole device.
    fn unregister(&self, address: usize);
    /// Knows only what was registered here, and is quick. `bytes` is not zero.
    fn own_host_kind(&self, address: usize, bytes: usize) -> HostKind;
    /// Knows what other libraries have pinned too.
    fn host_kind(&self, address: usize, bytes: usize) -> HostKind {
        self.own_host_kind(address, bytes)
    }
    /// Whether it lies within one pinned range, even one that a fork has left unfit for direct copies.
    fn is_registered(&self, address: usize, bytes: usize) -> bool {
        self.host_kind(address, bytes) == HostKind::Pinned
    }

    /// Copies a block that is not empty, converts nothing and is [pitched](Block::is_pitched).
    ///
    /// # Safety
    /// Both sides are valid, no byte of the destination is in the block twice, and nothing conflicts
    /// with the copy until it has ended. That holds for pageable memory too.
    unsafe fn copy(&self, direction: Direction, block: &Block, stream: StreamHandle) -> Result<()>;
    /// Whether it has the kernels for `repack` and `copy_runs`.
    fn can_repack(&self) -> bool;
    /// Copies or converts any block that is not empty with a kernel, whose threads follow the block's order.
    /// Returns false, with nothing queued, if it can't reach a side in host memory.
    ///
    /// # Safety
    /// As for `copy`.
    unsafe fn repack(
        &self,
        direction: Direction,
        block: &Block,
        stream: StreamHandle,
    ) -> Result<bool>;
    /// Copies many runs within the device with a kernel, in far fewer calls than there are runs.
    ///
    /// # Safety
    /// As for `copy`, of all runs together.
    unsafe fn copy_runs(&self, runs: &[Run], stream: StreamHandle) -> Result<()>;
    /// # Safety
    /// As for `copy`.
    unsafe fn fill(
        &self,
        address: usize,
        bytes: usize,
        pattern: Pattern,
        stream: StreamHandle,
    ) -> Result<()>;

    /// # Safety
    /// `image` is PTX that ends in a NUL, or a cubin that is not cut short: the driver takes no length.
    unsafe fn load_module(&self, image: &[u8]) -> Result<ModuleHandle>;
    /// No kernel of the module may be queued or running.
    fn unload_module(&self, module: ModuleHandle);
    fn function(&self, module: ModuleHandle, name: &CStr) -> Result<Option<Function>>;
    /// # Safety
    /// The arguments suit the kernel, and nothing conflicts with its accesses until it has ended.
    unsafe fn launch(
        &self,
        code: &Code,
        invocation: Invocation,
        stream: StreamHandle,
    ) -> Result<()>;
}

pub(crate) fn check_same_device(
    ours: &SharedBackend,
    theirs: &SharedBackend,
    what: &'static str,
) -> Result<()> {
    if Arc::ptr_eq(ours, theirs) { Ok(()) } else { Err(Error::WrongDevice { what }) }
}

/// What the CPU device says to GPU code of any form.
pub(crate) const NEEDS_GPU: Error = Error::Unsupported {
    what: "running CUDA code",
    remedy: "the CPU device runs the built-in kernels and Rust closures, so choose a GPU",
};
