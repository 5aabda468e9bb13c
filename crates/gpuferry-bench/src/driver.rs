//! The baseline: the driver's own calls, through cudarc, so that it shares no code with gpuferry.

use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::{CudaContext, CudaStream, result, sys};

use super::direction::Direction;
use super::shape::{Pitched, Shape};

/// Device memory from `cuMemAlloc`. Every copy is asynchronous calls, and one wait for their stream.
pub struct DriverMemory {
    stream: Arc<CudaStream>,
    address: sys::CUdeviceptr,
    len: usize,
}

impl DriverMemory {
    /// Makes the GPU's context current on this thread.
    pub fn new(ordinal: usize, len: usize) -> Result<Self> {
        let stream = CudaContext::new(ordinal)?.new_stream()?;
        // SAFETY: device memory is only ever read as bytes.
        Ok(Self { address: unsafe { result::malloc_sync(len) }?, stream, len })
    }

    pub fn upload(&mut self, source: &[u8]) -> Result<()> {
        assert!(source.len() <= self.len);
        // SAFETY: both ranges are in bounds, and the wait ends the copy within the borrow.
        unsafe {
            result::memcpy_htod_async(self.address, source, self.stream.cu_stream())?;
            Ok(result::stream::synchronize(self.stream.cu_stream())?)
        }
    }

    pub fn download(&self, offset: usize, destination: &mut [u8]) -> Result<()> {
        assert!(offset + destination.len() <= self.len);
        // SAFETY: as in `upload`.
        unsafe {
            result::memcpy_dtoh_async(
                destination,
                self.address + offset as u64,
                self.stream.cu_stream(),
            )?;
            Ok(result::stream::synchronize(self.stream.cu_stream())?)
        }
    }

    /// Copies the first `one_by_one` runs with a call each, or else a pitched shape with one call.
    ///
    /// # Safety
    /// `host` is valid for this direction, and nothing else uses it during the call.
    pub unsafe fn copy_shape(
        &self,
        shape: &Shape,
        one_by_one: Option<usize>,
        direction: Direction,
        offset: usize,
        host: *const [u8],
    ) -> Result<()> {
        let [host_span, device_span] = shape.spans();
        assert!(host_span <= host.len() && offset + device_span <= self.len);
        let (host, device, stream) =
            (host.cast_mut().cast::<u8>(), self.address + offset as u64, self.stream.cu_stream());
        // SAFETY: the caller's promise; every run lies within the spans, and the wait ends the copies.
        unsafe {
            let queued = match (shape, one_by_one) {
                (Shape::Pitched(pitched), None) => {
                    queue_pitched(pitched, direction, host, device, stream)
                }
                _ => (0..one_by_one.unwrap_or(shape.runs())).try_for_each(|run| {
                    let ([here, there], width) = (shape.place(run), shape.width());
                    let (here, there) = (host.add(here).cast(), device + there as u64);
                    match direction {
                        Direction::Up => {
                            sys::cuMemcpyHtoDAsync_v2(there, here, width, stream).result()
                        }
                        _ => sys::cuMemcpyDtoHAsync_v2(here, there, width, stream).result(),
                    }
                }),
            };
            Ok(queued.and(result::stream::synchronize(stream))?)
        }
    }
}

/// # Safety
/// Both sides hold the shape, until the copy has ended.
unsafe fn queue_pitched(
    shape: &Pitched,
    direction: Direction,
    host: *mut u8,
    device: sys::CUdeviceptr,
    stream: sys::CUstream,
) -> Result<(), result::DriverError> {
    let mut sides = [
        (sys::CUmemorytype::CU_MEMORYTYPE_HOST, shape.host_pitch, shape.host_height),
        (sys::CUmemorytype::CU_MEMORYTYPE_DEVICE, shape.device_pitch, shape.rows),
    ];
    if direction != Direction::Up {
        sides.reverse();
    }
    let [source, destination] = sides;
    // The driver ignores the address that doesn't suit a side's type.
    macro_rules! description {
        ($name:ident $(, $field:ident: $value:expr)*) => {
            &sys::$name {
                srcXInBytes: 0, srcY: 0, srcMemoryType: source.0, srcPitch: source.1,
                srcHost: host.cast(), srcDevice: device, srcArray: null_mut(),
                dstXInBytes: 0, dstY: 0, dstMemoryType: destination.0, dstPitch: destination.1,
                dstHost: host.cast(), dstDevice: device, dstArray: null_mut(),
                WidthInBytes: shape.width, Height: shape.rows, $($field: $value),*
            }
        };
    }
    // SAFETY: the caller's promise.
    unsafe {
        if shape.layers == 1 {
            return sys::cuMemcpy2DAsync_v2(description!(CUDA_MEMCPY2D), stream).result();
        }
        let copy = description!(
            CUDA_MEMCPY3D, Depth: shape.layers,
            srcZ: 0, srcLOD: 0, srcHeight: source.2, reserved0: null_mut(),
            dstZ: 0, dstLOD: 0, dstHeight: destination.2, reserved1: null_mut()
        );
        sys::cuMemcpy3DAsync_v2(copy, stream).result()
    }
}

impl Drop for DriverMemory {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and no copy outlives its call.
        let _ = unsafe { result::free_sync(self.address) };
    }
}

/// Host memory from `cuMemHostAlloc`. It needs the context that a [`DriverMemory`] made current.
pub struct DriverPinned {
    start: *mut u8,
    len: usize,
}

impl DriverPinned {
    pub fn new(len: usize) -> Result<Self> {
        // SAFETY: it returns `len` bytes, which `bytes` alone exposes.
        Ok(Self { start: unsafe { result::malloc_host(len, 0) }?.cast(), len })
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the range is ours, and is mapped pages, which always hold some bytes.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for DriverPinned {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and no copy outlives its call.
        let _ = unsafe { result::free_host(self.start.cast()) };
    }
}
