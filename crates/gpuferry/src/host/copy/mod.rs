//! Host copies, by the fastest loop that the processor has.

mod blocks;
mod lines;
mod pack;
mod rows;
#[cfg(target_arch = "x86_64")]
mod shuffle;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(crate) use self::blocks::block;
pub(crate) use self::lines::LINE;

/// How a copy treats its destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StorePolicy {
    /// As `memcpy` does, which is best when both sides are in this core's cache.
    Plain,
    /// Through the cache, from a source that is not in it.
    Cached,
    /// Around the cache, which saves fetching each line before overwriting it.
    NonTemporal,
}

/// Copies `len` bytes. Afterwards they are ordered like ordinary stores, in every mode.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
unsafe fn copy(source: *const u8, destination: *mut u8, len: usize, stores: StorePolicy) {
    #[cfg(target_arch = "x86_64")]
    if let Some(vector_loop) = x86::loops(stores).next() {
        // SAFETY: the caller's promise.
        return unsafe { vector_loop.copy(source, destination, len) };
    }
    let _ = stores;
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy_nonoverlapping(source, destination, len) }
}
