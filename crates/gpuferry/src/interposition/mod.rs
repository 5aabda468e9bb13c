//! Stages and traces the copies of a program that knows nothing of gpuferry, in its own contexts.
//!
//! This serves `gpuferry exec` and the C library, which are built from the same source as this crate.
//! It is no part of the stable API.

mod contexts;
mod settings;
mod staging;
mod tally;
mod tracing;
mod worth;

pub use self::contexts::{ContextEnd, around_context_end, finish_traces, trim};
pub use self::settings::{Settings, Summary};
pub use self::staging::{copy, try_stage};
pub use self::tally::{Count, Counts, Reason, Tally};
pub use self::tracing::{Work, start_tracing, trace_wait, trace_work};
pub use self::worth::may_stage;
pub use crate::backend::cuda::{Memcpy, MemcpySide, MemoryType};
