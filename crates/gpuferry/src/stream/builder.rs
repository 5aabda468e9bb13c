//! A new stream's settings.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Stream;
use crate::backend::StreamTraits;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::order::{Queue, Urgency};
use crate::route::RouteChoice;

/// How soon a stream's work runs when others compete.
///
/// The GPU starts the blocks of a more urgent stream's kernels first, but interrupts none. Its
/// priorities don't touch copies, so gpuferry makes the copies of any stream above `Normal`
/// overtake the others. While such a stream exists, they get preemption points and take a little longer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// The most urgent that the device has. Copies are urgent even where it has no priorities.
    High,
    /// CUDA's default, which is 0.
    #[default]
    Normal,
    /// The least urgent that the device has. On current GPUs that is the same as `Normal`.
    Low,
    /// A number in [`DeviceInfo::priority_range`](crate::DeviceInfo::priority_range). Lower is more urgent.
    Level(i32),
}

/// Makes a [`Stream`] with settings of your own. See [`Device::stream_builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct StreamBuilder<'a> {
    device: &'a Device,
    name: Option<String>,
    blocking: bool,
    priority: Priority,
    route: RouteChoice,
}

impl Device {
    /// Makes a stream that doesn't synchronise with CUDA's legacy default stream.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_builder().build()
    }

    /// Makes a stream with settings of your own.
    pub fn stream_builder(&self) -> StreamBuilder<'_> {
        StreamBuilder {
            device: self,
            name: None,
            blocking: false,
            priority: Priority::Normal,
            route: RouteChoice::Auto,
        }
    }
}

impl StreamBuilder<'_> {
    /// Sets what reports call the stream. By default it is "stream" and a number.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Makes the stream take turns with the legacy default stream, as one from `cudaStreamCreate` does.
    pub fn blocking(mut self, blocking: bool) -> Self {
        self.blocking = blocking;
        self
    }

    /// Sets the priority of the stream's kernels and copies.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// Forces the route of this stream's copies, for comparison.
    pub fn route(mut self, route: RouteChoice) -> Self {
        self.route = route;
        self
    }

    /// Makes the stream.
    pub fn build(&self) -> Result<Stream> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let traits =
            StreamTraits { blocking: self.blocking, priority: self.priority.level(self.device)? };
        let numbered = || format!("stream {}", MADE.fetch_add(1, Ordering::Relaxed) + 1);
        let name = self.name.clone().unwrap_or_else(numbered);
        let queue = Queue::new(&self.device.shared.backend, &name, traits, Urgency::of(traits))?;
        Ok(Stream::on(self.device, Arc::new(queue), &name, self.route))
    }
}

impl Priority {
    /// The driver would clamp a level silently.
    pub(crate) fn level(self, device: &Device) -> Result<i32> {
        match (self, &device.info().priority_range) {
            (Priority::High, Some(range)) => Ok(*range.start()),
            // It makes the copies urgent.
            (Priority::High, None) => Ok(-1),
            (Priority::Low, Some(range)) => Ok(*range.end()),
            (Priority::Level(level), Some(range)) if range.contains(&level) => Ok(level),
            (Priority::Level(level), Some(range)) => Err(Error::invalid(
                "priority",
                format!(
                    "{level} is out of range; use {} (most urgent) to {}",
                    range.start(),
                    range.end()
                ),
            )),
            (Priority::Level(level), None) if level != 0 => Err(Error::invalid(
                "priority",
                format!(
                    "this device has no priorities, so no level {level}; use High, Normal or Low"
                ),
            )),
            _ => Ok(0),
        }
    }
}
