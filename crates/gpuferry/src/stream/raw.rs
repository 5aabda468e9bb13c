//! Raw handles and pointers, to and from other CUDA libraries.

use std::cell::RefCell;
use std::ffi::c_void;
use std::fmt;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use bytemuck::Pod;

use super::Stream;
use crate::backend::{Access, callback};
use crate::device::Device;
use crate::error::{Error, HandoverError, Result};
use crate::layout::ranges;
use crate::memory::{DeviceBuffer, DeviceView, DeviceViewMut};
use crate::order::Use;
use crate::trace::SpanKind;
use crate::trace::record::StreamTimer;

/// Gives out the pointers of buffers for work on one stream. See [`Stream::with_raw`].
pub struct RawAccess<'a> {
    stream: &'a Stream,
    uses: RefCell<Vec<Use<'a>>>,
    timer: RefCell<Option<StreamTimer>>,
}

impl Stream {
    /// The `CUstream`, which is also a `cudaStream_t`. It is live until this stream is dropped.
    ///
    /// Work that is queued on it comes after what gpuferry has queued here, and before what it
    /// queues later.
    pub fn as_raw(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.queue.handle().raw())
    }

    /// Lets another library work on gpuferry's buffers, ordered as gpuferry's own work is.
    ///
    /// `body` takes each buffer's pointer from its argument, and queues work on this stream. That
    /// work comes after the pending work on those buffers. Later uses, and the buffers' release,
    /// come after it, even if `body` fails.
    ///
    /// ```
    /// # let gpu = gpuferry::Device::auto()?;
    /// # let stream = gpu.stream()?;
    /// # fn launch_elsewhere(_: *mut std::ffi::c_void, _: u64, _: u64) {}
    /// let (x, mut y) = (gpu.zeros::<f32>(1000)?, gpu.zeros::<f32>(1000)?);
    /// stream.with_raw(|raw| {
    ///     launch_elsewhere(stream.as_raw(), raw.read(&x)?, raw.write(&mut y)?);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), gpuferry::Error>(())
    /// ```
    pub fn with_raw<'a, R>(&'a self, body: impl FnOnce(&RawAccess<'a>) -> Result<R>) -> Result<R> {
        let handle = self.queue.enter()?;
        let timer =
            self.tag.label(SpanKind::Kernel, "raw work").map(|label| label.time_stream(handle));
        let access = RawAccess { stream: self, uses: RefCell::default(), timer: timer.into() };
        let outcome = catch_unwind(AssertUnwindSafe(|| body(&access)));
        drop(access.timer.take());
        let tracked = self.queue.track(&access.uses.borrow());
        let value = outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        tracked.map(|_| value)
    }
}

impl<'a> RawAccess<'a> {
    /// The device pointer of memory that the work only reads.
    pub fn read<T: Pod>(&self, memory: impl Into<DeviceView<'a, T>>) -> Result<u64> {
        self.add(memory.into().0.region.used(Access::Read))
    }

    /// The device pointer of memory that the work writes, and may read.
    pub fn write<T: Pod>(&self, memory: impl Into<DeviceViewMut<'a, T>>) -> Result<u64> {
        self.add(memory.into().0.region.used(Access::Write))
    }

    fn add(&self, used: Use<'a>) -> Result<u64> {
        if !self.stream.queue.wait_for_dependencies(&[used])?.is_empty() {
            self.timer.borrow_mut().iter_mut().for_each(StreamTimer::restart);
        }
        self.uses.borrow_mut().push(used);
        Ok(used.region.address as u64)
    }
}

impl fmt::Debug for RawAccess<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RawAccess").field(self.stream).finish()
    }
}

impl Device {
    /// Wraps `len` elements of another library's device memory, which gpuferry never frees.
    ///
    /// `owner` is dropped with the buffer, or if work is pending then, by a later `synchronize`, scope
    /// or `trim`.
    /// Pass what keeps the memory alive, or `()` if you see to that yourself.
    ///
    /// # Safety
    /// The range is initialised, or is written before it is read, and lies within one allocation
    /// that lasts until `owner` is dropped or gpuferry's last work on it has ended. Any other work
    /// on it is ordered against gpuferry's, as it is when both use one stream. No stream orders
    /// the copy of a [`CopyFuture`](crate::CopyFuture): other work on the range, and freeing it, must wait
    /// until that copy has ended, or until its `order_before` has returned `true`.
    pub unsafe fn foreign_buffer<T: Pod, O: Send + 'static>(
        &self,
        device_ptr: u64,
        len: usize,
        owner: O,
    ) -> Result<DeviceBuffer<T>, HandoverError<O>> {
        match self.check_pointer::<T>(device_ptr, len) {
            // SAFETY: the caller's promise, and the address is aligned for `T`.
            Ok(at) => Ok(unsafe { DeviceBuffer::adopted(&self.shared.memory, at, len, owner) }),
            Err(error) => Err(HandoverError { error, buffer: Some(owner) }),
        }
    }

    fn check_pointer<T>(&self, device_ptr: u64, len: usize) -> Result<usize> {
        callback::forbid()?;
        let range = ranges::at_pointer::<T>(device_ptr, len)?;
        let mut ends = [range.clone().next(), range.clone().next_back()].into_iter().flatten();
        ends.try_for_each(|address| self.check_holds(address, &range)).map(|()| range.start)
    }

    pub(super) fn check_holds(&self, address: usize, within: &Range<usize>) -> Result<()> {
        if self.shared.backend.may_hold(address) {
            return Ok(());
        }
        let problem = format!(
            "{address:#x}, in {} bytes at {:#x}, is not this device's memory; check the device, and that the length counts elements",
            within.len(),
            within.start
        );
        Err(Error::invalid("device pointer", problem))
    }
}
