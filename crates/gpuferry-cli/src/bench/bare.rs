//! The baseline: the driver's own calls, through cudarc, so that it shares no code with gpuferry.

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::{CudaContext, CudaStream, result, sys};

/// Device memory from `cuMemAlloc`. Every copy is one asynchronous call and a wait for its stream.
pub struct BareMemory {
    stream: Arc<CudaStream>,
    address: sys::CUdeviceptr,
    len: usize,
}

impl BareMemory {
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
}

impl Drop for BareMemory {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and no copy outlives its call.
        let _ = unsafe { result::free_sync(self.address) };
    }
}

/// Host memory from `cuMemHostAlloc`. It needs the context that a [`BareMemory`] made current.
pub struct BarePinned {
    start: *mut u8,
    len: usize,
}

impl BarePinned {
    pub fn new(len: usize) -> Result<Self> {
        // SAFETY: it returns `len` bytes, which `bytes` alone exposes.
        Ok(Self { start: unsafe { result::malloc_host(len, 0) }?.cast(), len })
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the range is ours, and is mapped pages, which always hold some bytes.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for BarePinned {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and no copy outlives its call.
        let _ = unsafe { result::free_host(self.start.cast()) };
    }
}
