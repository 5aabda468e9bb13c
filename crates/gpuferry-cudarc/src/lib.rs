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

use cudarc::driver::sys::CUstreamCaptureStatus;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};
use gpuferry::{CopyReport, Destination, Device, DeviceBuffer, Error, Pod, Result, Source, Stream};

/// One of cudarc's streams, with gpuferry's copies.
///
/// A copy first waits for the stream's earlier work, and for the work on the slice that cudarc has
/// seen on other streams. On return the bytes have arrived.
#[derive(Debug)]
pub struct CudarcStream {
    device: Device,
    theirs: Arc<CudaStream>,
    /// Safe code can begin a graph capture on `theirs` at any time, which would record a copy's
    /// slices rather than run them. So the copies run here.
    ours: Stream,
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
        if !stream.context().is_primary() {
            return Err(Error::user(
                "the stream is not of the GPU's primary context; use one from CudaContext::new",
            ));
        }
        Ok(Self { device: device.clone(), theirs: stream, ours: device.stream()? })
    }

    /// Copies anything that gpuferry can read into a `CudaSlice` or a `CudaViewMut` of equal length.
    #[track_caller]
    pub fn copy_to_device<'a, T: Pod>(
        &self,
        source: impl Source<'a, T>,
        destination: &mut impl DevicePtrMut<T>,
    ) -> Result<CopyReport> {
        self.check_not_captured()?;
        let len = destination.len();
        let (pointer, _guard) = destination.device_ptr_mut(&self.theirs);
        // SAFETY: the guard stands for exclusive access, and the copy has ended on return.
        self.ours.copy(source, &mut unsafe { self.buffer_at(pointer, len) }?)
    }

    /// Copies a `CudaSlice` or a view of one into anything of equal length that gpuferry can write.
    #[track_caller]
    pub fn copy_to_host<'a, T: Pod>(
        &self,
        source: &impl DevicePtr<T>,
        destination: impl Destination<'a, T>,
    ) -> Result<CopyReport> {
        self.check_not_captured()?;
        let (pointer, _guard) = source.device_ptr(&self.theirs);
        // SAFETY: the guard stands for shared access, and the copy only reads, and has ended on return.
        self.ours.copy(&unsafe { self.buffer_at(pointer, source.len()) }?, destination)
    }

    /// Waiting for the stream would spoil its capture.
    fn check_not_captured(&self) -> Result<()> {
        match self.theirs.capture_status().map_err(Error::user)? {
            CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => Ok(()),
            _ => Err(Error::user("a graph is being captured on the stream; copy before or after")),
        }
    }

    /// # Safety
    /// The pointer is cudarc's for `len` elements on `theirs`, and its guard outlives the result.
    unsafe fn buffer_at<T: Pod>(&self, pointer: u64, len: usize) -> Result<DeviceBuffer<T>> {
        // cudarc keeps the error of a wait for another stream, rather than return it.
        self.theirs.context().check_err().map_err(Error::user)?;
        self.theirs.synchronize().map_err(Error::user)?;
        // SAFETY: the caller's promise. cudarc has ordered its other work before `theirs`, which has ended.
        Ok(unsafe { self.device.foreign_buffer(pointer, len, ()) }?)
    }
}
