//! The C API. `scripts/build-header` makes `gpuferry.h` of this file, comments included.
#![allow(non_camel_case_types, clippy::missing_safety_doc, reason = "this is read as C")]

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use gpuferry::Error;
use gpuferry::interposition::{self, Memcpy, MemcpySide, MemoryType};

/// What `cudaStream_t` and `CUstream` point to.
#[derive(Debug)]
pub struct CUstream_st;

/// How a call ended. Later releases may add codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum gpuferry_status {
    /// The call did what it was asked.
    GPUFERRY_SUCCESS = 0,
    /// A pointer, a pitch or a size is wrong, or no CUDA context is current on this thread.
    GPUFERRY_ERROR_INVALID_ARGUMENT = 1,
    /// The NVIDIA driver is missing or too old.
    GPUFERRY_ERROR_NO_GPU = 2,
    /// A graph is being captured on the stream, or on one that the legacy default stream waits for.
    GPUFERRY_ERROR_STREAM_CAPTURED = 3,
    /// A kernel has faulted, or the context has ended.
    GPUFERRY_ERROR_DEVICE_LOST = 4,
    /// This process was forked from one that had called gpuferry on a GPU.
    GPUFERRY_ERROR_FORKED = 5,
    /// The driver refused for another reason.
    GPUFERRY_ERROR_DRIVER = 6,
    /// gpuferry has a bug. Please report the message.
    GPUFERRY_ERROR_INTERNAL = 7,
}

thread_local!(static MESSAGE: RefCell<CString> = RefCell::default());

/// Copies `bytes` bytes after the stream's earlier work, and returns once they have arrived.
///
/// Either side may be pageable, pinned or device memory, as with `cudaMemcpyDefault`. The two must
/// not overlap. A null stream is the legacy default stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuferry_memcpy(
    dst: *mut c_void,
    src: *const c_void,
    bytes: usize,
    stream: *mut CUstream_st,
) -> gpuferry_status {
    let sides = [src, dst].map(|side| (MemoryType::Unified, side.expose_provenance()));
    // SAFETY: the caller's promise.
    status_of(|| unsafe { interposition::copy(&Memcpy::flat(sides, bytes), stream.addr()) })
}

/// The same for `height` rows of `width` bytes. A pitch is the bytes from one row to the next.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuferry_memcpy_2d(
    dst: *mut c_void,
    dst_pitch: usize,
    src: *const c_void,
    src_pitch: usize,
    width: usize,
    height: usize,
    stream: *mut CUstream_st,
) -> gpuferry_status {
    // SAFETY: the caller's promise.
    unsafe {
        gpuferry_memcpy_3d(dst, dst_pitch, height, src, src_pitch, height, width, height, 1, stream)
    }
}

/// The same for `depth` layers of such rows. `dst_height` and `src_height` are the rows from one layer
/// to the next. To copy a box within a volume, pass the address of its first byte.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuferry_memcpy_3d(
    dst: *mut c_void,
    dst_pitch: usize,
    dst_height: usize,
    src: *const c_void,
    src_pitch: usize,
    src_height: usize,
    width: usize,
    height: usize,
    depth: usize,
    stream: *mut CUstream_st,
) -> gpuferry_status {
    let side = |(start, pitch, height): (*const c_void, _, _)| {
        MemcpySide::new(MemoryType::Unified, start.expose_provenance(), pitch, height)
    };
    let sides = [(src, src_pitch, src_height), (dst, dst_pitch, dst_height)].map(side);
    let memcpy = Memcpy { sides, extents: [width, height, depth], is_pitched: true };
    // SAFETY: the caller's promise.
    status_of(|| unsafe { interposition::copy(&memcpy, stream.addr()) })
}

/// Frees the pinned memory and the streams that gpuferry keeps in this thread's context. Call it before
/// `cuCtxDestroy`, or they stay until the process ends. It may wait for the whole GPU.
#[unsafe(no_mangle)]
pub extern "C" fn gpuferry_trim() -> gpuferry_status {
    status_of(interposition::trim)
}

/// Says why this thread's last failed call failed, and what to do. It is empty if none has. The text is
/// valid until another call fails on this thread.
#[unsafe(no_mangle)]
pub extern "C" fn gpuferry_last_error() -> *const c_char {
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

fn status_of(call: impl FnOnce() -> gpuferry::Result<()>) -> gpuferry_status {
    use gpuferry_status::*;
    const CUDA_ERROR_INVALID_VALUE: i32 = 1;
    let (status, message) = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => return GPUFERRY_SUCCESS,
        Ok(Err(error @ Error::Driver { code: CUDA_ERROR_INVALID_VALUE, .. })) => {
            let remedy = "check that each side lies within one allocation, and is pinned wholly or not at all";
            (GPUFERRY_ERROR_INVALID_ARGUMENT, format!("{error}; {remedy}"))
        }
        Ok(Err(Error::StreamCaptured { .. })) => {
            let message =
                "a graph capture involves this stream; use cudaMemcpyAsync, or another stream";
            (GPUFERRY_ERROR_STREAM_CAPTURED, message.into())
        }
        Ok(Err(error)) => {
            let status = match error {
                Error::InvalidArgument { .. } | Error::InvalidLayout { .. } => {
                    GPUFERRY_ERROR_INVALID_ARGUMENT
                }
                Error::NoGpu { .. } => GPUFERRY_ERROR_NO_GPU,
                Error::DeviceLost { .. } => GPUFERRY_ERROR_DEVICE_LOST,
                Error::Forked { .. } => GPUFERRY_ERROR_FORKED,
                _ => GPUFERRY_ERROR_DRIVER,
            };
            (status, error.to_string())
        }
        Err(_) => (GPUFERRY_ERROR_INTERNAL, "gpuferry panicked; see stderr".into()),
    };
    let _ = MESSAGE.try_with(|last| last.replace(CString::new(message).unwrap_or_default()));
    status
}
