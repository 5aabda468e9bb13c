//! The streams that gpuferry doesn't make: the default ones, and other libraries'.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use super::Stream;
use crate::backend::{
    DEFAULT_STREAM_TRAITS, LEGACY_NAME, PER_THREAD_NAME, StreamHandle, StreamTraits, callback,
};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::order::{Queue, Urgency};
use crate::route::RouteChoice;

/// The calling thread's default stream, which derefs to a [`Stream`].
///
/// Its handle means another stream on each thread, so it is not `Send`. If a `&Stream` from it
/// reaches another thread, calls there return [`Error::WrongThread`](crate::Error::WrongThread).
#[derive(Debug)]
pub struct PerThreadStream {
    stream: Stream,
    this_thread: PhantomData<*const ()>,
}

impl Deref for PerThreadStream {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.stream
    }
}

impl Device {
    /// CUDA's legacy default stream, which PyTorch, CuPy and cudarc use unless told otherwise.
    pub fn legacy_stream(&self) -> Stream {
        self.borrow(StreamHandle::LEGACY, DEFAULT_STREAM_TRAITS)
    }

    /// The calling thread's default stream.
    pub fn per_thread_stream(&self) -> PerThreadStream {
        PerThreadStream {
            stream: self.borrow(StreamHandle::PER_THREAD, DEFAULT_STREAM_TRAITS),
            this_thread: PhantomData,
        }
    }

    /// Borrows another library's `CUstream` or `cudaStream_t`, with its kind and its priority.
    /// Null and 1 are the legacy default stream, and 2 is this thread's. A stream of a green context on
    /// this GPU serves too, and while such a context is current, null and 1 are its default stream,
    /// and 2 is refused.
    ///
    /// On the CPU device, the handle comes from [`Stream::as_raw`].
    ///
    /// # Safety
    /// The handle, and any green context that it belongs to, is live until the result is dropped.
    /// While a graph is captured on it, this and its
    /// calls return an error; no capture may begin during a call or a scope.
    pub unsafe fn foreign_stream(&self, raw: *mut c_void) -> Result<Stream> {
        callback::forbid()?;
        let handle = StreamHandle(raw.expose_provenance().max(StreamHandle::LEGACY.0));
        let traits = match handle {
            StreamHandle::LEGACY => {
                let current = self.shared.backend.current_legacy_stream();
                return Ok(self.borrow(current, DEFAULT_STREAM_TRAITS));
            }
            // Work on the primary context's stream of that name would not be ordered with it.
            StreamHandle::PER_THREAD if self.is_in_green_context() => {
                let problem = "it is not supported; use a stream that was created in that context, \
                    or its legacy default stream";
                return Err(Error::invalid(
                    "per-thread default stream of a green context",
                    problem,
                ));
            }
            StreamHandle::PER_THREAD => DEFAULT_STREAM_TRAITS,
            // Even asking for its flags would spoil the capture.
            _ if self.shared.backend.is_captured(handle) => return Err(Error::StreamCaptured {}),
            // SAFETY: the caller's promise.
            _ => unsafe { self.shared.backend.inspect_stream(handle) }?,
        };
        Ok(self.borrow(handle, traits))
    }

    /// Whether this thread's current context is a green context on this GPU. Other libraries' default
    /// stream is then not [`legacy_stream`](Self::legacy_stream), but `foreign_stream` of null.
    #[doc(hidden)]
    pub fn is_in_green_context(&self) -> bool {
        self.shared.backend.current_legacy_stream() != StreamHandle::LEGACY
    }

    fn borrow(&self, handle: StreamHandle, traits: StreamTraits) -> Stream {
        let name: String = match StreamHandle(handle.raw()) {
            StreamHandle::LEGACY => LEGACY_NAME.into(),
            StreamHandle::PER_THREAD => PER_THREAD_NAME.into(),
            StreamHandle(other) => format!("foreign stream {other:#x}"),
        };
        let queue = Queue::borrowed(&self.shared.backend, handle, traits, Urgency::of(traits));
        Stream::on(self, Arc::new(queue), &name, RouteChoice::Auto)
    }
}
