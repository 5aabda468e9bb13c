//! The one error type.
#![forbid(unsafe_code)]

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::race::Race;

/// The result of a gpuferry call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Each message gives the numbers and the remedy.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
pub enum Error {
    /// The driver is missing or too old, or it sees no GPU.
    #[error("no usable GPU: {reason}")]
    #[non_exhaustive]
    NoGpu { reason: String },

    /// There are GPUs, but none with this ordinal.
    #[error(
        "there is no GPU {ordinal}: {count} visible, numbered from 0; choose one of them, or check CUDA_VISIBLE_DEVICES"
    )]
    #[non_exhaustive]
    NoSuchDevice { ordinal: usize, count: usize },

    /// An argument or a setting is out of range.
    #[error("{what}: {problem}")]
    #[non_exhaustive]
    InvalidArgument { what: &'static str, problem: String },

    /// Two operands that must be equally long are not. Nothing was written.
    #[error(
        "a source has {source_len} elements but its destination has {destination_len}; slice the longer one"
    )]
    #[non_exhaustive]
    LengthMismatch { source_len: usize, destination_len: usize },

    /// Both sides of a copy have a shape, and the shapes differ. Nothing was written.
    #[error(
        "a source has shape {source_shape:?} but its destination has {destination_shape:?}; crop or transpose one of them"
    )]
    #[non_exhaustive]
    ShapeMismatch { source_shape: Vec<usize>, destination_shape: Vec<usize> },

    /// A layout contradicts itself, its memory or its use. Nothing was written.
    #[error("layout: {problem}")]
    #[non_exhaustive]
    InvalidLayout { problem: String },

    /// A range does not lie within its buffer.
    #[error("the range {start}..{end} does not fit {len} elements; it needs start <= end <= {len}")]
    #[non_exhaustive]
    OutOfBounds { start: usize, end: usize, len: usize },

    /// An index names no row of its table. Nothing was written. `index` is text, as it may be of any type.
    #[error(
        "index {index}, at position {position}, is out of range for a table of {table_rows} rows; use indices of at least -{table_rows} and below {table_rows}"
    )]
    #[non_exhaustive]
    RowIndexOutOfRange { index: String, position: usize, table_rows: usize },

    /// Something from one device was used on another.
    #[error("this {what} belongs to another device; create it on the device that uses it")]
    #[non_exhaustive]
    WrongDevice { what: &'static str },

    /// A per-thread default stream was used from another thread.
    #[error(
        "this per-thread default stream belongs to another thread; get this thread's own, or share a stream from Device::stream"
    )]
    #[non_exhaustive]
    WrongThread {},

    /// A call was made from a host callback, or from a closure kernel.
    #[error(
        "gpuferry can't be called from a stream's callback or from a kernel; make the call before or after"
    )]
    #[non_exhaustive]
    InCallback {},

    /// A forked child used a device, or the driver, that its parent had opened.
    #[error(
        "the device was opened before this process was forked; spawn a new program instead, or move the data in the parent"
    )]
    #[non_exhaustive]
    Forked {},

    /// Another library is capturing a graph on this stream, or on one that it takes turns with.
    #[error(
        "a graph capture involves this stream; wait for the capture's end, or use a stream from Device::stream"
    )]
    #[non_exhaustive]
    StreamCaptured {},

    /// The device has too little free memory.
    #[error(
        "the device can't allocate {requested} bytes, with {free} free; drop other buffers, or move the data in chunks with a Pipeline"
    )]
    #[non_exhaustive]
    OutOfDeviceMemory { requested: usize, free: usize },

    /// The host has too little free memory.
    #[error("the host can't allocate {requested} bytes; work on smaller parts")]
    #[non_exhaustive]
    OutOfHostMemory { requested: usize },

    /// A pinned buffer would exceed the budget for pinned memory.
    #[error(
        "can't pin {requested} more bytes: {in_use} are in use of the {limit} that the budget leaves for buffers; drop pinned buffers, raise the pinned budget, or use pageable memory"
    )]
    #[non_exhaustive]
    PinnedBudgetExceeded { requested: usize, in_use: usize, limit: usize },

    /// The driver or the system would not pin memory.
    #[error(
        "pinning {requested} bytes was refused ({reason}); use pageable memory, which needs little or none"
    )]
    #[non_exhaustive]
    PinningRefused { requested: usize, reason: String },

    /// A part of the memory to register is pinned already.
    #[error(
        "the {bytes} bytes at {address:#x} overlap memory that is pinned already; register a range that lies inside or outside that memory, or copy without registering"
    )]
    #[non_exhaustive]
    PinnedOverlap { address: usize, bytes: usize },

    /// One row of a pipeline's operands exceeds its device-memory budget.
    #[error(
        "a chunk needs {needed} bytes of device memory but the budget is {budget}; raise the budget, or use shorter chunks or rows"
    )]
    #[non_exhaustive]
    ChunkTooLarge { needed: usize, budget: usize },

    /// This device can't do what was asked.
    #[error("{what} is not possible on this device; {remedy}")]
    #[non_exhaustive]
    Unsupported { what: &'static str, remedy: &'static str },

    /// NVRTC, which compiles CUDA source, could not be loaded.
    #[error(
        "can't compile CUDA source without NVRTC ({reason}); install the CUDA toolkit, set GPUFERRY_NVRTC to the path of libnvrtc.so, or load PTX instead"
    )]
    #[non_exhaustive]
    NoCompiler { reason: String },

    /// CUDA source did not compile, or PTX or a cubin did not load.
    #[error("{what}:\n{log}")]
    #[non_exhaustive]
    Compile { what: String, log: String },

    /// A module has no kernel of this name.
    #[error("the module has no kernel `{name}`; it has [{}]", .available.join(", "))]
    #[non_exhaustive]
    NoSuchKernel { name: String, available: Vec<String> },

    /// A kernel faulted or the device failed. It takes no more work.
    #[error("the device is lost: {cause}; {remedy}")]
    #[non_exhaustive]
    DeviceLost { cause: String, remedy: &'static str },

    /// The race checker found two unordered accesses. The device takes no more work.
    #[error("{0}")]
    Race(Arc<Race>),

    /// A host callback panicked. The stream went on.
    #[error(
        "a callback on `{stream}` panicked ({message}); mend it, as the stream's later work ran regardless"
    )]
    #[non_exhaustive]
    CallbackPanicked { stream: String, message: String },

    /// A driver call failed for a reason that has no variant of its own.
    #[error("{call} failed with code {code}: {description}")]
    #[non_exhaustive]
    Driver { call: &'static str, code: i32, description: String },

    /// A thread that the device can't do without failed to start.
    #[error(
        "can't start a thread ({reason}); raise the process's thread limit or its memory limit, or use fewer streams"
    )]
    #[non_exhaustive]
    NoThread { reason: String },

    /// A file could not be written.
    #[error("can't write {}: {error}{}", .path.display(), remedy_for_writing(.error))]
    #[non_exhaustive]
    Io { path: PathBuf, error: Arc<std::io::Error> },

    /// A file could not be opened or read.
    #[error("can't read {}: {error}; {}", .path.display(), remedy_for(.error))]
    #[non_exhaustive]
    Unreadable { path: PathBuf, error: Arc<std::io::Error> },

    /// A model's file is damaged, is of another format, or changed while it was read.
    #[error("{}: {}{problem}", .path.display(), about(.tensor.as_deref()))]
    #[non_exhaustive]
    InvalidModelFile { path: Box<Path>, tensor: Option<Box<str>>, problem: Box<str> },

    /// A model has no tensor of this name.
    #[error("{} has no tensor {}; {hint}", .path.display(), quoted(.name))]
    #[non_exhaustive]
    MissingTensor { path: Box<Path>, name: Box<str>, hint: Box<str> },

    /// A file is no trace that this version can read.
    #[error("{problem}")]
    #[non_exhaustive]
    InvalidTrace { problem: String },

    /// The caller's own error, passed through a scope or a pipeline. See [`Error::user`].
    #[error(transparent)]
    User(Arc<dyn std::error::Error + Send + Sync>),
}

/// Shows the message, since this is what `unwrap` and a `main` that returns an error print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error {
    /// Wraps an error of your own, to return it from a closure that gpuferry calls.
    pub fn user(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::User(error.into().into())
    }

    pub(crate) fn invalid(what: &'static str, problem: impl Into<String>) -> Self {
        Self::InvalidArgument { what, problem: problem.into() }
    }

    pub(crate) fn unreadable(path: &Path, error: std::io::Error) -> Self {
        Self::Unreadable { path: path.into(), error: Arc::new(error) }
    }

    pub(crate) fn unwritable(path: &Path, error: std::io::Error) -> Self {
        Self::Io { path: path.into(), error: Arc::new(error) }
    }

    pub(crate) fn in_file(path: &Path, tensor: Option<&str>, problem: impl Into<Box<str>>) -> Self {
        Self::InvalidModelFile {
            path: path.into(),
            tensor: tensor.map(Box::from),
            problem: problem.into(),
        }
    }

    /// A lost device runs nothing more, so this error also proves that its work has ended. Nor does
    /// a parent's work touch a forked child's memory.
    pub(crate) fn is_device_lost(&self) -> bool {
        matches!(self, Self::DeviceLost { .. } | Self::Race(_) | Self::Forked {})
    }
}

/// An [`Error`] from a call that took a buffer, with that buffer. `?` turns it into the error alone.
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct HandoverError<B> {
    pub(crate) error: Error,
    pub(crate) buffer: Option<B>,
}

impl<B> HandoverError<B> {
    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The error and the buffer. The buffer is withheld only if its copy may still be running,
    /// as after a wait in a stream's callback.
    pub fn into_parts(self) -> (Error, Option<B>) {
        (self.error, self.buffer)
    }
}

impl<B> From<HandoverError<B>> for Error {
    fn from(failure: HandoverError<B>) -> Self {
        failure.error
    }
}

impl<B> fmt::Debug for HandoverError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

/// Text from a file as a message shows it: short, and without control characters.
pub(crate) fn quoted(text: &str) -> String {
    const MOST_SHOWN: usize = 200;
    match text.char_indices().nth(MOST_SHOWN) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

fn remedy_for(error: &std::io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EMFILE) => {
            "each shard of a model stays open, so raise the limit with `ulimit -n`"
        }
        _ => "check its name, its permissions and its disk",
    }
}

/// Our own refusals bring their remedy.
fn remedy_for_writing(error: &std::io::Error) -> &'static str {
    error.raw_os_error().map_or("", |_| "; check its folder and its disk")
}

fn about(tensor: Option<&str>) -> String {
    tensor.map(|name| format!("tensor {}: ", quoted(name))).unwrap_or_default()
}

pub(crate) fn check_lengths(source_len: usize, destination_len: usize) -> Result<()> {
    if source_len == destination_len {
        return Ok(());
    }
    Err(Error::LengthMismatch { source_len, destination_len })
}

/// The size of `len` elements, if a Rust allocation could have it.
pub(crate) fn byte_size<T>(len: usize) -> Result<usize> {
    std::alloc::Layout::array::<T>(len).map(|layout| layout.size()).map_err(|_| {
        let size = size_of::<T>();
        Error::invalid(
            "length",
            format!("{len} elements of {size} bytes exceed the address space; ask for fewer"),
        )
    })
}
