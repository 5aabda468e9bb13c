//! Vector copy loops. One core's rate is bound by how many cache misses it keeps in flight, and the
//! hardware prefetcher stops at each page. So the loops prefetch the next block of pages, and
//! non-temporal ones work on four pages side by side.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::ptr::copy_nonoverlapping;

use super::lines::{self, LINE};
use super::stores::StorePolicy;

/// The prefetcher stops at these bounds, whatever the size of the pages that are mapped.
const PAGE: usize = 4 << 10;
const PAGES: usize = 4;
const BLOCK: usize = PAGES * PAGE;
/// How far ahead a cached copy asks for ownership of its destination.
const OWN_AHEAD: usize = 32 * LINE;

/// Values come only from [`Self::supported`], so the processor has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// What every processor of its kind has: SSE2, or NEON on aarch64.
    Baseline,
}

impl InstructionSet {
    /// The fastest first.
    pub(super) fn supported() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let extensions = {
            let avx512 = is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512dq")
                && is_x86_feature_detected!("avx512vl");
            [avx512.then_some(Self::Avx512), is_x86_feature_detected!("avx2").then_some(Self::Avx2)]
        };
        #[cfg(not(target_arch = "x86_64"))]
        let extensions: [Option<Self>; 0] = [];
        extensions.into_iter().flatten().chain([Self::Baseline])
    }

    pub(super) fn best() -> Self {
        Self::supported().next().unwrap_or(Self::Baseline)
    }

    /// Copies `len` bytes. Afterwards they are ordered like plain stores, in every mode.
    ///
    /// # Safety
    /// As for [`copy_nonoverlapping`].
    pub(super) unsafe fn copy(
        self,
        source: *const u8,
        destination: *mut u8,
        len: usize,
        stores: StorePolicy,
    ) {
        let [cached, demoted, non_temporal]: [unsafe fn(_, _, _); 3] = match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => [avx512::<false, false>, avx512::<false, true>, avx512::<true, false>],
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => [avx2::<false, false>, avx2::<false, true>, avx2::<true, false>],
            Self::Baseline => {
                [baseline::<false, false>, baseline::<false, true>, baseline::<true, false>]
            }
        };
        let head = (destination.addr().wrapping_neg() % LINE).min(len);
        let body = (len - head) / BLOCK * BLOCK;
        let tail = head + body;
        // SAFETY: the three parts tile `0..len`, `head` aligns the body, and the processor has the loop.
        unsafe {
            let copy_body = match stores {
                StorePolicy::Plain => return copy_nonoverlapping(source, destination, len),
                StorePolicy::Cached => cached,
                StorePolicy::Demoted => demoted,
                StorePolicy::NonTemporal => non_temporal,
            };
            copy_nonoverlapping(source, destination, head);
            copy_body(source.add(head), destination.add(head), body);
            copy_nonoverlapping(source.add(tail), destination.add(tail), len - tail);
        }
    }
}

/// Calls `copy_line` with the offset of each line in `len` bytes, which are whole blocks.
#[inline(always)]
fn for_each_line<const NON_TEMPORAL: bool, const DEMOTES: bool>(
    source: *const u8,
    destination: *mut u8,
    len: usize,
    copy_line: impl Fn(usize),
) {
    let pages = if NON_TEMPORAL { PAGES } else { 1 };
    for block in (0..len).step_by(pages * PAGE) {
        for column in (0..PAGE).step_by(LINE) {
            for page in 0..pages {
                let at = block + page * PAGE + column;
                lines::prefetch(source.wrapping_add(at + pages * PAGE));
                if !NON_TEMPORAL && at + OWN_AHEAD < len {
                    lines::prefetch_to_write(destination.wrapping_add(at + OWN_AHEAD));
                }
                copy_line(at);
                if DEMOTES {
                    lines::demote_behind(destination.wrapping_add(at));
                }
            }
        }
    }
    if NON_TEMPORAL {
        lines::store_fence();
    }
}

/// # Safety
/// As for [`copy_nonoverlapping`]; `destination` is aligned to a line, and `len` is whole blocks.
unsafe fn baseline<const NON_TEMPORAL: bool, const DEMOTES: bool>(
    source: *const u8,
    destination: *mut u8,
    len: usize,
) {
    // SAFETY: each line lies within both ranges, and is aligned in the destination.
    for_each_line::<NON_TEMPORAL, DEMOTES>(source, destination, len, |at| unsafe {
        if NON_TEMPORAL {
            lines::copy_non_temporal(source.add(at), destination.add(at))
        } else {
            copy_nonoverlapping(source.add(at), destination.add(at), LINE)
        }
    });
}

/// # Safety
/// As for [`baseline`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn avx2<const NON_TEMPORAL: bool, const DEMOTES: bool>(
    source: *const u8,
    destination: *mut u8,
    len: usize,
) {
    // SAFETY: as in `baseline`.
    for_each_line::<NON_TEMPORAL, DEMOTES>(source, destination, len, |line| unsafe {
        for at in [line, line + LINE / 2] {
            let (half, place) =
                (_mm256_loadu_si256(source.add(at).cast()), destination.add(at).cast());
            if NON_TEMPORAL {
                _mm256_stream_si256(place, half)
            } else {
                _mm256_store_si256(place, half)
            }
        }
    });
}

/// # Safety
/// As for [`baseline`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
unsafe fn avx512<const NON_TEMPORAL: bool, const DEMOTES: bool>(
    source: *const u8,
    destination: *mut u8,
    len: usize,
) {
    // SAFETY: as in `baseline`.
    for_each_line::<NON_TEMPORAL, DEMOTES>(source, destination, len, |at| unsafe {
        let (line, place) = (_mm512_loadu_si512(source.add(at).cast()), destination.add(at).cast());
        if NON_TEMPORAL {
            _mm512_stream_si512(place, line)
        } else {
            _mm512_store_si512(place, line)
        }
    });
}
