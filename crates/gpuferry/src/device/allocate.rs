//! The calls that give out memory.

use std::sync::Arc;

use bytemuck::Pod;

use super::{Device, Shared};
use crate::backend::Access;
use crate::backend::origin::Origin;
use crate::error::{Error, HandoverError, Result};
use crate::layout::RawArray;
use crate::memory::{
    DeviceBuffer, PinnedBuffer, PitchedBuffer, RawRegistration, Recycled, Registered, StableBox,
};
use crate::trace::SpanKind;
use crate::transfer;

impl Device {
    /// Makes an attempt to pin, and another once the buffers of abandoned copies have come free.
    fn pin<R>(&self, mut attempt: impl FnMut() -> Result<R>) -> Result<R> {
        self.shared.memory.release_user_buffers();
        let _pinning = self.shared.recorder.time_thread(SpanKind::Pinning, "pinned memory");
        let pinned = match attempt() {
            Err(Error::PinnedBudgetExceeded { .. }) => {
                self.flush_user_buffers().and_then(|()| attempt())
            }
            other => other,
        };
        self.shared.memory.release_user_buffers();
        pinned
    }

    /// Allocates `len` zeroed elements of device memory. On return every stream sees the zeros.
    #[track_caller]
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        let _origin = Origin::caller(None).attribute();
        let mut buffer = DeviceBuffer::unwritten(&self.shared.memory, len)?;
        let tag = self.tag("new buffers", &self.shared.high_priority);
        transfer::fill(&self.shared.high_priority, &tag, buffer.as_view_mut(), T::zeroed())?;
        // Work through the raw pointer could not be ordered after a stream that the user never sees.
        self.shared.high_priority.synchronize().map(|()| buffer)
    }

    /// Like [`zeros`](Self::zeros), without the time that zeroing takes.
    ///
    /// # Safety
    /// The elements hold whatever the memory held before. Write each before you let anyone read it.
    #[track_caller]
    pub unsafe fn unwritten<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        let _origin = Origin::caller(None).attribute();
        DeviceBuffer::unwritten(&self.shared.memory, len)
    }

    /// Allocates a zeroed array with aligned rows, such as `[height, width]` or
    /// `[depth, height, width]` elements. On return every stream sees the zeros.
    #[track_caller]
    pub fn pitched_zeros<T: Pod>(&self, shape: impl AsRef<[usize]>) -> Result<PitchedBuffer<T>> {
        let (layout, pitch_bytes, len) =
            PitchedBuffer::plan(shape.as_ref(), self.info().pitch_alignment)?;
        Ok(PitchedBuffer::new(self.zeros(len)?, layout, pitch_bytes))
    }

    /// Allocates `len` zeroed elements of pinned host memory.
    pub fn pinned_zeros<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        self.pin(|| PinnedBuffer::new(&self.shared.pinned, len, Recycled::Zeroed))
    }

    /// Like [`pinned_zeros`](Self::pinned_zeros), without zeroing, which takes as long as a download.
    ///
    /// # Safety
    /// As for [`unwritten`](Self::unwritten).
    pub unsafe fn pinned_unwritten<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        self.pin(|| PinnedBuffer::new(&self.shared.pinned, len, Recycled::AsItIs))
    }

    /// Like [`pinned_unwritten`](Self::pinned_unwritten), but only from memory that is pinned already
    /// and idle, so it never waits.
    ///
    /// # Safety
    /// As for [`unwritten`](Self::unwritten).
    #[doc(hidden)]
    pub unsafe fn pinned_reused<T: Pod>(&self, len: usize) -> Option<PinnedBuffer<T>> {
        PinnedBuffer::reused(&self.shared.pinned, len)
    }

    /// Copies a slice into new pinned host memory.
    pub fn pinned_from<T: Pod>(&self, values: &[T]) -> Result<PinnedBuffer<T>> {
        let mut buffer = self.pinned_zeros(values.len())?;
        buffer.copy_from_slice(values);
        Ok(buffer)
    }

    /// Pins a buffer of yours where it is, within the pinned budget, so that its copies are direct
    /// and can be asynchronous. That takes longer than one staged copy, so it pays only with reuse.
    ///
    /// For borrowed memory, see [`Scope::register`](crate::Scope::register).
    ///
    /// ```
    /// # let gpu = gpuferry::Device::auto()?;
    /// let mut values = gpu.register(vec![0u32; 1000])?;
    /// let stream = gpu.stream()?;
    /// let report = stream.copy(&stream.upload(&[7; 1000])?, &mut values)?;
    /// assert_eq!(report.route, gpuferry::Route::Pinned);
    /// assert_eq!(values.into_inner()?, [7; 1000]);
    /// # Ok::<(), gpuferry::Error>(())
    /// ```
    pub fn register<T: Pod, B: AsMut<[T]> + Send + 'static>(
        &self,
        buffer: B,
    ) -> Result<Registered<T, B>, HandoverError<B>> {
        let (Shared { pinned, memory, .. }, buffer) = (&*self.shared, StableBox::new(buffer));
        self.pin(|| Registered::new(pinned, &memory.releases, &buffer))
            .map_err(|error| HandoverError { error, buffer: Some(buffer.take()) })
    }

    /// Like [`register`](Self::register), for another library's array in host memory. It pins all
    /// from the array's lowest byte to its highest. Registrations of the same range share one, which
    /// ends with the last of them. A range within other memory that is pinned is left as it is, and
    /// so stays pinned only as long as that memory does.
    ///
    /// # Safety
    /// That range can be read, and written too if it `is_writable`, until `owner` is dropped. Any
    /// thread may drop `owner`, and that drop must not call gpuferry.
    #[doc(hidden)]
    pub unsafe fn register_raw(
        &self,
        array: &RawArray,
        is_writable: bool,
        owner: impl Send + Sync + 'static,
    ) -> Result<RawRegistration> {
        array.check_is_in_memory()?;
        if array.is_on_device() {
            return Err(Error::invalid("register", "it is device memory; pass host memory"));
        }
        let span = if array.bytes() == 0 { 0..0 } else { array.span()? };
        let start = std::ptr::with_exposed_provenance(span.start);
        let memory = std::ptr::slice_from_raw_parts(start, span.len());
        let access = if is_writable { Access::Write } else { Access::Read };
        let owner: Arc<dyn Send + Sync> = Arc::new(owner);
        // SAFETY: the caller's promise.
        self.pin(|| unsafe { self.shared.pinned.register(memory, access, || owner.clone()) })
            .map(RawRegistration)
    }
}
