//! The ways that bytes can take, and the choice among them.
#![forbid(unsafe_code)]

use std::fmt;

use crate::backend::{Backend, Direction, HostKind, RawCopy};
use crate::order::Urgency;

/// The way that a copy took.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// The device read or wrote pinned host memory directly.
    Pinned,
    /// Workers moved ordinary memory through gpuferry's pinned slots.
    Staged,
    /// The driver moved the memory by its own means.
    Driver,
    /// Both sides were device memory.
    OnDevice,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pinned => "pinned",
            Self::Staged => "staged",
            Self::Driver => "driver",
            Self::OnDevice => "on-device",
        })
    }
}

/// How ordinary memory is to travel. Pinned memory always goes directly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RouteChoice {
    /// Whichever is faster for the size.
    #[default]
    Auto,
    /// Always [`Route::Staged`].
    Staged,
    /// Always [`Route::Driver`], as a program without gpuferry would.
    Driver,
}

/// What a copy did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CopyReport {
    /// The way that it took.
    pub route: Route,
    /// How much it moved.
    pub bytes: usize,
    /// Staging could not pin its slots, so the copy was slower than it could be.
    pub pinning_refused: bool,
}

/// Below these sizes the driver's own route is as fast. It takes small uploads in with its commands,
/// and its buffer stays in the caller's cache.
const LEAST_STAGED_UPLOAD: usize = 2 << 20;
const LEAST_STAGED_DOWNLOAD: usize = 64 << 10;
/// The driver would send more in several copies, each of which waits for a gap in the bulk.
const LEAST_STAGED_URGENT_UPLOAD: usize = 256 << 10;

/// Whether the caller waits for the copy in any case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Waiting {
    Always,
    OnlyIfNeeded,
}

pub(super) fn choose_route(
    backend: &dyn Backend,
    copy: RawCopy,
    choice: RouteChoice,
    urgency: Urgency,
    waiting: Waiting,
) -> Route {
    let (host, least_staged) = match copy.direction {
        Direction::Upload if urgency == Urgency::Urgent => {
            (copy.source, LEAST_STAGED_URGENT_UPLOAD)
        }
        Direction::Upload => (copy.source, LEAST_STAGED_UPLOAD),
        Direction::Download => (copy.destination, LEAST_STAGED_DOWNLOAD),
        Direction::OnDevice => return Route::OnDevice,
    };
    if copy.bytes == 0 {
        // There is nothing to wait for, as with pinned memory.
        return Route::Pinned;
    }
    let for_ordinary = match choice {
        RouteChoice::Auto if copy.bytes < least_staged => Route::Driver,
        RouteChoice::Auto | RouteChoice::Staged => Route::Staged,
        RouteChoice::Driver => Route::Driver,
    };
    // Asking the driver adds a sixth to a small copy, and here its answer would change no call.
    let kind = match (for_ordinary, waiting) {
        (Route::Driver, Waiting::Always) => backend.own_host_kind(host, copy.bytes),
        _ => backend.host_kind(host, copy.bytes),
    };
    Route::of(kind, for_ordinary)
}

impl Route {
    /// The way for host memory of this kind, given the way for ordinary memory.
    pub(crate) fn of(kind: HostKind, for_ordinary: Self) -> Self {
        match kind {
            HostKind::Pinned => Self::Pinned,
            HostKind::Mixed => Self::Staged,
            HostKind::Ordinary => for_ordinary,
        }
    }
}
