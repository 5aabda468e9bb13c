//! A report as Chrome's trace JSON. Each trace is a process there, and each lane a thread or more.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::lanes::lanes;
use super::{Curve, Machine, MemoryKind, Report, Span, SpanKind, Trace, words};
use crate::backend::StreamKind;
use crate::error::{Error, Result};
use crate::route::Route;

/// Raise it when an older reader would misread a file, and keep reading the older formats.
const FORMAT: u64 = 1;
const MOST_BYTES: u64 = 1 << 30;
/// About 30 years.
const MOST_MICROSECONDS: f64 = 1e15;
/// The rows that a lane may take for spans that overlap without nesting.
const MOST_ROWS: usize = 32;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct File<Events, Contents> {
    /// It comes first, as Perfetto stops at a key that it doesn't know.
    trace_events: Events,
    other_data: OtherData<Contents>,
}

#[derive(Serialize, Deserialize)]
struct OtherData<Contents> {
    gpuferry: Contents,
}

#[derive(Deserialize)]
struct Version {
    format: u64,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    format: u64,
    /// The first is process 1.
    traces: Vec<Head>,
    curves: Vec<Curve>,
}

#[derive(Serialize, Deserialize)]
struct Head {
    name: String,
    machine: Machine,
    dropped: usize,
    overhead_us: f64,
}

/// A span if its phase is `X`. The others name and order the rows.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Event {
    ph: Arc<str>,
    pid: usize,
    tid: usize,
    name: Arc<str>,
    #[serde(skip_serializing_if = "is_default")]
    cat: Option<SpanKind>,
    ts: f64,
    #[serde(skip_serializing_if = "is_default")]
    dur: Option<f64>,
    args: Details,
}

macro_rules! details {
    (of_spans { $($field:ident: $kind:ty),* } of_rows { $($other:ident: $other_kind:ty),* }) => {
        #[derive(Default, Serialize, Deserialize)]
        #[serde(default)]
        struct Details {
            $(#[serde(skip_serializing_if = "is_default")] $field: $kind,)*
            $(#[serde(skip_serializing_if = "is_default")] $other: $other_kind,)*
        }

        impl Details {
            fn of(span: &Span) -> Self {
                Self { $($field: span.$field.clone(),)* ..Self::default() }
            }

            fn into_span(self) -> Span {
                Span { $($field: self.$field,)* ..Span::default() }
            }
        }
    };
}
details! {
    of_spans {
        stream: Option<Arc<str>>, thread: Option<Arc<str>>, bytes: usize, padding_bytes: usize,
        route: Option<Route>, memory: Option<MemoryKind>, chunk: Option<usize>,
        stream_kind: Option<StreamKind>, row_bytes: Option<usize>, copy_bytes: usize, blocking: bool,
        run: Option<u64>, depth: Option<usize>
    }
    of_rows { name: Option<String>, sort_index: Option<usize> }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

fn duration(microseconds: f64) -> Result<Duration> {
    if !(0.0..MOST_MICROSECONDS).contains(&microseconds) {
        return Err(damaged(format_args!("it has a time of {microseconds:e} µs")));
    }
    Ok(Duration::from_nanos((microseconds * 1e3).round() as u64))
}

fn damaged(problem: impl std::fmt::Display) -> Error {
    let problem = words::plain(&problem.to_string());
    Error::InvalidTrace {
        problem: format!("the trace is damaged ({problem:.200}); record it again"),
    }
}

impl Report {
    /// Chrome's trace JSON, which [Perfetto](https://ui.perfetto.dev) opens. It holds the whole report,
    /// and every later release reads it.
    pub fn to_json(&self) -> String {
        let head = |trace: &Trace| Head {
            name: trace.name.clone(),
            machine: trace.machine.clone(),
            dropped: trace.dropped,
            overhead_us: microseconds(trace.overhead),
        };
        let traces = self.traces.iter().map(head).collect();
        let gpuferry = Contents { format: FORMAT, traces, curves: self.curves.clone() };
        let mut trace_events = Vec::new();
        for (trace, pid) in self.traces.iter().zip(1..) {
            add_events(&mut trace_events, trace, pid);
        }
        let file = File { trace_events, other_data: OtherData { gpuferry } };
        serde_json::to_string(&file).expect("its keys are all strings") + "\n"
    }

    /// Reads what [`to_json`](Self::to_json) gave, up to 1 GiB of it.
    pub fn read_json(reader: impl Read) -> Result<Self> {
        let invalid = |problem: String| Error::InvalidTrace { problem };
        let text =
            read_text(reader).map_err(|error| invalid(format!("can't read the trace: {error}")))?;
        if text.len() as u64 > MOST_BYTES {
            return Err(invalid(format!(
                "the trace has over {MOST_BYTES} bytes; record fewer spans"
            )));
        }
        let format = match serde_json::from_slice::<File<serde::de::IgnoredAny, Version>>(&text) {
            Ok(file) => file.other_data.gpuferry.format,
            Err(error) if text.starts_with(b"{") && !error.is_data() => return Err(damaged(error)),
            Err(_) => {
                return Err(invalid(
                    "this is no trace of gpuferry's; give the JSON that it wrote, in UTF-8, and open a page in a browser".into(),
                ));
            }
        };
        if format != FORMAT {
            return Err(invalid(format!(
                "the trace has format {format}, and this gpuferry reads format {FORMAT}; upgrade gpuferry"
            )));
        }
        let file: File<Vec<Event>, Contents> = serde_json::from_slice(&text).map_err(damaged)?;
        assemble(file.trace_events, file.other_data.gpuferry)
    }
}

/// It reads no further than the first block of what can't be a JSON object.
fn read_text(reader: impl Read) -> io::Result<Vec<u8>> {
    let (mut reader, mut text) = (BufReader::new(reader.take(MOST_BYTES + 1)), Vec::new());
    let start = reader.fill_buf()?;
    let content = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii_start();
    if content.first().is_none_or(|&first| first == b'{') {
        let skipped = start.len() - content.len();
        reader.consume(skipped);
        reader.read_to_end(&mut text)?;
    }
    Ok(text)
}

fn assemble(events: Vec<Event>, contents: Contents) -> Result<Report> {
    let empty = |Head { name, machine, dropped, overhead_us }| {
        Ok(Trace { name, machine, spans: Vec::new(), dropped, overhead: duration(overhead_us)? })
    };
    let mut traces = contents.traces.into_iter().map(empty).collect::<Result<Vec<_>>>()?;
    for Event { ph, pid, name, cat, ts, dur, args, .. } in events {
        if &*ph == "X" {
            let trace = traces.get_mut(pid.wrapping_sub(1));
            let trace = trace.ok_or_else(|| damaged(format_args!("it has no process {pid}")))?;
            let (kind, dur) = cat.zip(dur).ok_or_else(|| damaged("a span lacks `cat` or `dur`"))?;
            let start = duration(ts)?;
            trace.spans.push(Span {
                kind,
                name,
                start,
                end: start + duration(dur)?,
                ..args.into_span()
            });
        }
    }
    traces.iter_mut().for_each(|trace| trace.spans.sort_by_key(Span::order));
    Ok(Report { traces, curves: contents.curves })
}

fn add_events(events: &mut Vec<Event>, trace: &Trace, pid: usize) {
    let (span_phase, row_phase) = (Arc::<str>::from("X"), Arc::<str>::from("M"));
    let about = |tid, what: &str, args| Event {
        ph: row_phase.clone(),
        pid,
        tid,
        name: what.into(),
        args,
        ..Event::default()
    };
    let named = |name: &str| Details { name: Some(name.into()), ..Details::default() };
    events.push(about(0, "process_name", named(&trace.name)));
    // Perfetto takes a thread with a process's number for that process's main thread.
    let mut tid = pid * 1_000_000;
    for lane in lanes(trace, usize::MAX) {
        for row in nested_rows(lane.spans) {
            tid += 1;
            events.push(about(tid, "thread_name", named(&lane.name)));
            events.push(about(
                tid,
                "thread_sort_index",
                Details { sort_index: Some(tid), ..Details::default() },
            ));
            events.extend(row.into_iter().map(|span| Event {
                ph: span_phase.clone(),
                pid,
                tid,
                name: span.name.clone(),
                cat: Some(span.kind),
                ts: microseconds(span.start),
                dur: Some(microseconds(span.duration())),
                args: Details::of(span),
            }));
        }
    }
}

/// The format wants the spans of one thread to nest or to be apart.
fn nested_rows(mut spans: Vec<&Span>) -> Vec<Vec<&Span>> {
    spans.sort_by_key(|span| span.order());
    // Each row has its spans, and the ends of those that are open.
    let mut rows = Vec::<(Vec<&Span>, Vec<Duration>)>::new();
    for span in spans {
        let fits = |(_, open): &mut (_, Vec<Duration>)| {
            while open.pop_if(|end| *end <= span.start).is_some() {}
            open.last().is_none_or(|&end| span.end <= end)
        };
        let index = rows.iter_mut().position(fits).unwrap_or(rows.len().min(MOST_ROWS - 1));
        rows.resize_with(rows.len().max(index + 1), Default::default);
        rows[index].0.push(span);
        rows[index].1.push(span.end);
    }
    rows.into_iter().map(|(spans, _)| spans).collect()
}

#[cfg(test)]
mod tests;
