//! The ways that bytes can take.
#![forbid(unsafe_code)]

use std::fmt;

/// The way that a copy took.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Route {
    /// A copy engine read or wrote pinned host memory directly.
    Pinned,
    /// Workers moved host memory through gpuferry's pinned slots, and packed it if it had gaps.
    Staged,
    /// The driver moved the memory by its own means.
    Driver,
    /// The driver copied within device memory.
    OnDevice,
    /// A kernel put the elements in their places. Pageable memory was staged in its own order.
    Repacked,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pinned => "pinned",
            Self::Staged => "staged",
            Self::Driver => "driver",
            Self::OnDevice => "on-device",
            Self::Repacked => "repacked",
        })
    }
}

/// How copies are to travel. Contiguous pinned memory always goes directly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RouteChoice {
    /// Whichever is faster for the size, the layout and the kind of memory.
    #[default]
    Auto,
    /// [`Route::Staged`], for every copy over the link.
    Staged,
    /// The driver's 1D, 2D and 3D copies, as many as it takes, as in a program without gpuferry.
    Driver,
    /// [`Route::Repacked`], for every copy that is not contiguous on both sides, except in a pipeline.
    Repacked,
}

/// What a copy did.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct CopyReport {
    /// The way that it took.
    pub route: Route,
    /// How much it moved, as the device holds it.
    pub bytes: usize,
    /// Staging could not pin its slots, so the copy was slower than it could be.
    pub pinning_refused: bool,
    /// Staging could not start all of its threads, with the same effect.
    pub threads_refused: bool,
}

/// What staging had to do without.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Refusals {
    pub(crate) pinning: bool,
    pub(crate) threads: bool,
}

impl CopyReport {
    pub(crate) fn new(route: Route, bytes: usize, refused: Refusals) -> Self {
        Self { route, bytes, pinning_refused: refused.pinning, threads_refused: refused.threads }
    }
}
