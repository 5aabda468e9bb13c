//! Streams, and the calls that put copies on them.

mod asynchronous;
mod batch;
mod builder;
mod callback;
mod event;
mod future;
mod kinds;
mod pending;
mod raw;
mod scope;
mod shared_memory;

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

pub use self::batch::Batch;
pub use self::builder::{Priority, StreamBuilder};
pub use self::event::Event;
pub use self::future::{CopyFuture, EventFuture};
pub use self::kinds::PerThreadStream;
pub use self::pending::PendingCopy;
pub use self::raw::RawAccess;
pub use self::scope::Scope;
use crate::backend::StreamKind;
use crate::backend::origin::{Origin, OriginGuard};
use crate::device::Device;
use crate::error::{Error, Result, byte_size};
use crate::host::pages;
use crate::memory::{DeviceBuffer, DeviceViewMut};
use crate::order::{Queue, Urgency};
use crate::route::{CopyReport, RouteChoice};
use crate::trace::record::StreamTag;
use crate::transfer::{self, Destination, Endpoint, Source, Transfer};

/// A queue of work on a device. Its operations run in order; those of different streams overlap.
///
/// Where two streams use the same device memory and one of them writes, the later call waits for
/// the earlier one by itself. Dropping a stream doesn't wait; its work still runs.
pub struct Stream {
    pub(crate) queue: Arc<Queue>,
    device: Device,
    pub(crate) tag: StreamTag,
    route: RouteChoice,
}

impl Stream {
    pub(crate) fn on(device: &Device, queue: Arc<Queue>, name: &str, route: RouteChoice) -> Self {
        Self { tag: device.tag(name, &queue), queue, device: device.clone(), route }
    }

    /// What reports call this stream. See [`StreamBuilder::name`].
    pub fn name(&self) -> &str {
        &self.tag.name
    }

    /// How it is ordered against the legacy default stream.
    pub fn kind(&self) -> StreamKind {
        self.tag.kind
    }

    /// Its kernels' priority, where lower is more urgent. `None` if the device has no priorities.
    pub fn priority(&self) -> Option<i32> {
        self.device.info().priority_range.as_ref().map(|_| self.queue.traits().priority)
    }

    /// Whether its copies overtake those of other streams. See [`Priority`].
    pub fn is_urgent(&self) -> bool {
        self.queue.urgency() == Urgency::Urgent
    }

    /// The device that this stream runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Copies host memory into a new device buffer, in row-major order if it has a shape. On return
    /// the bytes have arrived and every stream sees them. It doesn't wait for this stream's earlier work.
    #[track_caller]
    pub fn upload<'a, T: Pod>(&self, source: impl Source<'a, T>) -> Result<DeviceBuffer<T>> {
        let (source, _origin) = (source.endpoint()?, self.attribute());
        self.queue.enter()?;
        if source.on_device {
            let problem = "the source is device memory; allocate a buffer, and copy to it";
            return Err(Error::invalid("upload", problem));
        }
        let mut buffer = DeviceBuffer::unwritten(&self.device.shared.memory, source.len)?;
        let idle = self.device.shared.spare_queues.lease()?;
        self.plan(&source, &Destination::<T>::endpoint(&mut &mut buffer)?)?.run(&idle)?;
        Ok(buffer)
    }

    /// Copies device memory into a new `Vec`, in row-major order if it has a shape, after this
    /// stream's earlier work.
    #[track_caller]
    pub fn download<'a, T: Pod>(&self, source: impl Source<'a, T>) -> Result<Vec<T>> {
        let (source, _origin) = (source.endpoint()?, self.attribute());
        let (len, mut values) = (source.len, unwritten_vec::<T>(source.len)?);
        let destination = Endpoint::writing(&mut values.spare_capacity_mut()[..len]);
        self.plan(&source, &destination)?.into_fresh_pages().run(&self.queue)?;
        // SAFETY: the copy has written `len` elements, and any bytes are a valid `T`.
        unsafe { values.set_len(len) };
        Ok(values)
    }

    /// Copies to, from or within the device, after this stream's earlier work. On return the bytes
    /// have arrived and every stream sees them.
    ///
    /// The lengths must be equal. For a copy that returns at once, see [`copy_async`](Self::copy_async),
    /// [`scope`](Self::scope) and [`start_upload`](Self::start_upload).
    #[track_caller]
    pub fn copy<'a, T: Pod>(
        &self,
        source: impl Source<'a, T>,
        mut destination: impl Destination<'a, T>,
    ) -> Result<CopyReport> {
        let _origin = self.attribute();
        self.run(&source.endpoint()?, &destination.endpoint()?)
    }

    /// It is the same code for every type, so it is likelier to be in a cache.
    #[inline(never)]
    fn run(&self, source: &Endpoint<'_>, destination: &Endpoint<'_>) -> Result<CopyReport> {
        self.plan(source, destination)?.run(&self.queue)
    }

    /// Queues setting every element to `value`, and returns at once.
    #[track_caller]
    pub fn fill<'a, T: Pod>(
        &self,
        destination: impl Into<DeviceViewMut<'a, T>>,
        value: T,
    ) -> Result<()> {
        let _origin = self.attribute();
        transfer::fill(&self.queue, &self.tag, destination.into(), value)
    }

    /// Waits for everything that is queued on this stream.
    pub fn synchronize(&self) -> Result<()> {
        let waiting = self.tag.time_wait("synchronize");
        self.queue.synchronize()?;
        drop(waiting);
        self.device.after_wait()?;
        self.report_callback_panic()
    }

    /// Whether everything that is queued on this stream has ended. It doesn't wait.
    pub fn is_idle(&self) -> Result<bool> {
        self.queue.backend().query_stream(self.queue.enter()?)
    }

    /// Attributes what this thread queues to the calling line, and to this stream.
    #[track_caller]
    pub(crate) fn attribute(&self) -> OriginGuard {
        Origin::caller(Some(self.queue.key())).attribute()
    }

    #[inline]
    fn plan<'a>(
        &'a self,
        source: &Endpoint<'a>,
        destination: &Endpoint<'a>,
    ) -> Result<Transfer<'a>> {
        let resources = self.device.resources(&self.tag);
        Transfer::plan(source, destination, self.route, self.queue.urgency(), resources)
    }
}

/// An empty `Vec` with room for `len` elements, on huge pages where the system grants them.
fn unwritten_vec<T>(len: usize) -> Result<Vec<T>> {
    let (bytes, mut values) = (byte_size::<T>(len)?, Vec::<T>::new());
    values.try_reserve_exact(len).map_err(|_| Error::OutOfHostMemory { requested: bytes })?;
    pages::advise_huge(values.as_mut_ptr().cast(), bytes);
    Ok(values)
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream(`{}` on {})", self.name(), self.device.info().name)
    }
}
