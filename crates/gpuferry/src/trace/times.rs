//! Sets of moments, in seconds.

use std::ops::Range;

use super::Span;

/// Disjoint ranges, in order.
#[derive(Clone, Debug, Default)]
pub(super) struct Times(Vec<Range<f64>>);

impl Times {
    /// When at least one of the spans runs.
    pub(super) fn of<'a>(spans: impl IntoIterator<Item = &'a Span>) -> Self {
        let range = |span: &Span| span.start.as_secs_f64()..span.end.max(span.start).as_secs_f64();
        Self(spans.into_iter().map(range).collect()).bridged(0.0)
    }

    /// The same with its gaps of up to `gap` filled.
    pub(super) fn bridged(mut self, gap: f64) -> Self {
        self.0.sort_by(|a, b| a.start.total_cmp(&b.start));
        self.0.dedup_by(|next, kept| {
            let joins = next.start <= kept.end + gap;
            if joins {
                kept.end = kept.end.max(next.end);
            }
            joins
        });
        self
    }

    pub(super) fn ranges(&self) -> &[Range<f64>] {
        &self.0
    }

    pub(super) fn length(&self) -> f64 {
        self.0.iter().fold(0.0, |sum, range| sum + (range.end - range.start))
    }

    /// The length of the part that lies outside `other`.
    pub(super) fn length_outside(&self, other: &Self) -> f64 {
        (Self([&self.0[..], &other.0].concat()).bridged(0.0).length() - other.length()).max(0.0)
    }
}
