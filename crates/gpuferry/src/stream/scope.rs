//! Asynchronous copies of borrowed memory.

use std::cell::RefCell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use bytemuck::Pod;

use super::Stream;
use crate::backend::Access;
use crate::device::Device;
use crate::error::Result;
use crate::memory::{Registration, bytes_of};
use crate::route::CopyReport;
use crate::trace::SpanKind;
use crate::transfer::{Destination, Lent, Source};

/// Queues copies whose host memory is borrowed for `'host`. See [`Stream::scope`].
#[derive(Clone, Copy)]
pub struct Scope<'scope, 'host> {
    stream: &'host Stream,
    /// The cell also keeps `'host` from being shortened.
    cleanup: &'scope RefCell<Cleanup<'host>>,
}

/// What a scope has to see to at its end.
#[derive(Default)]
struct Cleanup<'host> {
    /// The streams that `on` named.
    others: Vec<&'host Stream>,
    registrations: Vec<(&'host Device, Arc<Registration>)>,
}

impl Stream {
    /// Runs `body`, whose copies return at once, then waits for every stream that it used.
    ///
    /// The wait happens after an error or a panic too, so host memory that a copy borrows can't be
    /// read, changed or freed too early. Device memory is borrowed only for each call.
    ///
    /// ```
    /// # let gpu = gpuferry::Device::auto()?;
    /// let stream = gpu.stream()?;
    /// let input = gpu.pinned_from(&[1, 2, 3])?;
    /// let mut output = gpu.pinned_zeros(3)?;
    /// let mut buffer = gpu.zeros(3)?;
    /// stream.scope(|s| {
    ///     s.copy(&input, &mut buffer)?;
    ///     s.copy(&buffer, &mut output)
    /// })?;
    /// assert_eq!(*output, [1, 2, 3]);
    /// # Ok::<(), gpuferry::Error>(())
    /// ```
    pub fn scope<'host, R>(
        &'host self,
        body: impl FnOnce(Scope<'_, 'host>) -> Result<R>,
    ) -> Result<R> {
        self.queue.enter()?;
        let cleanup = RefCell::default();
        let outcome =
            catch_unwind(AssertUnwindSafe(|| body(Scope { stream: self, cleanup: &cleanup })));
        let Cleanup { mut others, registrations } = cleanup.take();
        others.retain(|&other| !std::ptr::eq(other, self));
        let streams = || others.iter().copied().chain([self]);
        let drain = |stream: &Stream| {
            let _waiting = stream.tag.time_wait("end of scope");
            stream.queue.drain()
        };
        let mut ended = streams().map(drain).fold(Ok(()), Result::and);
        for (device, registration) in registrations {
            if let Some(_last) = Arc::into_inner(registration) {
                // Another scope may have found the memory pinned, and be copying it.
                ended = ended.and(device.shared.backend.synchronize());
            }
        }
        let ended = ended.and(self.device.after_wait());
        let value = outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        ended?;
        streams().try_for_each(Stream::report_callback_panic).map(|()| value)
    }
}

impl<'host> Scope<'_, 'host> {
    /// Queues a copy to, from or within the device. The lengths must be equal.
    ///
    /// With pinned or device memory it returns at once, even on a busy stream. With pageable memory,
    /// and with host memory whose elements are converted or whose rows are taken by index, it blocks as
    /// [`Stream::copy`] does; a [`Pipeline`](crate::Pipeline) overlaps such copies.
    #[track_caller]
    pub fn copy<T: Pod>(
        &self,
        source: impl Source<'host, T>,
        mut destination: impl Destination<'host, T>,
    ) -> Result<CopyReport> {
        let _origin = self.stream.attribute();
        let transfer = self.stream.plan(&source.endpoint()?, &destination.endpoint()?)?;
        // SAFETY: host memory is borrowed for `'host`, which outlasts `Stream::scope`, and that
        // drains this stream before it returns or unwinds.
        unsafe { transfer.start(&self.stream.queue) }.map(|(report, _)| report)
    }

    /// Lends host memory to this scope's copies, which may then both read and write it.
    ///
    /// ```
    /// # let gpu = gpuferry::Device::auto()?;
    /// # let stream = gpu.stream()?;
    /// let (mut host, mut buffer) = (gpu.pinned_from(&[1, 2, 3, 4])?, gpu.zeros(2)?);
    /// stream.scope(|s| {
    ///     let (front, back) = s.lend(&mut host).split_at(2)?;
    ///     s.copy(&front, &mut buffer)?;
    ///     s.copy(&buffer, &back)
    /// })?;
    /// assert_eq!(*host, [1, 2, 1, 2]);
    /// # Ok::<(), gpuferry::Error>(())
    /// ```
    pub fn lend<T: Pod>(&self, memory: &'host mut [T]) -> Lent<'host, T> {
        Lent::new(self.stream.queue.backend(), memory)
    }

    /// Pins memory until the scope ends, so that uploads from it are direct and return at once.
    /// The scope's end then waits for the whole GPU, as unpinning does.
    ///
    /// Scopes that register the same range share its pinning until the last ends. Memory within a
    /// wider pinned range is pinned for as long as that is. Memory that overlaps one in part
    /// gives [`Error::PinnedOverlap`](crate::Error::PinnedOverlap).
    pub fn register<T: Pod>(&self, memory: &'host [T]) -> Result<&'host [T]> {
        // SAFETY: the memory is readable and borrowed for `'host`.
        unsafe { self.pin(memory, Access::Read) }.map(|()| memory)
    }

    /// Like [`register`](Self::register), for downloads too. Copy through the slice that it returns.
    pub fn register_mut<T: Pod>(&self, memory: &'host mut [T]) -> Result<&'host mut [T]> {
        // SAFETY: the memory is writable and borrowed for `'host`.
        unsafe { self.pin(&raw mut *memory, Access::Write) }.map(|()| memory)
    }

    /// # Safety
    /// The memory allows `access`, and stays mapped for `'host`.
    unsafe fn pin<T>(&self, memory: *const [T], access: Access) -> Result<()> {
        let device = &self.stream.device;
        let _pinning = device.shared.recorder.time_thread(SpanKind::Pinning, "register");
        // SAFETY: the caller's promise, and the scope drops the registration before `'host` ends, unless
        // another scope that borrows the same memory shares it.
        let registration =
            unsafe { device.shared.pinned.register(bytes_of(memory), access, || ()) }?;
        self.cleanup.borrow_mut().registrations.extend(registration.map(|made| (device, made)));
        Ok(())
    }

    /// This scope on another stream, which it will wait for too. That stream has to outlive the scope.
    #[must_use]
    pub fn on(&self, stream: &'host Stream) -> Self {
        let others = &mut self.cleanup.borrow_mut().others;
        // Another thread's default stream takes no copy from this one, and can't be waited for here.
        if stream.queue.is_on_its_thread()
            && !others.iter().any(|known| std::ptr::eq(*known, stream))
        {
            others.push(stream);
        }
        Self { stream, cleanup: self.cleanup }
    }

    /// The stream that this scope's copies go to.
    pub fn stream(&self) -> &'host Stream {
        self.stream
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope").field(self.stream).finish()
    }
}
