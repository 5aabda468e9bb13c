//! What the processor can be told about single cache lines. It knows x86-64 and aarch64.

#[cfg(target_arch = "aarch64")]
use std::arch::{aarch64::*, asm};
#[cfg(target_arch = "x86_64")]
use std::arch::{asm, x86_64::*};

pub(crate) const LINE: usize = 64;
/// A line is demoted this long after its stores, which have reached the cache by then.
const DEMOTION_LAG: usize = 16 * LINE;

/// Whether [`demote_behind`] does anything. Xeons have it from Sapphire Rapids on.
pub(crate) fn can_demote() -> bool {
    #[cfg(target_arch = "x86_64")]
    #[allow(unused_unsafe, reason = "newer compilers take these for safe")]
    // SAFETY: every x86-64 processor has `cpuid`, and leaf 7 is read only if it exists.
    return unsafe { __cpuid(0).eax >= 7 && __cpuid_count(7, 0).ecx >> 25 & 1 == 1 };
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Moves a line that was written a little before this one from the core's own caches to the
/// last-level one. A device reads it three times as fast from there.
#[inline(always)]
pub(super) fn demote_behind(address: *const u8) {
    demote(address.wrapping_sub(DEMOTION_LAG));
}

/// The same for the line at this address.
#[inline(always)]
pub(super) fn demote(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is a hint, like a prefetch. Processors that lack it take it for a `nop`.
    unsafe {
        asm!("cldemote [{}]", in(reg) _line, options(readonly, nostack, preserves_flags));
    }
}

#[inline(always)]
pub(super) fn prefetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes no memory, whatever the address.
    unsafe {
        _mm_prefetch::<_MM_HINT_T1>(_address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        asm!("prfm pldl2keep, [{}]", in(reg) _address, options(readonly, nostack, preserves_flags));
    }
}

/// Asks for ownership of a line that is about to be written.
#[inline(always)]
pub(super) fn prefetch_to_write(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as in `prefetch`.
    unsafe {
        asm!("prefetchw [{}]", in(reg) _address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as in `prefetch`.
    unsafe {
        asm!("prfm pstl1keep, [{}]", in(reg) _address, options(readonly, nostack, preserves_flags));
    }
}

/// Copies a line around the cache.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`]. `destination` is aligned to a line, and nothing touches
/// it again before [`store_fence`].
#[inline(always)]
pub(super) unsafe fn copy_non_temporal(source: *const u8, destination: *mut u8) {
    #[cfg(target_arch = "x86_64")]
    for at in (0..LINE).step_by(16) {
        // SAFETY: the caller's promise.
        unsafe {
            _mm_stream_si128(destination.add(at).cast(), _mm_loadu_si128(source.add(at).cast()))
        };
    }
    #[cfg(target_arch = "aarch64")]
    for at in [0, LINE / 2] {
        // SAFETY: the caller's promise. The instruction writes just these 32 bytes.
        unsafe {
            let uint8x16x2_t(low, high) = vld1q_u8_x2(source.add(at));
            asm!(
                "stnp {:q}, {:q}, [{}]",
                in(vreg) low, in(vreg) high, in(reg) destination.add(at),
                options(nostack, preserves_flags),
            );
        }
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    // SAFETY: the caller's promise.
    unsafe {
        std::ptr::copy_nonoverlapping(source, destination, LINE)
    };
}

/// Orders this thread's non-temporal stores before its later ones. On aarch64 they need no more than
/// plain ones do.
#[inline(always)]
pub(super) fn store_fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has it.
    unsafe {
        _mm_sfence();
    }
}
