//! Ordering between streams, and between work and the release of what it uses.
//!
//! Every asynchronous operation is followed by a [`Fence`]. Each allocation's [`Tracker`] keeps
//! the fences of its pending reads and writes by byte range, and a [`Queue`] waits for those that
//! conflict before it takes an operation. No lock spans those steps: for the length of the call
//! the caller holds a Rust borrow of the range, or a handle that stays on one thread, and either
//! excludes conflicting submissions.
#![forbid(unsafe_code)]

mod deferred;
mod fence;
mod preemption;
mod queue;
mod spare;
mod tracker;

pub(crate) use self::deferred::Deferred;
pub(crate) use self::fence::Fence;
pub(crate) use self::queue::{Queue, Urgency};
pub(crate) use self::spare::{Lease, SpareQueues};
pub(crate) use self::tracker::{Region, Tracker, Use};
use crate::error::{Error, Result};

/// Waits for work that uses borrowed memory. If no attempt proves that the work has ended, the
/// borrow may not end either, and only aborting prevents that.
fn wait_or_abort(mut wait: impl FnMut() -> Result<()>) -> Result<()> {
    const ATTEMPTS: usize = 3;
    let is_proof = |waited: &Result<()>| waited.as_ref().err().is_none_or(Error::is_device_lost);
    let waited =
        (1..ATTEMPTS).fold(wait(), |waited, _| if is_proof(&waited) { waited } else { wait() });
    if let Err(error) = &waited
        && !error.is_device_lost()
    {
        eprintln!(
            "gpuferry: aborting, since a copy of borrowed memory may still be running: {error}"
        );
        std::process::abort();
    }
    waited
}
