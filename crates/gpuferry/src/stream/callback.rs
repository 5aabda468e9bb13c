//! Host code that a stream runs.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::Stream;
use crate::backend::StreamKey;
use crate::backend::callback::contain;
use crate::device::CallbackPanics;
use crate::error::Result;

/// A user's closure, from which no panic escapes, whether it is run or only dropped.
struct Contained<F> {
    body: Option<F>,
    panics: Arc<CallbackPanics>,
    key: StreamKey,
    stream: String,
}

impl<F> Contained<F> {
    fn finish(&mut self, finish: impl FnOnce(F)) {
        if let Some(Err(message)) = self.body.take().map(|body| contain(|| finish(body))) {
            self.panics.note(self.key, self.stream.clone(), message);
        }
    }
}

impl<F> Drop for Contained<F> {
    fn drop(&mut self) {
        self.finish(drop);
    }
}

impl Stream {
    /// Queues `body` to run on another thread after this stream's earlier work. Later work waits
    /// for it, and so may the callbacks of other streams: keep it short, and don't block in it.
    ///
    /// CUDA can't be called there. gpuferry's calls return an error, but its values may be dropped.
    /// A panic is caught, and the next `synchronize` or scope of the stream or its device returns
    /// [`Error::CallbackPanicked`](crate::Error::CallbackPanicked).
    /// If the device is lost first, `body` is dropped without running.
    ///
    /// ```
    /// # let stream = gpuferry::Device::auto()?.stream()?;
    /// let (tell, told) = std::sync::mpsc::channel();
    /// stream.callback(move || tell.send("done").unwrap())?;
    /// assert_eq!(told.recv(), Ok("done"));
    /// # Ok::<(), gpuferry::Error>(())
    /// ```
    pub fn callback(&self, body: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut contained = Contained {
            body: Some(body),
            panics: self.device.shared.callback_panics.clone(),
            key: self.queue.key(),
            stream: self.name().into(),
        };
        let run = Box::new(move || contained.finish(|body| body()));
        self.queue.backend().add_callback(self.queue.enter()?, run)
    }

    pub(crate) fn report_callback_panic(&self) -> Result<()> {
        self.device.shared.callback_panics.report(|key| key == self.queue.key())
    }
}
