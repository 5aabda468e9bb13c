//! The rectangles of a lane on the page. Spans that are too thin to point at share one.

use std::time::Duration;

use super::{Lane, kinds, meaning};
use crate::trace::words::{count, plain, rate, size, time};
use crate::trace::{Span, SpanKind};

/// About the pixels across a wide timeline. A lane with fewer spans of a kind draws each.
const RESOLUTION: u32 = 600;

pub(super) struct Mark {
    pub(super) kind: SpanKind,
    /// From the trace's start.
    pub(super) start: Duration,
    pub(super) end: Duration,
    /// How much of it the spans fill.
    pub(super) density: f64,
    pub(super) details: String,
}

/// In the order of drawing, so that a thread's waits lie on its pipelines, and work on waits.
pub(super) fn marks(lane: &Lane<'_>, zero: Duration, elapsed: Duration) -> Vec<Mark> {
    let mut marks = Vec::new();
    for kind in kinds(lane.spans.iter().copied()) {
        let mut spans = Vec::from_iter(lane.spans.iter().copied().filter(|span| span.kind == kind));
        spans.sort_by_key(|span| span.start);
        let step =
            if spans.len() > RESOLUTION as usize { elapsed / RESOLUTION } else { Duration::ZERO };
        let mut rest = &spans[..];
        while let [first, others @ ..] = rest {
            let joins = |span: &&&Span| span.start - first.start < step && span.duration() < step;
            let group;
            (group, rest) = rest.split_at(1 + others.iter().take_while(joins).count());
            marks.push(Mark::of(group, zero));
        }
    }
    marks
}

impl Mark {
    fn of(spans: &[&Span], zero: Duration) -> Self {
        let first = spans[0];
        let (start, end) =
            (first.start, spans.iter().fold(first.start, |end, span| end.max(span.end)));
        let busy: f64 = spans.iter().map(|span| span.duration().as_secs_f64()).sum();
        let bytes: f64 = spans.iter().map(|span| span.bytes as f64).sum();

        let word = meaning(first.kind).3;
        let mut lines = vec![match spans {
            [_] if *first.name == *word => word.into(),
            [_] => format!("{word}: {}", plain(&first.name)),
            _ => format!(
                "{word}: {}, the first `{}`",
                count(spans.len(), "span"),
                plain(&first.name)
            ),
        }];
        lines.push(format!("{}, from {}", time(busy), time((start - zero).as_secs_f64())));
        if bytes > 0.0 {
            lines.push(format!("{} at {}", size(bytes), rate(bytes / busy.max(1e-9))));
        }
        let traits = [
            first.stream.as_ref().map(|stream| format!("on {}", plain(stream))),
            first.chunk.map(|chunk| format!("chunk {chunk}")),
            first.route.map(|route| format!("{route} route")),
            first.memory.map(|memory| format!("{memory} memory")),
            (first.padding_bytes > 0)
                .then(|| format!("{} of padding", size(first.padding_bytes as f64))),
        ];
        lines.push(Vec::from_iter(traits.into_iter().flatten()).join(", "));
        let density = if spans.len() > 1 {
            (busy / (end - start).as_secs_f64().max(1e-9)).min(1.0)
        } else {
            1.0
        };
        let details = lines.join("\n").trim_end().into();
        Self { kind: first.kind, start: start - zero, end: end - zero, density, details }
    }
}
