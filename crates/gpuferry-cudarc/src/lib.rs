//! Copies to and from [cudarc](https://docs.rs/cudarc)'s buffers at gpuferry's speed, in safe code.
//!
//! ```no_run
//! use cudarc::driver::CudaContext;
//! use gpuferry_cudarc::CudarcStream;
//!
//! let theirs = CudaContext::new(0)?.new_stream()?;
//! let stream = CudarcStream::new(&gpuferry::Device::cuda(0)?, theirs.clone())?;
//! let (mut values, mut slice) = (vec![1.0f32; 1 << 24], theirs.alloc_zeros::<f32>(1 << 24)?);
//! stream.copy_to_device(&values, &mut slice)?;
//! // Launch kernels on `slice` with cudarc, on any stream.
//! stream.copy_to_host(&slice, &mut values)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};
use gpuferry::{CopyReport, Destination, Device, DeviceBuffer, Error, Pod, Result, Source, Stream};

/// One of cudarc's streams, with gpuferry's copies.
///
/// They are ordered as cudarc's own are: after the stream's earlier work, and after the work on the
/// slice that cudarc has seen on other streams. On return the bytes have arrived.
#[derive(Debug)]
pub struct CudarcStream {
    device: Device,
    theirs: Arc<CudaStream>,
}

impl CudarcStream {
    /// `device` has to be the stream's GPU, and the stream one of its primary context, as those
    /// from `CudaContext::new` are.
    pub fn new(device: &Device, stream: Arc<CudaStream>) -> Result<Self> {
        let ordinal = stream.context().ordinal();
        if device.info().ordinal != Some(ordinal) {
            return Err(Error::user(format!(
                "the stream is of GPU {ordinal}, and the device is {device}; open Device::cuda({ordinal})"
            )));
        }
        let wrapped = Self { device: device.clone(), theirs: stream };
        wrapped.borrowed().map(drop).map(|()| wrapped)
    }

    /// Copies anything that gpuferry can read into a `CudaSlice` or a `CudaViewMut` of equal length.
    #[track_caller]
    pub fn copy_to_device<'a, T: Pod>(
        &self,
        source: impl Source<'a, T>,
        destination: &mut impl DevicePtrMut<T>,
    ) -> Result<CopyReport> {
        let (stream, len) = (self.borrowed()?, destination.len());
        let (pointer, _guard) = destination.device_ptr_mut(&self.theirs);
        // SAFETY: the guard stands for exclusive access, and the copy has ended on return.
        stream.copy(source, &mut unsafe { self.buffer_at(pointer, len) }?)
    }

    /// Copies a `CudaSlice` or a view of one into anything of equal length that gpuferry can write.
    #[track_caller]
    pub fn copy_to_host<'a, T: Pod>(
        &self,
        source: &impl DevicePtr<T>,
        destination: impl Destination<'a, T>,
    ) -> Result<CopyReport> {
        let (stream, (pointer, _guard)) = (self.borrowed()?, source.device_ptr(&self.theirs));
        // SAFETY: the guard stands for shared access, and the copy only reads, and has ended on return.
        stream.copy(&unsafe { self.buffer_at(pointer, source.len()) }?, destination)
    }

    /// Made for each call, since a per-thread default stream is another one on each thread.
    fn borrowed(&self) -> Result<Stream> {
        self.theirs.context().bind_to_thread().map_err(Error::user)?;
        // SAFETY: `theirs` outlives each use. A capture that has begun is refused. One that another
        // thread begins meanwhile makes the driver fail the call, as it would cudarc's own.
        unsafe { self.device.foreign_stream(self.theirs.cu_stream().cast()) }
    }

    /// # Safety
    /// The pointer is cudarc's for `len` elements on `theirs`, and its guard outlives the result.
    unsafe fn buffer_at<T: Pod>(&self, pointer: u64, len: usize) -> Result<DeviceBuffer<T>> {
        // cudarc keeps the error of a wait for another stream, rather than return it.
        self.theirs.context().check_err().map_err(Error::user)?;
        // SAFETY: the caller's promise, and cudarc has ordered its other work before this stream's.
        Ok(unsafe { self.device.foreign_buffer(pointer, len, ()) }?)
    }
}
