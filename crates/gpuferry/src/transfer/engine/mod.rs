//! Runs every copy in which the host has a part, and tells when a job has ended.
//!
//! A job is some copies, the fence that they follow, and a completion. Each copy has a plan, which
//! cuts it into slices. A slice passes through one pinned slot, in a host stage and a device stage:
//!
//! - In the host stage, the process's workers copy between the user's memory and the slot.
//! - The device stage is DMA, or DMA through a tile of scratch memory and a kernel.
//!
//! Each device has one scheduler, which starts the next step of whichever slice is ready. A thread
//! that waits for a job polls it, and the progress thread does so for the jobs that nobody waits for.
//!
//! Locks are taken in the order: progress thread, scheduler, work queue. Pinning, starting threads
//! and completing jobs happen outside the scheduler's lock, and wakers run under none.

mod background;
mod builder;
mod busy_cores;
mod copy_task;
mod device_engine;
mod handle;
mod job;
mod lane;
mod plan;
mod progress;
mod protocol;
mod runtime;
mod scheduler;
mod scratch;
mod single_slice;
mod slice;
mod slicing;
mod slots;
#[cfg(test)]
mod tests;
mod tuner;
mod workers;

pub(crate) use self::builder::{JobBuilder, StagedCopy};
pub(crate) use self::device_engine::Engine;
pub(crate) use self::handle::{Job, ScopedJob};
pub(crate) use self::protocol::Completion;
pub(crate) use self::runtime::Runtime;
pub(crate) use self::slicing::{Traffic, Workload};
pub(crate) use self::slots::pinned_budget;
