//! What the race checker reports.
#![forbid(unsafe_code)]

use std::fmt;
use std::ops::Range;

/// Two accesses to the same bytes, at least one of them a write, that nothing puts in order.
///
/// See [`DeviceBuilder::check_races`](crate::DeviceBuilder::check_races).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Race {
    /// The access whose call came first.
    pub earlier: RaceAccess,
    /// The access whose call came second.
    pub later: RaceAccess,
    /// Addresses that both touch. There may be more.
    pub addresses: Range<u64>,
}

/// One side of a [`Race`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RaceAccess {
    /// What it is, in words, such as "an upload".
    pub operation: String,
    /// Its stream's name. `None` for an allocation or a release, which the host does.
    pub stream: Option<String>,
    /// The call that queued it. For a release, the call that made the buffer.
    pub site: CallSite,
    /// Whether it writes.
    pub writes: bool,
}

/// A place in a program. It shows as `file:line`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct CallSite {
    /// The source file, as the compiler was given it.
    pub file: String,
    /// From 1.
    pub line: u32,
}

impl fmt::Display for CallSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

impl fmt::Display for Race {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { earlier, later, addresses: Range { start, end } } = self;
        writeln!(f, "a race on {} bytes at {start:#x}:\n  {earlier}\n  {later}", end - start)?;
        f.write_str("the missing wait: ")?;
        match (&earlier.stream, &later.stream) {
            (Some(first), Some(second)) => write!(
                f,
                "record an event on `{first}` after {}, and make `{second}` wait for it before {}",
                earlier.site, later.site
            ),
            (Some(stream), None) | (None, Some(stream)) => write!(
                f,
                "synchronize `{stream}` before the buffer is dropped, or take its pointer with Stream::with_raw"
            ),
            (None, None) => Ok(()),
        }
    }
}

impl fmt::Display for RaceAccess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operation, site, .. } = self;
        let verb = if self.writes { "written" } else { "read" };
        match &self.stream {
            Some(stream) => write!(f, "{verb} by {operation} on `{stream}`, queued at {site}"),
            None => write!(f, "{verb} by {operation} of the buffer made at {site}"),
        }
    }
}
