//! The host's side, with no device involved: its limits, its pages and its copy loops.

pub(crate) mod backoff;
pub(crate) mod copy;
pub(crate) mod limits;
pub(crate) mod numa;
pub(crate) mod pages;
pub(crate) mod process;
