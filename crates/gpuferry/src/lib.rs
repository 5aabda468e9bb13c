//! Moves pageable host memory to and from an NVIDIA GPU at the speed of the link, overlaps the
//! moves with kernels, and keeps safe code from racing a copy.
//!
//! ```
//! let gpu = gpuferry::Device::auto()?;
//! let stream = gpu.stream()?;
//! let samples = vec![1.0f32, 2.0, 3.0];
//! let on_gpu = stream.upload(&samples)?;
//! assert_eq!(stream.download(&on_gpu)?, samples);
//! # Ok::<(), gpuferry::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Open a GPU, or the CPU device | [`Device`] |
//! | Copy and wait | [`Stream::upload`], [`Stream::download`], [`Stream::copy`] |
//! | Copy any memory without waiting, and await it | [`Stream::copy_async`], [`Stream::upload_async`], [`Stream::download_async`] |
//! | Copy in stream order without waiting | [`Stream::scope`] or [`Stream::start_upload`], with a [`PinnedBuffer`] or [`Device::register`] |
//! | Copy a crop, a channel, a transpose or many pieces | [`Layout`], [`PitchedBuffer`], [`Gather`], [`Scatter`] |
//! | Convert elements, or take rows by index, on the way | [`Converted`], [`Strided::take_rows`] |
//! | Load a model from safetensors files | [`ModelFiles`], [`Stream::load`] |
//! | Save a checkpoint while the work goes on | [`Checkpoint`] |
//! | Order streams, or put one first | [`Stream::record`], [`Stream::wait_event`], [`Priority`] |
//! | Work with another CUDA library | [`Device::foreign_stream`], [`Device::foreign_buffer`], [`Stream::with_raw`], [`Batch`] |
//! | Find races in `unsafe` code | [`DeviceBuilder::check_races`] |
//! | Run a kernel | [`Device::compile`], [`Device::load_ptx`], [`Kernel::from_fn`], [`Stream::launch`] |
//! | Overlap upload, kernel and download | [`Pipeline`], or [`FramePipeline`] for an iterator |
//! | See where the time went | [`Device::start_trace`] and the module [`trace`] |
//!
//! The driver is loaded at run time, so no CUDA toolkit is needed to build or to run.

mod backend;
mod device;
mod element;
mod error;
mod host;
mod info;
#[cfg(test)]
mod injection;
mod input_file;
#[doc(hidden)]
pub mod interposition;
mod kernel;
mod layout;
#[cfg(test)]
mod made_up;
mod memory;
mod model;
mod order;
mod pipeline;
mod race;
mod route;
mod stream;
pub mod trace;
mod transfer;

/// The element types that can be copied. To derive it for a struct, depend on `bytemuck` too.
pub use bytemuck::Pod;

pub use crate::backend::StreamKind;
pub use crate::device::{Device, DeviceBuilder, DeviceSelector, MemoryStats};
pub use crate::element::{Bool, Convertible, ElementType};
pub use crate::error::{Error, HandoverError, Result};
pub use crate::host::output_file::OutputFile;
pub use crate::info::{DeviceInfo, DeviceKind, Version};
pub use crate::kernel::{
    AddKernel, Addable, CopyKernel, CudaSource, Dimensions, Kernel, KernelCall, Launch, Module,
};
pub use crate::layout::{Layout, RawArray};
pub use crate::memory::{
    DeviceBuffer, DeviceView, DeviceViewMut, PinnedBuffer, PitchedBuffer, RawRegistration,
    Registered,
};
pub use crate::model::{Checkpoint, ModelFiles, SaveFuture, StoredTensor, Structure};
pub use crate::pipeline::{Chunk, FramePipeline, Pipeline, PipelineSummary};
#[doc(hidden)]
pub use crate::pipeline::{files, tiles};
pub use crate::race::{CallSite, Race, RaceAccess};
pub use crate::route::{CopyReport, Route, RouteChoice};
pub use crate::stream::{
    Batch, CopyFuture, Event, EventFuture, PendingCopy, PerThreadStream, Priority, RawAccess,
    Scope, Stream, StreamBuilder,
};
pub use crate::transfer::{
    Converted, Destination, Gather, HostMemory, HostSlices, IndexedRows, Lent, OwnedDestination,
    OwnedSource, Scatter, Source, Strided,
};

#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/reference/layouts.md")]
struct LayoutsPage;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/models.md")]
struct ModelsPage;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/checkpoints.md")]
struct CheckpointsPage;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/tracing.md")]
struct TracingPage;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/reference/streams.md")]
struct StreamsPage;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct GuidePage;
