//! What the calls use to describe and time their work. While nothing records there are no labels,
//! and a call pays for one load of a flag.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::clock::{Anchor, Stamp};
use super::recorder::{Pending, Recorder};
use super::span_buffer::Entry;
use crate::backend::{StreamHandle, StreamKind};
use crate::host::process::is_main_thread;
use crate::trace::{Span, SpanKind};

thread_local! {
    /// Set while a pipeline's closure runs.
    static CHUNK: Cell<Option<Chunk>> = const { Cell::new(None) };
}

#[derive(Clone, Copy)]
struct Chunk {
    run: Option<u64>,
    index: Option<usize>,
    has_kernel: bool,
}

/// A stream, as spans name it.
#[derive(Clone)]
pub(crate) struct StreamTag {
    pub(crate) recorder: Arc<Recorder>,
    pub(crate) name: Arc<str>,
    pub(crate) kind: StreamKind,
}

impl StreamTag {
    #[inline]
    pub(crate) fn label(&self, kind: SpanKind, name: &str) -> Option<Box<Label>> {
        self.recorder.is_on().then(|| Label::new(&self.recorder, kind, name, Some(self)))
    }

    pub(crate) fn fill_label(&self, bytes: usize) -> Option<Box<Label>> {
        let mut label = self.label(SpanKind::Fill, "fill")?;
        label.span.bytes = bytes;
        Some(label)
    }

    /// Times a wait for this stream, until the result is dropped.
    #[inline]
    pub(crate) fn time_wait(&self, name: &str) -> Option<ThreadTimer> {
        self.label(SpanKind::HostWait, name).map(Label::time_thread)
    }
}

impl Recorder {
    /// Times this thread, until the result is dropped.
    #[inline]
    pub(crate) fn time_thread(self: &Arc<Self>, kind: SpanKind, name: &str) -> Option<ThreadTimer> {
        self.is_on().then(|| Label::new(self, kind, name, None).time_thread())
    }
}

/// A span that lacks its times. It is boxed, to take no room on the paths of small copies.
#[derive(Clone)]
pub(crate) struct Label {
    recorder: Arc<Recorder>,
    pub(crate) span: Span,
}

impl Label {
    #[cold]
    fn new(
        recorder: &Arc<Recorder>,
        kind: SpanKind,
        name: &str,
        tag: Option<&StreamTag>,
    ) -> Box<Self> {
        let chunk = CHUNK.get();
        let has_kernel = |chunk: Chunk| chunk.has_kernel || kind == SpanKind::Kernel;
        CHUNK.set(chunk.map(|chunk| Chunk { has_kernel: has_kernel(chunk), ..chunk }));
        let span = Span {
            kind,
            name: name.into(),
            stream: tag.map(|tag| tag.name.clone()),
            stream_kind: tag.map(|tag| tag.kind),
            run: chunk.and_then(|chunk| chunk.run),
            chunk: chunk.and_then(|chunk| chunk.index),
            ..Span::default()
        };
        Box::new(Self { recorder: recorder.clone(), span })
    }

    /// The label of a step that handles `bytes` of this one's.
    pub(crate) fn part(&self, kind: SpanKind, bytes: usize) -> Box<Self> {
        let share = bytes as f64 / self.span.bytes.max(1) as f64;
        let padding = (self.span.padding_bytes as f64 * share) as usize;
        let span = Span { kind, bytes, padding_bytes: padding, ..self.span.clone() };
        Box::new(Self { recorder: self.recorder.clone(), span })
    }

    /// Files it with times by the host's clock.
    pub(crate) fn file(self, time: Range<Instant>) {
        let (span, queued, overhead) = (self.span, time.start, Duration::ZERO);
        self.recorder.file(Entry { span, queued, time, follows: false, overhead });
    }

    /// Times this thread, until the result is dropped.
    pub(crate) fn time_thread(mut self: Box<Self>) -> ThreadTimer {
        let thread = std::thread::current();
        let number = || format!("{:?}", thread.id()).replace(|c: char| !c.is_ascii_digit(), "");
        // Only a Rust program names its main thread.
        let name = thread
            .name()
            .or_else(|| is_main_thread().then_some("main"))
            .map_or_else(|| number().into(), Arc::from);
        self.span.thread = Some(name);
        ThreadTimer(Some((self, Instant::now())))
    }

    /// Times what is queued on a stream, until the result is dropped.
    pub(crate) fn time_stream(self, stream: StreamHandle) -> StreamTimer {
        self.begin(stream, false)
    }

    /// The same with one event rather than two, for the work of staging and of pipelines, which waits
    /// for nothing but their other work.
    pub(crate) fn time_following(self, stream: StreamHandle) -> StreamTimer {
        self.begin(stream, true)
    }

    fn begin(self, stream: StreamHandle, follows: bool) -> StreamTimer {
        let (Self { recorder, span }, queued) = (self, Instant::now());
        let anchor = recorder.anchor();
        let start = if follows { None } else { recorder.stamps.record(stream).ok() };
        let entry =
            Entry { span, queued, time: queued..queued, follows, overhead: queued.elapsed() };
        StreamTimer(Some(Box::new(Begun { recorder, stream, entry, anchor, start })))
    }

    /// Runs a pipeline's closure, whose calls then belong to this label's chunk. If they include no
    /// kernel, another library does the work, and all that the stream does meanwhile counts as one.
    /// Otherwise what it does after them counts as a wait.
    pub(crate) fn time_closure<R>(
        self: Box<Self>,
        stream: StreamHandle,
        body: impl FnOnce() -> R,
    ) -> R {
        struct Restore(Option<Chunk>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CHUNK.set(self.0);
            }
        }
        let chunk = Chunk { run: self.span.run, index: self.span.chunk, has_kernel: false };
        let mut on_stream = self.part(SpanKind::Kernel, 0).time_following(stream);
        let (_restore, _on_thread) = (Restore(CHUNK.replace(Some(chunk))), self.time_thread());
        let value = body();
        if let Some(begun) =
            on_stream.0.as_mut().filter(|_| CHUNK.get().is_some_and(|chunk| chunk.has_kernel))
        {
            begun.entry.span.kind = SpanKind::StreamWait;
        }
        value
    }
}

#[must_use]
pub(crate) struct ThreadTimer(Option<(Box<Label>, Instant)>);

impl Drop for ThreadTimer {
    fn drop(&mut self) {
        if let Some((label, start)) = self.0.take() {
            label.file(start..Instant::now());
        }
    }
}

#[must_use]
pub(crate) struct StreamTimer(Option<Box<Begun>>);

struct Begun {
    recorder: Arc<Recorder>,
    stream: StreamHandle,
    entry: Entry,
    anchor: Option<Arc<Anchor>>,
    start: Option<Stamp>,
}

impl StreamTimer {
    /// Leaves no span, as for a call that was refused.
    pub(crate) fn discard(mut self) {
        self.0 = None;
    }

    /// For work whose name can be asked for only once it has been queued.
    pub(crate) fn rename(&mut self, name: Arc<str>) {
        self.0.iter_mut().for_each(|begun| begun.entry.span.name = name.clone());
    }

    /// Leaves out what has been queued so far.
    pub(crate) fn restart(&mut self) {
        if let Some(begun) = &mut self.0 {
            begun.start = begun.recorder.stamps.record(begun.stream).ok();
        }
    }
}

impl Drop for StreamTimer {
    fn drop(&mut self) {
        let Some(begun) = self.0.take() else { return };
        let (Begun { recorder, stream, entry, anchor, start }, since) = (*begun, Instant::now());
        let (queued, end) = (entry.queued, recorder.stamps.record(stream).ok());
        let timed = anchor.zip(end).filter(|_| entry.follows || start.is_some());
        let pending =
            timed.map(|(anchor, end)| Pending { entry, anchor, start, end: Arc::new(end) });
        recorder.hold(pending.ok_or(queued), since);
    }
}
