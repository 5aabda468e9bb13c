//! Labels a run's work for a trace, with a lane for each stage.
#![forbid(unsafe_code)]

use crate::backend::{Direction, SharedBackend, StreamHandle};
use crate::route::Route;
use crate::stream::Stream;
use crate::trace::SpanKind;
use crate::trace::record::{Label, StreamTag, StreamTimer, ThreadTimer};
use crate::transfer::RawCopy;

pub(super) struct Tracer {
    backend: SharedBackend,
    run: u64,
    uploads: StreamTag,
    compute: StreamTag,
    downloads: StreamTag,
}

impl Tracer {
    pub(super) fn new(compute: &Stream) -> Self {
        let tag = |name: &str| StreamTag { name: name.into(), ..compute.tag.clone() };
        Self {
            backend: compute.queue.backend().clone(),
            run: compute.tag.recorder.next_number(),
            uploads: tag("pipeline upload"),
            compute: compute.tag.clone(),
            downloads: tag("pipeline download"),
        }
    }

    pub(super) fn time_run(&self, name: &str, depth: usize) -> Option<ThreadTimer> {
        let mut label = self.compute.label(SpanKind::Pipeline, name)?;
        (label.span.run, label.span.depth) = (Some(self.run), Some(depth));
        Some(label.time_thread())
    }

    pub(super) fn label(&self, chunk: usize, copy: &RawCopy, route: Route) -> Option<Box<Label>> {
        let tag = if copy.direction == Direction::Upload { &self.uploads } else { &self.downloads };
        copy.label(tag, route, self.backend.as_ref()).map(|label| self.in_chunk(chunk, label))
    }

    pub(super) fn time_fill(
        &self,
        chunk: usize,
        bytes: usize,
        stream: StreamHandle,
    ) -> Option<StreamTimer> {
        self.compute
            .fill_label(bytes)
            .map(|label| self.in_chunk(chunk, label).time_following(stream))
    }

    pub(super) fn time_closure<R>(
        &self,
        chunk: usize,
        stream: StreamHandle,
        body: impl FnOnce() -> R,
    ) -> R {
        match self.compute.label(SpanKind::Closure, "closure") {
            Some(label) => self.in_chunk(chunk, label).time_closure(stream, body),
            None => body(),
        }
    }

    fn in_chunk(&self, chunk: usize, mut label: Box<Label>) -> Box<Label> {
        (label.span.run, label.span.chunk) = (Some(self.run), Some(chunk));
        label
    }
}
