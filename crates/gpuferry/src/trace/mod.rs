//! Says where the time went: records what a device does, draws it, and names what to change first.
//!
//! ```
//! let gpu = gpuferry::Device::auto()?;
//! let recording = gpu.start_trace("round trip")?;
//! let stream = gpu.stream()?;
//! stream.download(&stream.upload(&vec![1u8; 8 << 20])?)?;
//! let trace = recording.finish()?;
//! println!("{trace}");
//! assert!(trace.verdict().upload_share > 0.0);
//! # Ok::<(), gpuferry::Error>(())
//! ```
//!
//! A [`Report`] saves traces as JSON for Perfetto, or as a page. With `GPUFERRY_TRACE=file`, any
//! program writes one when it exits.
#![forbid(unsafe_code)]

mod file;
mod lanes;
mod link;
pub(crate) mod record;
mod report;
#[cfg(test)]
mod sketch;
mod span;
mod times;
mod variable;
mod verdict;
mod view;
pub(crate) mod words;

use std::time::Duration;

pub use self::link::Link;
pub(crate) use self::link::LinkTimes;
pub use self::record::Recording;
pub use self::report::{Curve, Report};
pub use self::span::{MemoryKind, Span, SpanKind};
pub(crate) use self::variable::VARIABLE;
pub use self::variable::path_from_env;
pub use self::verdict::{Cause, Verdict};
pub use self::view::Timeline;
use crate::info::DeviceKind;

/// The name of a run whose chunks are frames, which the user cuts.
pub(crate) const FRAMES: &str = "frames";

/// What one device did during a [`Recording`]. It displays as its timeline and its verdict.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Trace {
    /// The recording's name.
    pub name: String,
    /// What it ran on.
    pub machine: Machine,
    /// In the order of their starts, the first of which is at zero.
    pub spans: Vec<Span>,
    /// How many spans are missing: the oldest ones beyond the limit, and any whose work had not ended.
    pub dropped: usize,
    /// The time that recording these spans took from the program's threads.
    pub overhead: Duration,
}

/// What a verdict has to know about a device and its host.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Machine {
    /// The device's name.
    pub device_name: String,
    /// GPU or CPU.
    pub device_kind: DeviceKind,
    /// As in [`DeviceInfo`](crate::DeviceInfo).
    pub copy_engines: usize,
    /// The threads that copy for one staged transfer.
    pub workers: usize,
    /// The cores that the process may use.
    pub cores: usize,
    /// As measured before the process's first recording on it.
    pub link: Link,
    /// Whether the spans are a program's own CUDA calls, so that advice has to be in CUDA's terms.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) interposed: bool,
}

impl Trace {
    /// From the first span's start to the last one's end.
    pub fn elapsed(&self) -> Duration {
        self.extent().map_or(Duration::ZERO, |(start, end)| end.saturating_sub(start))
    }

    fn extent(&self) -> Option<(Duration, Duration)> {
        let start = self.spans.iter().map(|span| span.start).min()?;
        Some((start, self.spans.iter().map(|span| span.end).max()?))
    }
}
