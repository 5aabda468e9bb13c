//! Streams, and the calls that put copies on them.

mod event;
mod scope;

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

pub use self::event::Event;
pub use self::scope::Scope;
use crate::device::Device;
use crate::error::{Error, Result, byte_size};
use crate::host::pages;
use crate::memory::{DeviceBuffer, DeviceView, DeviceViewMut};
use crate::order::Queue;
use crate::transfer::{self, CopyReport, Destination, Endpoint, RouteChoice, Source, Transfer};

/// A queue of work on a device. Its operations run in order; those of different streams overlap.
///
/// Where two streams use the same device memory and one of them writes, the later call waits for
/// the earlier one by itself. Dropping a stream doesn't wait; its work still runs.
pub struct Stream {
    pub(crate) queue: Arc<Queue>,
    device: Device,
    route: RouteChoice,
}

/// Makes a [`Stream`] with settings of your own. See [`Device::stream_builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct StreamBuilder<'a> {
    device: &'a Device,
    route: RouteChoice,
}

impl Device {
    /// Makes a stream that doesn't synchronise with CUDA's legacy default stream.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_builder().build()
    }

    /// Makes a stream with settings of your own.
    pub fn stream_builder(&self) -> StreamBuilder<'_> {
        StreamBuilder { device: self, route: RouteChoice::Auto }
    }
}

impl StreamBuilder<'_> {
    /// Forces the route of this stream's copies of ordinary memory, for comparison.
    pub fn route(mut self, route: RouteChoice) -> Self {
        self.route = route;
        self
    }

    /// Makes the stream.
    pub fn build(&self) -> Result<Stream> {
        Ok(Stream::on(self.device, Arc::new(Queue::new(&self.device.shared.backend)?), self.route))
    }
}

impl Stream {
    pub(crate) fn on(device: &Device, queue: Arc<Queue>, route: RouteChoice) -> Self {
        Self { queue, device: device.clone(), route }
    }

    /// The device that this stream runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Copies host memory into a new device buffer. On return the bytes have arrived and every
    /// stream sees them. It doesn't wait for this stream's earlier work.
    pub fn upload<T: Pod>(&self, source: &[T]) -> Result<DeviceBuffer<T>> {
        let mut buffer = DeviceBuffer::unwritten(&self.device.shared.memory, source.len())?;
        let idle = self.device.shared.spare_queues.lease()?;
        self.plan(source.endpoint(), Destination::endpoint(&mut &mut buffer))?.run(&idle)?;
        Ok(buffer)
    }

    /// Copies device memory into a new `Vec`, after this stream's earlier work.
    pub fn download<'a, T: Pod>(&self, source: impl Into<DeviceView<'a, T>>) -> Result<Vec<T>> {
        let source = source.into();
        let (len, bytes) = (source.len(), byte_size::<T>(source.len())?);
        let mut values = Vec::<T>::new();
        values.try_reserve_exact(len).map_err(|_| Error::OutOfHostMemory { requested: bytes })?;
        pages::advise_huge(values.as_mut_ptr().cast(), bytes);
        let destination = Endpoint::writing(&mut values.spare_capacity_mut()[..len]);
        self.plan(source.endpoint(), destination)?.into_fresh_pages().run(&self.queue)?;
        // SAFETY: the copy has written `len` elements, and any bytes are a valid `T`.
        unsafe { values.set_len(len) };
        Ok(values)
    }

    /// Copies to, from or within the device, after this stream's earlier work. On return the bytes
    /// have arrived and every stream sees them.
    ///
    /// The lengths must be equal. For a copy that returns at once, see [`scope`](Self::scope).
    pub fn copy<'a, T: Pod>(
        &self,
        source: impl Source<'a, T>,
        mut destination: impl Destination<'a, T>,
    ) -> Result<CopyReport> {
        self.plan(source.endpoint(), destination.endpoint())?.run(&self.queue)
    }

    /// Queues setting every element to `value`, and returns at once.
    pub fn fill<'a, T: Pod>(
        &self,
        destination: impl Into<DeviceViewMut<'a, T>>,
        value: T,
    ) -> Result<()> {
        transfer::fill(&self.queue, destination.into(), value)
    }

    /// Waits for everything that is queued on this stream.
    pub fn synchronize(&self) -> Result<()> {
        self.queue.synchronize()?;
        self.device.shared.memory.tidy();
        Ok(())
    }

    fn plan<'a>(&'a self, source: Endpoint<'a>, destination: Endpoint<'a>) -> Result<Transfer<'a>> {
        Transfer::plan(source, destination, self.route, &self.device.shared.stager)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:#x} on {})", self.queue.handle().0, self.device.info().name)
    }
}
