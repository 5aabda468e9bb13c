//! Ordering between streams, and between work and the release of what it uses.
//!
//! Every asynchronous operation is followed by a [`Fence`]. Each allocation's [`Tracker`] keeps
//! the fences of its pending reads and writes by byte range, and a [`Queue`] waits for those that
//! conflict before it takes an operation. No lock spans those steps: for the length of the call
//! the caller holds a Rust borrow of the range, or a handle that stays on one thread, and either
//! excludes conflicting submissions.
#![forbid(unsafe_code)]

mod fence;
mod fence_list;
mod preemption;
mod proof;
mod queue;
mod releases;
mod spare;
mod tracker;

pub(crate) use self::fence::{Fence, Timeline};
pub(crate) use self::fence_list::FenceList;
pub(crate) use self::queue::{Queue, Urgency};
pub(crate) use self::releases::{PendingReleases, ReleaseKind};
pub(crate) use self::spare::{Lease, SpareQueues};
pub(crate) use self::tracker::{Region, Tracker, Use};
