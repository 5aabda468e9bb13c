//! Converts runs of elements. It takes a few at a time through the casts, so that what lies between
//! those stays in the core's first cache, and the next lines of the source can be asked for meanwhile.

use std::ptr::copy_nonoverlapping;

use tinyvec::ArrayVec;

use super::casts::{Cast, casts};
use super::float_mode::DefaultFloatMode;
use super::lines::{self, LINE};
use super::stores::StorePolicy;
use super::vectors::InstructionSet;
use crate::layout::{Conversion, Side};

/// Their results make whole lines, in any type.
const ELEMENTS_AT_ONCE: usize = 128;
/// How far ahead a long run's source is prefetched.
const BYTES_AHEAD: usize = 8 << 10;

#[repr(align(64))]
struct Buffer([u8; ELEMENTS_AT_ONCE * size_of::<u64>()]);

pub(super) struct Converter {
    casts: ArrayVec<[Option<Cast>; 5]>,
    conversion: Conversion,
    buffers: [Buffer; 2],
    _mode: DefaultFloatMode,
}

impl Converter {
    pub(super) fn new(conversion: Conversion) -> Self {
        Self {
            casts: casts(&conversion, InstructionSet::best()),
            conversion,
            buffers: [(); 2].map(|()| Buffer([0; _])),
            _mode: DefaultFloatMode::enter(),
        }
    }

    /// Converts the elements that count as `bytes`. It prefetches as many at `later`, unless they
    /// are so many that it has to prefetch within them.
    ///
    /// # Safety
    /// As for [`block`](super::block). The caller issues the store fence.
    pub(super) unsafe fn convert(
        &mut self,
        [source, later]: [*const u8; 2],
        destination: *mut u8,
        bytes: usize,
        stores: StorePolicy,
    ) {
        let [read, written] =
            [Side::Source, Side::Destination].map(|side| self.conversion.element_bytes(side));
        let count = bytes >> self.conversion.counted_element_bytes().ilog2();
        let later =
            if count * read > BYTES_AHEAD { source.wrapping_add(BYTES_AHEAD) } else { later };
        // After these, the destination is aligned to a line, unless an element straddles each.
        let head = (destination.addr().wrapping_neg() % LINE) >> written.ilog2();
        let (mut done, mut step) = (0, if head > 0 { head } else { ELEMENTS_AT_ONCE });
        while done < count {
            step = step.min(count - done);
            for at in (done * read..(done + step) * read).step_by(LINE) {
                lines::prefetch(later.wrapping_add(at));
            }
            // SAFETY: the caller's promise, for some of the elements.
            unsafe {
                let (from, to) = (source.add(done * read), destination.add(done * written));
                if stores == StorePolicy::NonTemporal && to.addr().is_multiple_of(LINE) {
                    let (results, len) = (self.apply_casts(from, None, step), step * written);
                    let tail = len - len % LINE;
                    for at in (0..tail).step_by(LINE) {
                        lines::copy_non_temporal(results.add(at), to.add(at));
                    }
                    if tail < len {
                        copy_nonoverlapping(results.add(tail), to.add(tail), len - tail);
                    }
                } else {
                    self.apply_casts(from, Some(to), step);
                }
            }
            (done, step) = (done + step, ELEMENTS_AT_ONCE);
        }
    }

    /// Returns where the results are: at `destination`, or else in a buffer.
    ///
    /// # Safety
    /// As for [`Cast`], with at most [`ELEMENTS_AT_ONCE`].
    #[inline(always)]
    unsafe fn apply_casts(
        &mut self,
        mut source: *const u8,
        destination: Option<*mut u8>,
        count: usize,
    ) -> *const u8 {
        let buffers = self.buffers.each_mut().map(|buffer| buffer.0.as_mut_ptr());
        for (index, cast) in self.casts.iter().flatten().enumerate() {
            let is_last = index + 1 == self.casts.len();
            let results = destination.filter(|_| is_last).unwrap_or(buffers[index % 2]);
            // SAFETY: the caller's promise. The buffers take turns, and have room for any type.
            unsafe { cast(source, results, count) };
            source = results;
        }
        source
    }
}
