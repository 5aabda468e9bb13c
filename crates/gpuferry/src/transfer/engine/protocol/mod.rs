//! The hand-written protocols between threads. They use nothing but `sync`, so that `tests/loom.rs`
//! can compile the same files against loom's types and check every interleaving.
#![forbid(unsafe_code)]

mod claims;
mod completion;
mod sync;
mod wakeup;

pub(super) use self::claims::Claims;
pub(crate) use self::completion::Completion;
pub(super) use self::wakeup::Wakeup;
