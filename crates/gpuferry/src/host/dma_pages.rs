//! Pages that a device copies to and from, and what a fork does with them.
//!
//! Left to the kernel, a fork either copies all pinned pages, idle ones too, or shares them. In the
//! second case the parent's next write moves it to new pages, while the device stays on the old ones.
//! So the kernel is told to leave these pages out, and the child gets ordinary ones in their place: a
//! copy of those that hold a user's values, and zeros for the rest.

use std::cell::Cell;
use std::ffi::c_int;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use memmap2::{Advice, MmapMut};
use rangemap::{RangeMap, RangeSet};

use super::pages::{Pages, page_size};
use super::process;

/// The addresses of all such pages, and whether a child needs their contents.
type Inherited = RangeMap<usize, bool>;

/// The standard library's lock, since a child can unlock that without touching any other.
static INHERITED: LazyLock<Mutex<Inherited>> = LazyLock::new(|| {
    process::around_fork([before_fork, in_parent, in_child]);
    Mutex::default()
});
static CHILDREN: AtomicUsize = AtomicUsize::new(0);

thread_local!(static FORK: Cell<Option<Fork>> = const { Cell::new(None) });

/// Pages that stay where the device has them, whatever the process forks.
pub(crate) struct DmaPages(Pages);

impl DmaPages {
    pub(crate) fn new(pages: Pages) -> Self {
        let (range, mut inherited) =
            (whole_pages(pages.as_ptr().expose_provenance(), pages.len()), lock());
        leave_out_of_forks(&range);
        inherited.insert(range, false);
        Self(pages)
    }

    fn address(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }
}

impl Drop for DmaPages {
    fn drop(&mut self) {
        lock().remove(whole_pages(self.address(), self.0.len()));
    }
}

/// Says whether a child gets the contents of the `DmaPages` with this address and length.
pub(crate) fn set_inherited(address: usize, len: usize, is_inherited: bool) {
    let mut inherited = lock();
    // In a child, its parent's pages are ordinary ones.
    if inherited.contains_key(&address) {
        inherited.insert(whole_pages(address, len), is_inherited);
    }
}

pub(crate) fn contains(address: usize) -> bool {
    lock().contains_key(&address)
}

/// How often this process has forked since it began to watch.
pub(crate) fn children() -> usize {
    CHILDREN.load(Ordering::Relaxed)
}

/// Handlers that are added after this call run before ours, while other threads can still pin.
pub(crate) fn watch_forks() {
    LazyLock::force(&INHERITED);
}

fn lock() -> MutexGuard<'static, Inherited> {
    INHERITED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn whole_pages(address: usize, len: usize) -> Range<usize> {
    address..address + len.next_multiple_of(page_size())
}

/// Wiping keeps the child's addresses from other fork handlers, but gVisor doesn't know it.
pub(crate) fn leave_out_of_forks(range: &Range<usize>) {
    let _ = advise(range, libc::MADV_WIPEONFORK) || advise(range, libc::MADV_DONTFORK);
}

fn advise(range: &Range<usize>, advice: c_int) -> bool {
    // SAFETY: advice about forks changes neither contents nor permissions in this process.
    unsafe { libc::madvise(pointer(range.start), range.len(), advice) == 0 }
}

struct Fork {
    inherited: MutexGuard<'static, Inherited>,
    /// The child's pages for each run of adjacent ones. With no room for those, the kernel has to do.
    replacements: Vec<(Range<usize>, Option<MmapMut>)>,
}

extern "C" fn before_fork() {
    CHILDREN.fetch_add(1, Ordering::Relaxed);
    let inherited = lock();
    let runs: RangeSet<usize> = inherited.iter().map(|(range, _)| range.clone()).collect();
    let replace = |run: Range<usize>| {
        let Ok(mut copy) = MmapMut::map_anon(run.len()) else {
            advise(&run, libc::MADV_KEEPONFORK);
            advise(&run, libc::MADV_DOFORK);
            return (run, None);
        };
        // Advice for a part would split the mapping, and before Linux 6.17 `mremap` moves only one.
        let _ = copy.advise(Advice::HugePage);
        for (part, _) in inherited.overlapping(&run).filter(|&(_, &is_inherited)| is_inherited) {
            let place = copy.as_mut_ptr().wrapping_add(part.start - run.start);
            // SAFETY: the part lies within the run, and stays mapped while we hold the lock. What others
            // write meanwhile may be missed, as in the kernel's own copy.
            unsafe { libc::memcpy(place.cast(), pointer(part.start), part.len()) };
        }
        (run, Some(copy))
    };
    let replacements = runs.into_iter().map(replace).collect();
    let _ = FORK.try_with(|fork| fork.set(Some(Fork { inherited, replacements })));
}

extern "C" fn in_parent() {
    let Ok(Some(fork)) = FORK.try_with(Cell::take) else { return };
    for (run, _) in fork.replacements.iter().filter(|(_, copy)| copy.is_none()) {
        leave_out_of_forks(run);
    }
}

extern "C" fn in_child() {
    let Ok(Some(Fork { mut inherited, replacements })) = FORK.try_with(Cell::take) else { return };
    for (run, copy) in replacements {
        let Some(mut copy) = copy else { continue };
        let (len, flags) = (run.len(), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        let (from, to) = (copy.as_mut_ptr().cast(), pointer::<libc::c_void>(run.start));
        // SAFETY: the copy is ours alone, and takes the place of pages that this process didn't get.
        if unsafe { libc::mremap(from, len, len, flags, to) } != to {
            // The child would read wrong values.
            std::process::abort();
        }
    }
    inherited.clear();
}
