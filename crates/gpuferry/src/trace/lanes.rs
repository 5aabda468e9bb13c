//! Sorts a trace's spans into the rows of a timeline.

use std::collections::HashMap;

use super::words::{count, plain};
use super::{Span, SpanKind, Trace};

pub(super) struct Lane<'a> {
    pub(super) name: String,
    pub(super) spans: Vec<&'a Span>,
}

/// In the order in which the data passes them, after the threads. There are at most `most`.
pub(super) fn lanes(trace: &Trace, most: usize) -> Vec<Lane<'_>> {
    let (mut positions, mut lanes) = (HashMap::new(), Vec::new());
    for span in &trace.spans {
        let (group, name) = match span.kind {
            kind if kind.is_on_thread() => (0, span.thread.as_deref().unwrap_or_default()),
            SpanKind::HostCopyUp => (1, "workers, up"),
            SpanKind::HostCopyDown => (3, "workers, down"),
            _ => (2, span.stream.as_deref().unwrap_or_default()),
        };
        let position = *positions.entry((group, name)).or_insert_with(|| {
            let name = if group == 0 { format!("thread {name}") } else { name.into() };
            lanes.push((group, Lane { name: plain(&name), spans: Vec::new() }));
            lanes.len() - 1
        });
        lanes[position].1.spans.push(span);
    }
    // A stream may be waiting before the work that feeds it has begun.
    let first_work = |lane: &Lane<'_>| {
        lane.spans.iter().find(|span| span.kind != SpanKind::StreamWait).map(|span| span.start)
    };
    lanes.sort_by_cached_key(|(group, lane)| (*group, first_work(lane)));
    let mut lanes = Vec::from_iter(lanes.into_iter().map(|(_, lane)| lane));
    if lanes.len() > most {
        let rest = lanes.split_off(most - 1);
        let name = count(rest.len(), "more lane");
        lanes.push(Lane { name, spans: rest.into_iter().flat_map(|lane| lane.spans).collect() });
    }
    lanes
}
