//! The latest spans of one recording, and their making into a trace.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::trace::{Machine, Span, SpanKind, Trace};

/// Work that starts this long after it could have has waited for something.
const LEAST_STREAM_WAIT: Duration = Duration::from_micros(30);

#[derive(Clone)]
pub(super) struct Entry {
    /// It lacks its times.
    pub(super) span: Span,
    pub(super) queued: Instant,
    pub(super) time: Range<Instant>,
    /// It has no event at its start, as all that it can wait for has spans.
    pub(super) follows: bool,
    pub(super) overhead: Duration,
}

pub(super) struct SpanBuffer {
    began: Instant,
    max_spans: usize,
    /// By start and by arrival, since the device's spans arrive long after the host's.
    entries: BTreeMap<(Instant, u64), Arc<Entry>>,
    arrived: u64,
    pub(super) dropped: usize,
}

impl SpanBuffer {
    pub(super) fn new(max_spans: usize) -> Self {
        Self { began: Instant::now(), max_spans, entries: BTreeMap::new(), arrived: 0, dropped: 0 }
    }

    pub(super) fn covers(&self, queued: Instant) -> bool {
        queued >= self.began
    }

    pub(super) fn push(&mut self, entry: Arc<Entry>) {
        self.arrived += 1;
        self.entries.insert((entry.time.start, self.arrived), entry);
        self.limit(self.max_spans);
    }

    pub(super) fn limit(&mut self, max_spans: usize) {
        self.max_spans = max_spans;
        while self.entries.len() > max_spans {
            self.entries.pop_first();
            self.dropped += 1;
        }
    }

    pub(super) fn snapshot(&self, unfinished: usize) -> Snapshot {
        let entries = self.entries.values().cloned().collect();
        Snapshot { entries, max_spans: self.max_spans, dropped: self.dropped + unfinished }
    }
}

/// A buffer's content at one moment, which can be worked on without the recorder's lock.
pub(super) struct Snapshot {
    entries: Vec<Arc<Entry>>,
    max_spans: usize,
    dropped: usize,
}

impl Snapshot {
    pub(super) fn into_trace(self, name: String, machine: Machine) -> Trace {
        let mut entries = Vec::from_iter(self.entries.into_iter().map(Arc::unwrap_or_clone));
        let overhead = entries.iter().map(|entry| entry.overhead).sum();
        infer_starts(&mut entries);
        entries.retain(|Entry { span, time, .. }| {
            span.kind != SpanKind::StreamWait || time.end > time.start + LEAST_STREAM_WAIT
        });
        entries.extend(stream_waits(&entries));
        entries.sort_by_key(|entry| entry.time.start);
        let cut = entries.len().saturating_sub(self.max_spans);
        entries.drain(..cut);

        let zero = entries.first().map_or_else(Instant::now, |first| first.time.start);
        let timed = |Entry { span, time, .. }| Span {
            start: time.start - zero,
            end: time.end - zero,
            ..span
        };
        let mut spans = Vec::from_iter(entries.into_iter().map(timed));
        spans.sort_by_key(Span::order);
        Trace { name, machine, spans, dropped: self.dropped + cut, overhead }
    }
}

/// One that `follows` starts when it is queued, when the one before it in its line has ended, and
/// when its chunk is through the stages before.
fn infer_starts(entries: &mut [Entry]) {
    entries.sort_by_key(|entry| entry.time.end);
    let (mut lines, mut chunks) =
        (HashMap::new(), HashMap::<(u64, usize), [Option<Instant>; 3]>::new());
    for Entry { span, time, follows, .. } in entries {
        let (stage, run) = match span.kind {
            SpanKind::Upload => (0, None),
            SpanKind::Download => (2, None),
            kind if kind.computes() || kind == SpanKind::StreamWait => (1, span.run),
            _ => continue,
        };
        let chunk = span.run.zip(span.chunk);
        if *follows {
            let end_of = |chunk: Option<_>, stage: usize| chunks.get(&chunk?)?[stage];
            // The rest of a closure's work comes after that closure's kernels too.
            let stages = stage + usize::from(span.kind == SpanKind::StreamWait);
            let fed = (0..stages).map(|before| end_of(chunk, before)).max().flatten();
            let ready = lines.insert((stage, run), time.end).max(fed);
            time.start = ready.map_or(time.start, |ready| ready.max(time.start));
        }
        if let Some(chunk) = chunk {
            chunks.entry(chunk).or_default()[stage] = Some(time.end);
        }
    }
}

/// Timing each wait would take two more events, and would miss those that CUDA makes by itself.
fn stream_waits(entries: &[Entry]) -> Vec<Entry> {
    let is_work =
        |entry: &&Entry| !entry.span.kind.is_on_thread() && !entry.span.kind.is_host_copy();
    let mut work = Vec::from_iter(entries.iter().filter(is_work));
    work.sort_by_key(|entry| entry.time.start);
    let (mut ends, mut waits) = (HashMap::new(), Vec::new());
    for entry @ Entry { span, queued, time, .. } in work {
        let end = ends.entry(&span.stream).or_insert(*queued);
        let ready = (*queued).max(std::mem::replace(end, time.end.max(*end)));
        if time.start > ready + LEAST_STREAM_WAIT {
            let Span { stream, stream_kind, chunk, run, .. } = span.clone();
            let (kind, name) = (SpanKind::StreamWait, format!("wait before {}", span.name).into());
            let span = Span { kind, name, stream, stream_kind, chunk, run, ..Span::default() };
            waits.push(Entry { span, time: ready..time.start, overhead: Duration::ZERO, ..*entry });
        }
    }
    waits
}
