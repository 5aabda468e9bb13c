//! Constructed traces, on a machine whose link carries 50 GB/s each way and 80 both ways.

use std::time::Duration;

use super::{LinkTimes, Machine, MemoryKind, Span, SpanKind, Trace};
use crate::backend::StreamKind;
use crate::info::DeviceKind;
use crate::route::Route;

/// What the link moves in a millisecond.
pub(super) const MS: usize = 50_000_000;

pub(super) fn trace(spans: impl IntoIterator<Item = Span>) -> Trace {
    let times = |bytes: usize| {
        let at = |rates: [f64; 3]| rates.map(|rate| 8e-6 + bytes as f64 / (rate * 1e9));
        LinkTimes { bytes, pinned: at([50.0, 50.0, 40.0]), ordinary: at([45.0, 45.0, 32.0]) }
    };
    let link = Vec::from([4 << 10, 1 << 20, 128 << 20].map(times)).try_into().unwrap();
    let machine = Machine {
        interposed: false,
        device_name: "Sketch".into(),
        device_kind: DeviceKind::Cuda,
        copy_engines: 2,
        workers: 14,
        cores: 16,
        link,
    };
    let mut spans = Vec::from_iter(spans);
    spans.sort_by_key(Span::order);
    Trace { name: "test".into(), machine, spans, dropped: 0, overhead: Duration::ZERO }
}

/// Times are in milliseconds. A copy is of pinned memory, at the link's rate.
pub(super) fn span(kind: SpanKind, stream: &str, start: f64, length: f64) -> Span {
    let time = |ms: f64| Duration::from_nanos((ms * 1e6).round() as u64);
    let bytes =
        if kind.crosses_link() || kind.is_host_copy() { (length * MS as f64) as usize } else { 0 };
    Span {
        kind,
        name: kind.to_string().into(),
        start: time(start),
        end: time(start + length),
        stream: Some(stream.into()),
        stream_kind: Some(StreamKind::NonBlocking),
        thread: kind.is_on_thread().then(|| "main".into()),
        bytes,
        copy_bytes: bytes,
        route: (bytes > 0).then_some(Route::Pinned),
        memory: (bytes > 0).then_some(MemoryKind::Pinned),
        ..Span::default()
    }
}

pub(super) fn with_bytes(bytes: usize, span: Span) -> Span {
    Span { bytes, copy_bytes: bytes, ..span }
}

pub(super) fn pageable(route: Route, span: Span) -> Span {
    Span {
        route: Some(route),
        memory: Some(MemoryKind::Ordinary),
        blocking: span.run.is_none(),
        ..span
    }
}

/// An upload, a kernel and a download of these lengths, one after the other.
pub(super) fn serial(streams: [&str; 3], start: f64, lengths: [f64; 3]) -> Vec<Span> {
    let starts = [start, start + lengths[0], start + lengths[0] + lengths[1]];
    let kinds = [SpanKind::Upload, SpanKind::Kernel, SpanKind::Download];
    Vec::from(
        [0, 1, 2].map(|stage| span(kinds[stage], streams[stage], starts[stage], lengths[stage])),
    )
}

/// Chunks that start `period` apart.
pub(super) fn pipeline(chunks: usize, period: f64, lengths: [f64; 3]) -> Vec<Span> {
    let chunk = |index: usize| {
        let spans = serial(["up", "compute", "down"], index as f64 * period, lengths);
        spans.into_iter().map(move |span| Span { run: Some(1), chunk: Some(index), ..span })
    };
    (0..chunks).flat_map(chunk).collect()
}
