//! Asynchronous copies that need no scope: of memory that is handed over, or within the device.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use super::Stream;
use super::future::{CopyFuture, watch};
use crate::backend::callback;
use crate::error::{Error, HandoverError, Result};
use crate::memory::StableBox;
use crate::order::Fence;
use crate::route::CopyReport;
use crate::trace::record::StreamTag;
use crate::transfer::engine::Engine;
use crate::transfer::{Destination, Source};

/// A copy that holds its host buffer, and gives it back at its end. Any thread may poll, wait
/// or await.
///
/// Dropping this doesn't wait: the copy goes on. Once it has ended, the buffer is dropped by the
/// next `synchronize`, scope, `trim` or pinned allocation. Forgetting this leaks the buffer.
#[must_use = "`wait` gives the buffer back"]
pub struct PendingCopy<B> {
    buffer: StableBox<B>,
    /// `None` if the copy ended within the call.
    fence: Option<Fence>,
    report: CopyReport,
    tag: StreamTag,
    engine: Arc<Engine>,
}

impl Stream {
    /// Takes a host buffer and queues its upload. The lengths must be equal.
    ///
    /// With pinned memory it returns at once, even on a busy stream. With pageable memory it blocks
    /// as [`copy`](Self::copy) does, and the result is complete. Either way it keeps its place in the
    /// stream. [`copy_async`](Self::copy_async) gives that up, and never blocks.
    ///
    /// ```
    /// # let gpu = gpuferry::Device::auto()?;
    /// let stream = gpu.stream()?;
    /// let mut on_gpu = gpu.zeros(3)?;
    /// let upload = stream.start_upload(gpu.pinned_from(&[1, 2, 3])?, &mut on_gpu)?;
    /// let download = stream.start_download(&on_gpu, gpu.pinned_zeros(3)?)?;
    /// let result = std::thread::spawn(move || download.wait()).join().unwrap()?;
    /// assert_eq!(*result, *upload.wait()?);
    /// # Ok::<(), gpuferry::Error>(())
    /// ```
    #[track_caller]
    pub fn start_upload<'a, T: Pod, B: AsRef<[T]> + Send + 'static>(
        &self,
        source: B,
        mut destination: impl Destination<'a, T>,
    ) -> Result<PendingCopy<B>, HandoverError<B>> {
        let _origin = self.attribute();
        self.hand_over(source, |source| {
            let source = source.as_ref();
            let transfer =
                self.plan(&source.endpoint()?, &Destination::endpoint(&mut destination)?)?;
            // SAFETY: `hand_over` keeps the borrow of the buffer up until the fence has ended.
            unsafe { transfer.start(&self.queue) }
        })
    }

    /// Takes a host buffer and queues a download into it. See [`start_upload`](Self::start_upload).
    #[track_caller]
    pub fn start_download<'a, T: Pod, B: AsMut<[T]> + Send + 'static>(
        &self,
        source: impl Source<'a, T>,
        destination: B,
    ) -> Result<PendingCopy<B>, HandoverError<B>> {
        let _origin = self.attribute();
        self.hand_over(destination, |destination| {
            let mut destination = destination.as_mut();
            let transfer =
                self.plan(&source.endpoint()?, &Destination::endpoint(&mut destination)?)?;
            // SAFETY: as in `start_upload`.
            unsafe { transfer.start(&self.queue) }
        })
    }

    /// Queues a copy within the device, of any layout, and returns at once. Later uses of both sides
    /// come after it, as after a launch.
    #[track_caller]
    pub fn queue_copy<'a, T: Pod>(
        &self,
        source: impl Source<'a, T>,
        mut destination: impl Destination<'a, T>,
    ) -> Result<CopyReport> {
        let _origin = self.attribute();
        let (source, destination) = (source.endpoint()?, destination.endpoint()?);
        if !(source.on_device && destination.on_device) {
            let problem = "a side is host memory; use start_upload, start_download or a scope";
            return Err(Error::invalid("queue_copy", problem));
        }
        // SAFETY: there is no host memory in it.
        unsafe { self.plan(&source, &destination)?.start(&self.queue) }.map(|(report, _)| report)
    }

    /// Nothing touches, moves or drops the buffer from `start`'s return until its fence has ended.
    fn hand_over<B: Send + 'static>(
        &self,
        buffer: B,
        start: impl FnOnce(&mut B) -> Result<(CopyReport, Option<Fence>)>,
    ) -> Result<PendingCopy<B>, HandoverError<B>> {
        let (pool, buffer) = (&self.device.shared.memory, StableBox::new(buffer));
        pool.release_unused();
        match buffer.with(start) {
            Ok((report, fence)) => {
                if let Some(fence) = &fence {
                    pool.keep(vec![fence.clone()], buffer.clone());
                }
                let (tag, engine) = (self.tag.clone(), self.device.shared.engine.clone());
                Ok(PendingCopy { buffer, fence, report, tag, engine })
            }
            Err(error) => Err(HandoverError { error, buffer: Some(buffer.take()) }),
        }
    }
}

impl<B> PendingCopy<B> {
    /// Whether the copy has ended. It doesn't wait.
    pub fn is_complete(&self) -> Result<bool> {
        callback::forbid()?;
        self.fence.as_ref().map_or(Ok(true), Fence::query)
    }

    /// Waits for the copy, and for no later work, and gives the buffer back.
    pub fn wait(self) -> Result<B, HandoverError<B>> {
        let _waiting = self.tag.time_wait("pending copy");
        match self
            .fence
            .as_ref()
            .map_or(Ok(()), |fence| callback::forbid().and_then(|()| fence.wait()))
        {
            Ok(()) => Ok(self.buffer.take()),
            Err(error) => Err(HandoverError {
                buffer: error.is_device_lost().then(|| self.buffer.take()),
                error,
            }),
        }
    }

    /// The route that the copy takes.
    pub fn report(&self) -> CopyReport {
        self.report
    }
}

impl<B> IntoFuture for PendingCopy<B> {
    type Output = Result<B, HandoverError<B>>;
    type IntoFuture = CopyFuture<B>;

    fn into_future(self) -> CopyFuture<B> {
        let Self { buffer, fence, report, tag, engine } = self;
        let job = watch(&engine, fence.as_ref());
        CopyFuture { operands: Some(buffer), job, fence, report, tag, finish: None }
    }
}

impl<B> fmt::Debug for PendingCopy<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PendingCopy").field(&self.report).finish()
    }
}
