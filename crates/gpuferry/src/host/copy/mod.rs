//! Host copies, by the fastest loop that the processor has.

mod blocks;
mod lines;
mod pack;
mod rows;
#[cfg(target_arch = "x86_64")]
mod shuffle;
mod stores;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(crate) use self::blocks::block;
pub(crate) use self::lines::LINE;
pub(crate) use self::stores::StorePolicy;

/// Copies `len` bytes. Afterwards they are ordered like plain stores, in every mode.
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
