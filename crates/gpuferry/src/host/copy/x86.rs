//! AVX2 and AVX-512 copy loops. One core's rate is bound by how many cache misses it keeps in
//! flight, and the hardware prefetcher stops at each page. So the loops prefetch the next block of
//! pages, and non-temporal ones work on four pages side by side.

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

/// A loop that this processor can run.
#[derive(Clone, Copy)]
pub(super) struct VectorLoop(unsafe fn(*const u8, *mut u8, usize));

/// The fastest first.
pub(super) fn loops(stores: StorePolicy) -> impl Iterator<Item = VectorLoop> {
    let candidates = match stores {
        StorePolicy::Plain => None,
        StorePolicy::Cached => Some([VectorLoop(avx512::<false>), VectorLoop(avx2::<false>)]),
        StorePolicy::NonTemporal => Some([VectorLoop(avx512::<true>), VectorLoop(avx2::<true>)]),
    };
    let supported = [is_x86_feature_detected!("avx512f"), is_x86_feature_detected!("avx2")];
    candidates
        .into_iter()
        .flatten()
        .zip(supported)
        .filter_map(|(candidate, supported)| supported.then_some(candidate))
}

impl VectorLoop {
    /// # Safety
    /// As for [`copy_nonoverlapping`].
    pub(super) unsafe fn copy(self, source: *const u8, destination: *mut u8, len: usize) {
        let head = (destination.addr().wrapping_neg() % LINE).min(len);
        let body = (len - head) / BLOCK * BLOCK;
        let tail = head + body;
        // SAFETY: the three parts tile `0..len`, `head` aligns the body, and `loops` gives out only
        // what the processor supports.
        unsafe {
            copy_nonoverlapping(source, destination, head);
            self.0(source.add(head), destination.add(head), body);
            copy_nonoverlapping(source.add(tail), destination.add(tail), len - tail);
        }
    }
}

/// Calls `copy_line` with the offset of each line in `len` bytes, which are whole blocks.
#[inline(always)]
fn for_each_line<const NON_TEMPORAL: bool>(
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
            }
        }
    }
    if NON_TEMPORAL {
        lines::store_fence();
    }
}

/// # Safety
/// As for [`copy_nonoverlapping`]; `destination` is aligned to a line, and `len` is whole blocks.
#[target_feature(enable = "avx2")]
unsafe fn avx2<const NON_TEMPORAL: bool>(source: *const u8, destination: *mut u8, len: usize) {
    // SAFETY: each line lies within both ranges, and is aligned in the destination.
    for_each_line::<NON_TEMPORAL>(source, destination, len, |line| unsafe {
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
/// As for [`avx2`].
#[target_feature(enable = "avx512f")]
unsafe fn avx512<const NON_TEMPORAL: bool>(source: *const u8, destination: *mut u8, len: usize) {
    // SAFETY: as in `avx2`.
    for_each_line::<NON_TEMPORAL>(source, destination, len, |at| unsafe {
        let (line, place) = (_mm512_loadu_si512(source.add(at).cast()), destination.add(at).cast());
        if NON_TEMPORAL {
            _mm512_stream_si512(place, line)
        } else {
            _mm512_store_si512(place, line)
        }
    });
}
