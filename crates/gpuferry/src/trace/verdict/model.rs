//! What work would take on a machine, going by its measured link. Times are in seconds.

use crate::trace::link::{DOWN, UP};
use crate::trace::times::Times;
use crate::trace::{Machine, MemoryKind, Span, SpanKind};

/// What a pipeline spends on each chunk, beside its bytes.
const CHUNK_COST: f64 = 15e-6;
/// What the span of a kernel or a fill holds beside its work.
const LAUNCH_COST: f64 = 7e-6;
/// Rows of these widths move at half the rate of flat memory, and none at less than this share.
/// They are fitted to the H100's table of shapes.
const HALVING_PINNED_ROW: f64 = 40.0;
const HALVING_PAGEABLE_ROW: f64 = 110.0;
const LEAST_ROW_SHARE: f64 = 0.25;

/// The direction of a copy or a host copy.
pub(super) fn way(span: &Span) -> usize {
    if matches!(span.kind, SpanKind::Upload | SpanKind::HostCopyUp) { UP } else { DOWN }
}

pub(super) fn memory(span: &Span) -> MemoryKind {
    span.memory.unwrap_or(MemoryKind::Pinned)
}

/// Some of a trace's spans.
pub(super) struct Work<'a>(pub(super) Vec<&'a Span>);

impl<'a> Work<'a> {
    pub(super) fn only(&self, keep: impl Fn(&Span) -> bool) -> Self {
        Self(self.0.iter().copied().filter(|span| keep(span)).collect())
    }

    pub(super) fn times(&self) -> Times {
        Times::of(self.0.iter().copied())
    }

    pub(super) fn time(&self, keep: impl Fn(&Span) -> bool) -> f64 {
        self.only(keep).times().length()
    }

    /// The time of the kernels, without what their number adds.
    pub(super) fn net_kernel_time(&self) -> f64 {
        let launches = self.only(|span| span.kind.computes());
        (launches.times().length() - launches.0.len() as f64 * LAUNCH_COST).max(0.0)
    }

    /// The time in each direction, host copies included.
    pub(super) fn transfer_times(&self) -> [f64; 2] {
        let transfers = self.only(|span| span.kind.crosses_link() || span.kind.is_host_copy());
        [UP, DOWN].map(|wanted| transfers.time(|span| way(span) == wanted))
    }

    /// A sum over the spans that cross the link, for each direction.
    pub(super) fn each_way(&self, term: impl Fn(&Span) -> f64) -> [f64; 2] {
        let mut sums = [0.0; 2];
        for span in self.0.iter().filter(|span| span.kind.crosses_link()) {
            sums[way(span)] += term(span);
        }
        sums
    }

    pub(super) fn total(&self, term: impl Fn(&Span) -> f64) -> f64 {
        self.each_way(term).iter().sum()
    }

    pub(super) fn bytes(&self) -> f64 {
        self.total(|span| span.bytes as f64)
    }

    /// The kind of memory that most of the bytes had.
    pub(super) fn main_memory(&self) -> MemoryKind {
        let pageable = self.only(|span| memory(span) == MemoryKind::Ordinary).bytes();
        if 2.0 * pageable > self.bytes() { MemoryKind::Ordinary } else { MemoryKind::Pinned }
    }
}

/// The share of the flat rate that rows of this width get.
pub(super) fn row_share(row_bytes: Option<usize>, memory: MemoryKind) -> f64 {
    let halving =
        if memory == MemoryKind::Pinned { HALVING_PINNED_ROW } else { HALVING_PAGEABLE_ROW };
    row_bytes.map_or(1.0, |row| (row as f64 / (row as f64 + halving)).max(LEAST_ROW_SHARE))
}

impl Machine {
    /// A span's bytes in their present shape, as part of a long copy from this kind of memory.
    pub(super) fn steady_time(&self, span: &Span, memory: MemoryKind) -> f64 {
        let share = row_share(span.row_bytes.filter(|_| span.padding_bytes == 0), memory);
        span.bytes as f64 / (self.link.rate(way(span), memory) * share)
    }

    /// Two directions at once, given their times alone.
    pub(super) fn together(&self, [up, down]: [f64; 2], memory: MemoryKind) -> f64 {
        let contention = if self.copy_engines < 2 { 1.0 } else { self.link.contention(memory) };
        up.max(down) + contention * up.min(down)
    }
}

/// Uploads, kernels and downloads that are cut into chunks and overlapped.
pub(super) struct Overlapped {
    longest: f64,
    /// What overlap can hide. Of this, one chunk's share still shows.
    pub(super) hidden: f64,
}

impl Overlapped {
    /// `together` is the time of both `transfers` at once.
    pub(super) fn new(transfers: [f64; 2], together: f64, kernels: f64) -> Self {
        let longest = together.max(kernels);
        Self { longest, hidden: (transfers[UP] + transfers[DOWN] + kernels - longest).max(0.0) }
    }

    pub(super) fn best_chunks(&self) -> f64 {
        (self.hidden / CHUNK_COST).sqrt().max(1.0)
    }

    pub(super) fn best_time(&self) -> f64 {
        self.longest + self.hidden / self.best_chunks() + CHUNK_COST * self.best_chunks()
    }
}
