//! Asynchronous copies of borrowed memory.

use std::cell::RefCell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use bytemuck::Pod;

use super::Stream;
use crate::backend::callback;
use crate::error::Result;
use crate::transfer::{CopyReport, Destination, Source};

/// Queues copies whose host memory is borrowed for `'host`. See [`Stream::scope`].
#[derive(Clone, Copy)]
pub struct Scope<'scope, 'host> {
    stream: &'host Stream,
    /// The streams to wait for. The cell also keeps `'host` from being shortened.
    joined: &'scope RefCell<Vec<&'host Stream>>,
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
        callback::forbid()?;
        let joined = RefCell::new(vec![self]);
        let outcome =
            catch_unwind(AssertUnwindSafe(|| body(Scope { stream: self, joined: &joined })));
        let drained =
            joined.borrow().iter().map(|stream| stream.queue.drain()).fold(Ok(()), Result::and);
        self.device.shared.memory.tidy();
        let value = outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        drained.map(|()| value)
    }
}

impl<'host> Scope<'_, 'host> {
    /// Queues a copy to, from or within the device. The lengths must be equal.
    ///
    /// With pinned or device memory it returns at once, even on a busy stream. With ordinary memory
    /// it blocks as [`Stream::copy`] does; a [`Pipeline`](crate::Pipeline) overlaps such copies.
    pub fn copy<T: Pod>(
        &self,
        source: impl Source<'host, T>,
        mut destination: impl Destination<'host, T>,
    ) -> Result<CopyReport> {
        let transfer = self.stream.plan(source.endpoint(), destination.endpoint())?;
        // SAFETY: host memory is borrowed for `'host`, which outlasts `Stream::scope`, and that
        // drains this stream before it returns or unwinds.
        unsafe { transfer.start(&self.stream.queue) }
    }

    /// This scope on another stream, which it will wait for too.
    #[must_use]
    pub fn on(&self, stream: &'host Stream) -> Self {
        let mut joined = self.joined.borrow_mut();
        if !joined.iter().any(|known| std::ptr::eq(*known, stream)) {
            joined.push(stream);
        }
        Self { stream, joined: self.joined }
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
