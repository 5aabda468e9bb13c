//! The host's side, with no device involved: its limits, pages, files and copy loops.

pub(crate) mod backoff;
pub(crate) mod copy;
pub(crate) mod dma_pages;
pub(crate) mod environment;
pub(crate) mod fork_guard;
pub(crate) mod limits;
pub(crate) mod numa;
pub(crate) mod output_file;
pub(crate) mod pages;
pub(crate) mod parallel;
pub(crate) mod process;
pub(crate) mod symbols;
pub(crate) mod threads;
mod writeback;
