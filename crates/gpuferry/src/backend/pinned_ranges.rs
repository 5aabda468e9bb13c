//! The host ranges that were pinned through gpuferry.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::RwLock;

use super::HostKind;

pub(super) struct PinnedRanges {
    by_start: RwLock<BTreeMap<usize, Pinned>>,
    total_bytes: AtomicUsize,
}

struct Pinned {
    len: usize,
    /// The process's number of forks when it was pinned, if one more would part it from the device.
    forks: Option<usize>,
}

impl PinnedRanges {
    pub(super) const fn new() -> Self {
        Self { by_start: RwLock::new(BTreeMap::new()), total_bytes: AtomicUsize::new(0) }
    }

    /// With `forks`, the range counts as pinned only while `kind` is given that number.
    pub(super) fn insert(&self, address: usize, len: usize, forks: Option<usize>) {
        self.by_start.write().insert(address, Pinned { len, forks });
        self.total_bytes.fetch_add(len, Ordering::Relaxed);
    }

    pub(super) fn remove(&self, address: usize) {
        if let Some(Pinned { len, .. }) = self.by_start.write().remove(&address) {
            self.total_bytes.fetch_sub(len, Ordering::Relaxed);
        }
    }

    pub(super) fn total_bytes(&self) -> usize {
        self.total_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn kind(&self, address: usize, bytes: usize, forks: usize) -> HostKind {
        let (end, ranges) = (address + bytes, self.by_start.read());
        let Some((&start, pinned)) = ranges.range(..end).next_back() else {
            return HostKind::Pageable;
        };
        let is_intact = pinned.forks.is_none_or(|then| then == forks);
        if start <= address && end <= start + pinned.len && is_intact {
            HostKind::Pinned
        } else if address < start + pinned.len {
            HostKind::Mixed
        } else {
            HostKind::Pageable
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_that_a_fork_has_moved_is_kept_from_the_driver() {
        let ranges = PinnedRanges::new();
        ranges.insert(4096, 4096, Some(3));
        ranges.insert(8192, 4096, None);
        let kinds = |forks| [4096, 8192].map(|address| ranges.kind(address, 100, forks));
        assert_eq!(kinds(3), [HostKind::Pinned; 2]);
        assert_eq!(kinds(4), [HostKind::Mixed, HostKind::Pinned]);
    }
}
