//! The future of a save. It needs no particular runtime.
#![forbid(unsafe_code)]

use std::fmt;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::queue::Save;
use crate::backend::callback;
use crate::error::Result;
use crate::host::backoff;

/// A save that is under way, from [`Checkpoint::save_async`](crate::Checkpoint::save_async). It is
/// ready once the file is on the disk.
///
/// The save goes on whether or not this is polled. Dropping this doesn't wait and doesn't cancel.
#[must_use = "only this tells whether the file was saved"]
pub struct SaveFuture(pub(super) Arc<Save>);

impl SaveFuture {
    pub(super) fn ended(destination: PathBuf) -> Self {
        let save = Save::new(destination, 0);
        drop(save.completion.complete(Ok(())));
        Self(save)
    }

    /// Whether the save has ended, or its error. It doesn't wait.
    pub fn is_complete(&self) -> Result<bool> {
        self.0.process.check()?;
        self.0.completion.outcome().transpose().map(|ended| ended.is_some())
    }

    /// Blocks until the save has ended.
    pub fn wait(self) -> Result<()> {
        self.wait_timeout(Duration::MAX).map(drop)
    }

    /// Blocks for at most `timeout`, and then answers as [`is_complete`](Self::is_complete) does.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        callback::forbid()?;
        backoff::poll(timeout, || self.is_complete().unwrap_or(true));
        self.is_complete()
    }

    /// Has `waker` woken once the save has ended, or wakes it now. It replaces the waker of any
    /// earlier call or poll. Wakers run on the thread that writes, so they must not wait for a save.
    #[doc(hidden)]
    pub fn wake_at_end(&self, waker: &Waker) {
        if self.outcome_or_wake(waker).is_some() {
            waker.wake_by_ref();
        }
    }

    fn outcome_or_wake(&self, waker: &Waker) -> Option<Result<()>> {
        if let Err(forked) = self.0.process.check() {
            return Some(Err(forked));
        }
        // Cloning and dropping a waker run a user's code, so neither happens under the lock.
        let mut waker = Some(waker.clone());
        self.0.completion.subscribe(|known| std::mem::swap(known, &mut waker))
    }
}

impl Future for SaveFuture {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.outcome_or_wake(context.waker()).map_or(Poll::Pending, Poll::Ready)
    }
}

impl fmt::Debug for SaveFuture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SaveFuture").field(&self.0.destination).finish()
    }
}
