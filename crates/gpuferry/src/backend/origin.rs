//! Which of the user's calls this thread works for, for the race checker's reports.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::panic::Location;

use super::StreamKey;

thread_local! {
    static CURRENT: Cell<Option<Origin>> = const { Cell::new(None) };
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    pub(crate) site: &'static Location<'static>,
    /// The stream that the user named, which may not be the one that does the work.
    pub(crate) stream: Option<StreamKey>,
}

/// Restores the origin from before when dropped.
#[must_use]
pub(crate) struct OriginGuard(Option<Origin>);

impl Origin {
    #[track_caller]
    pub(crate) fn caller(stream: Option<StreamKey>) -> Self {
        Self { site: Location::caller(), stream }
    }

    pub(crate) fn current() -> Self {
        CURRENT.get().unwrap_or(Self::caller(None))
    }

    pub(crate) fn attribute(self) -> OriginGuard {
        OriginGuard(CURRENT.replace(Some(self)))
    }
}

impl Drop for OriginGuard {
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}
