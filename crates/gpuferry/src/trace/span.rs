//! One stretch of work or waiting.

use std::cmp::Reverse;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::backend::StreamKind;
use crate::route::Route;

/// What a [`Span`] stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum SpanKind {
    /// A thread is in a pipeline's run.
    Pipeline,
    /// A thread is in your code: a pipeline's closure, or [`trace_call`](crate::Device::trace_call)'s.
    Closure,
    /// A thread is in a blocking copy, or waits for a stream, an event or the device.
    #[default]
    HostWait,
    /// A thread obtains pinned memory.
    Pinning,
    /// Workers copy your memory into a pinned slot.
    HostCopyUp,
    /// Workers copy a pinned slot into your memory.
    HostCopyDown,
    /// A stream has work queued, which waits for another stream or another library's work.
    StreamWait,
    /// A kernel runs, or whatever another library has queued for a chunk or in `with_raw`.
    Kernel,
    /// The device fills its memory.
    Fill,
    /// The device copies or repacks within its memory.
    DeviceCopy,
    /// Bytes cross the link to the device.
    Upload,
    /// Bytes cross the link to the host.
    Download,
}

impl SpanKind {
    /// Whether it keeps the device busy with something other than the link.
    pub(super) fn computes(self) -> bool {
        matches!(self, Self::Kernel | Self::Fill | Self::DeviceCopy)
    }

    pub(super) fn crosses_link(self) -> bool {
        matches!(self, Self::Upload | Self::Download)
    }

    pub(super) fn is_host_copy(self) -> bool {
        matches!(self, Self::HostCopyUp | Self::HostCopyDown)
    }

    /// Whether the device or the workers are busy with it.
    pub(super) fn is_work(self) -> bool {
        self.computes() || self.crosses_link() || self.is_host_copy()
    }

    pub(super) fn is_on_thread(self) -> bool {
        matches!(self, Self::Pipeline | Self::Closure | Self::HostWait | Self::Pinning)
    }
}

/// Its name in a saved trace, such as `host-wait`.
impl fmt::Display for SpanKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The kind of your host memory in a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum MemoryKind {
    /// The device can reach it.
    Pinned,
    /// It is pageable, wholly or in part.
    Ordinary,
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One stretch of work or waiting. The device's times come from events, and are on the host's clock.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Span {
    /// What happened.
    pub kind: SpanKind,
    /// A kernel's name, or the operation's.
    pub name: Arc<str>,
    /// From the trace's start.
    pub start: Duration,
    /// Likewise.
    pub end: Duration,
    /// The name of the stream that it was for.
    pub stream: Option<Arc<str>>,
    /// The name of the thread, if it is a thread's time.
    pub thread: Option<Arc<str>>,
    /// What it moved or filled.
    pub bytes: usize,
    /// The part of `bytes` that was the padding of a [`PitchedBuffer`](crate::PitchedBuffer).
    pub padding_bytes: usize,
    /// The route of the copy that it belongs to.
    pub route: Option<Route>,
    /// That copy's host memory.
    pub memory: Option<MemoryKind>,
    /// The pipeline's chunk that it belongs to.
    pub chunk: Option<usize>,
    pub(crate) stream_kind: Option<StreamKind>,
    /// The useful bytes in each row, if there are gaps or padding between them.
    pub(crate) row_bytes: Option<usize>,
    /// The bytes of the whole copy, of which staging moves a slice at a time.
    pub(crate) copy_bytes: usize,
    /// Whether a thread waits for that copy from start to end.
    pub(crate) blocking: bool,
    /// Tells the runs of pipelines apart.
    pub(crate) run: Option<u64>,
    /// The most chunks that its run may have on the device at once.
    pub(crate) depth: Option<usize>,
}

impl Span {
    /// Its length.
    pub fn duration(&self) -> Duration {
        self.end.saturating_sub(self.start)
    }

    /// By start, and one that holds another before that.
    pub(super) fn order(&self) -> (Duration, Reverse<Duration>, u8) {
        (self.start, Reverse(self.end), self.kind as u8)
    }
}
