//! A thread's rounding mode, and whether it flushes subnormal numbers to zero. A program may change
//! both, as `torch.set_flush_denormal` does, and the threads that it then starts inherit them.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;

#[cfg(target_arch = "x86_64")]
const DEFAULT: u64 = 0x1f80;
#[cfg(not(target_arch = "x86_64"))]
const DEFAULT: u64 = 0;

/// While it exists, this thread rounds to the nearest number and keeps subnormal ones. Only
/// arithmetic on what is loaded and stored meanwhile is sure to happen within that time.
pub(super) struct DefaultFloatMode(u64);

impl DefaultFloatMode {
    pub(super) fn enter() -> Self {
        Self(replace(DEFAULT))
    }
}

impl Drop for DefaultFloatMode {
    fn drop(&mut self) {
        replace(self.0);
    }
}

fn replace(mode: u64) -> u64 {
    #[allow(unused_mut, unused_assignments, reason = "each processor needs one of the two")]
    let mut old = DEFAULT;
    // SAFETY: it sets the mode that Rust assumes, or the one that the thread came with. Only `old`
    // is written.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &raw const mode, options(nostack));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        asm!("mrs {}, fpcr", "msr fpcr, {}", out(reg) old, in(reg) mode, options(nostack));
    }
    old
}
