//! The measured times of copies, and what they predict for others. Times are in seconds.

use serde::{Deserialize, Serialize};

use super::MemoryKind;

/// How fast copies were on a machine, from pinned and from pageable memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Vec<LinkTimes>", into = "Vec<LinkTimes>")]
pub struct Link {
    /// At least two, by rising size.
    pub(super) sizes: Vec<LinkTimes>,
}

/// The seconds that blocking copies of one size take: up, down, and both at once.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LinkTimes {
    pub(crate) bytes: usize,
    pub(crate) pinned: [f64; 3],
    pub(crate) ordinary: [f64; 3],
}

/// Positions in [`LinkTimes`].
pub(super) const UP: usize = 0;
pub(super) const DOWN: usize = 1;
const BOTH: usize = 2;

impl LinkTimes {
    pub(super) fn of(&self, memory: MemoryKind) -> [f64; 3] {
        if memory == MemoryKind::Pinned { self.pinned } else { self.ordinary }
    }
}

impl Link {
    /// The rate of a large upload from pinned memory, in bytes a second.
    pub fn upload_rate(&self) -> f64 {
        self.rate(UP, MemoryKind::Pinned)
    }

    /// The rate of a large download to pinned memory, in bytes a second.
    pub fn download_rate(&self) -> f64 {
        self.rate(DOWN, MemoryKind::Pinned)
    }

    /// The sum of both rates while both run at once.
    pub fn both_ways_rate(&self) -> f64 {
        2.0 * self.rate(BOTH, MemoryKind::Pinned)
    }

    /// The rate that a long copy settles at, which in staging is above that of the whole.
    pub(super) fn rate(&self, way: usize, memory: MemoryKind) -> f64 {
        let [.., before, last] = self.sizes[..] else { unreachable!("there are two sizes") };
        let whole = last.bytes as f64 / last.of(memory)[way];
        if memory == MemoryKind::Pinned {
            return whole;
        }
        let settled =
            (last.bytes - before.bytes) as f64 / (last.of(memory)[way] - before.of(memory)[way]);
        settled.min(self.rate(way, MemoryKind::Pinned)).max(whole)
    }

    /// The time of one blocking copy.
    pub(super) fn time(&self, way: usize, memory: MemoryKind, bytes: f64) -> f64 {
        let point =
            |index: usize| (self.sizes[index].bytes as f64, self.sizes[index].of(memory)[way]);
        let above = self.sizes.partition_point(|size| (size.bytes as f64) < bytes);
        let (low, low_time) = point(above.saturating_sub(1));
        match above {
            0 => low_time,
            _ if above == self.sizes.len() => low_time + (bytes - low) / self.rate(way, memory),
            _ => {
                let (high, high_time) = point(above);
                low_time + (high_time - low_time) * (bytes - low) / (high - low)
            }
        }
    }

    /// The share of the shorter direction's time that still shows when both run at once.
    pub(super) fn contention(&self, memory: MemoryKind) -> f64 {
        let [up, down, both] = [UP, DOWN, BOTH].map(|way| self.rate(way, memory).recip());
        ((both - up.max(down)) / up.min(down)).clamp(0.0, 1.0)
    }
}

impl TryFrom<Vec<LinkTimes>> for Link {
    type Error = &'static str;

    fn try_from(sizes: Vec<LinkTimes>) -> Result<Self, Self::Error> {
        let rises = sizes.len() >= 2 && sizes.is_sorted_by(|a, b| 0 < a.bytes && a.bytes < b.bytes);
        let mut times = sizes.iter().flat_map(|size| size.pinned.into_iter().chain(size.ordinary));
        if rises && times.all(|time| (1e-9..1e6).contains(&time)) {
            return Ok(Self { sizes });
        }
        Err("the link needs two or more rising sizes, with times above zero")
    }
}

impl From<Link> for Vec<LinkTimes> {
    fn from(link: Link) -> Self {
        link.sizes
    }
}
