//! The host ranges that were pinned through gpuferry.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use parking_lot::RwLock;

use super::HostKind;

/// The length of each range, by its start.
pub(super) struct PinnedRanges(RwLock<BTreeMap<usize, usize>>);

impl PinnedRanges {
    pub(super) const fn new() -> Self {
        Self(RwLock::new(BTreeMap::new()))
    }

    pub(super) fn insert(&self, address: usize, bytes: usize) {
        self.0.write().insert(address, bytes);
    }

    pub(super) fn remove(&self, address: usize) {
        self.0.write().remove(&address);
    }

    pub(super) fn total_bytes(&self) -> usize {
        self.0.read().values().sum()
    }

    pub(super) fn kind(&self, address: usize, bytes: usize) -> HostKind {
        let end = address + bytes;
        match self.0.read().range(..end).next_back() {
            Some((&start, &len)) if start <= address && end <= start + len => HostKind::Pinned,
            Some((&start, &len)) if address < start + len => HostKind::Mixed,
            _ => HostKind::Pageable,
        }
    }
}
