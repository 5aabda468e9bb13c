//! Anonymous memory, on huge pages where the system grants them: they fault in and register
//! with the driver many times faster than small ones.

use std::ops::Range;

use memmap2::{MmapMut, MmapRaw};

use super::parallel;
use crate::error::{Error, Result};

pub(crate) const PAGE: usize = 4 << 10;
pub(crate) const HUGE_PAGE: usize = 2 << 20;
/// Below this share, starting a thread costs more than it saves.
const LEAST_PER_THREAD: usize = 4 * HUGE_PAGE;

/// Page-aligned memory that starts as zeros.
pub(crate) struct Pages {
    mapping: MmapRaw,
    skipped: usize,
    len: usize,
}

impl Pages {
    pub(crate) fn new(len: usize) -> Result<Self> {
        // The slack is never touched, so it takes address space only.
        let alignment = if len >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let mapping = MmapMut::map_anon(len.saturating_add(alignment - 1));
        let mapping = mapping.map_err(|_| Error::OutOfHostMemory { requested: len })?;
        let start = mapping.as_ptr().addr();
        let pages = Self {
            mapping: mapping.into(),
            skipped: start.next_multiple_of(alignment) - start,
            len,
        };
        advise_huge(pages.as_ptr(), len);
        Ok(pages)
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_mut_ptr().wrapping_add(self.skipped)
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Faults every page in. The contents stay zero.
    pub(crate) fn touch(&mut self, threads: usize) {
        // SAFETY: the range lies in the mapping, is initialised, and `&mut self` makes it ours.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len) };
        in_parallel(bytes, threads, |part| {
            for byte in part.iter_mut().step_by(PAGE) {
                // SAFETY: it comes from a `&mut`. Volatile, since the value doesn't change.
                unsafe { std::ptr::write_volatile(byte, 0) };
            }
        });
    }
}

/// Asks for huge pages wherever one fits whole in the range.
pub(crate) fn advise_huge(start: *mut u8, len: usize) {
    let skipped = start.addr().next_multiple_of(HUGE_PAGE) - start.addr();
    let whole = len.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if whole > 0 {
        #[cfg(target_os = "linux")]
        // SAFETY: this advice changes no contents and no permissions, whatever the range.
        unsafe {
            libc::madvise(start.wrapping_add(skipped).cast(), whole, libc::MADV_HUGEPAGE);
        }
    }
}

/// Whether this process has memory at every address of the range.
pub(crate) fn are_mapped(range: &Range<usize>) -> bool {
    let start = range.start / page_size() * page_size();
    // SAFETY: with this flag the call only looks the range up.
    unsafe {
        libc::msync(std::ptr::without_provenance_mut(start), range.end - start, libc::MS_ASYNC) == 0
    }
}

/// Whether the page that holds this address would fault when it is touched.
pub(crate) fn is_fresh(address: usize) -> bool {
    let (page, mut state) = (address / page_size() * page_size(), 1);
    // SAFETY: it looks one page up, and writes one byte.
    unsafe { libc::mincore(std::ptr::without_provenance_mut(page), 1, &mut state) };
    state & 1 == 0
}

pub(super) fn page_size() -> usize {
    // SAFETY: it only returns a number.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Runs `work` over all of `bytes`, part by part, on as many of `threads` as can be started.
pub(crate) fn in_parallel(bytes: &mut [u8], threads: usize, work: impl Fn(&mut [u8]) + Sync) {
    let threads = threads.min(bytes.len() / LEAST_PER_THREAD);
    parallel::share_out(bytes.chunks_mut(HUGE_PAGE), threads, work);
}
