//! The kinds of store that a host copy can use.

/// How a copy treats its destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StorePolicy {
    /// As `memcpy` does, which is best when both sides are in this core's cache.
    Plain,
    /// Through the cache, from a source that is not in it, for a device to read next.
    Cached,
    /// The same, and then on from this core's caches to the last-level one. That slows the core down.
    Demoted,
    /// Around the cache, which saves fetching each line before overwriting it.
    NonTemporal,
}
