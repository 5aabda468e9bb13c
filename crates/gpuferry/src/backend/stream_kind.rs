//! CUDA's kinds of stream.
#![forbid(unsafe_code)]

use super::{StreamHandle, StreamTraits};

/// How CUDA orders a stream against others by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum StreamKind {
    /// It waits for no other stream unless it is told to.
    NonBlocking,
    /// Its work waits for the legacy stream's earlier work, and the reverse.
    Blocking,
    /// The legacy default stream, which all threads share. It takes turns with every stream that
    /// is not `NonBlocking`.
    Legacy,
    /// One thread's default stream. It orders as a `Blocking` one does.
    PerThread,
}

impl StreamKind {
    pub(crate) fn of(handle: StreamHandle, traits: StreamTraits) -> Self {
        match StreamHandle(handle.raw()) {
            StreamHandle::LEGACY => Self::Legacy,
            StreamHandle::PER_THREAD => Self::PerThread,
            _ if traits.blocking => Self::Blocking,
            _ => Self::NonBlocking,
        }
    }
}
