//! Describes a copy for a trace.
#![forbid(unsafe_code)]

use super::raw_copy::RawCopy;
use crate::backend::{Backend, Direction, HostKind};
use crate::route::Route;
use crate::trace::record::{Label, StreamTag};
use crate::trace::{MemoryKind, Span, SpanKind};

impl RawCopy {
    /// `None` while nothing records, or if it is empty.
    #[inline]
    pub(crate) fn label(
        &self,
        tag: &StreamTag,
        route: Route,
        backend: &dyn Backend,
    ) -> Option<Box<Label>> {
        let (kind, name) = match self.direction {
            Direction::Upload => (SpanKind::Upload, "upload"),
            Direction::Download => (SpanKind::Download, "download"),
            Direction::OnDevice => (SpanKind::DeviceCopy, "copy"),
        };
        let mut label = tag.label(kind, name).filter(|_| self.bytes() > 0)?;
        self.describe(&mut label.span, route, backend);
        Some(label)
    }

    #[cold]
    fn describe(&self, span: &mut Span, route: Route, backend: &dyn Backend) {
        (span.bytes, span.copy_bytes, span.route) = (self.bytes(), self.bytes(), Some(route));
        let Some(host) = self.direction.host_side() else { return };
        let is_pinned = route == Route::Pinned
            || self.pieces(host).is_none() && self.file().is_none() && {
                let addresses = self.host_span();
                backend.host_kind(addresses.start, addresses.len()) == HostKind::Pinned
            };
        span.memory = Some(if is_pinned { MemoryKind::Pinned } else { MemoryKind::Ordinary });
        // Repacking goes over the link in the host's own order.
        let on_link = match route {
            Route::Repacked => self.block().in_order_of(host).alone(host),
            _ => *self.block(),
        };
        span.row_bytes = (!on_link.axes.is_empty()).then_some(on_link.run);
    }

    /// Counts the padding that it moves, given the width and the pitch of its rows on the device.
    pub(super) fn describe_padding(&self, span: &mut Span, [width, pitch]: [usize; 2]) {
        let Some(host) = self.direction.host_side() else { return };
        let runs = self.block().alone(host.other()).run_on(host.other());
        if runs >= pitch && pitch > width {
            let on_link = |bytes| self.block().counted_bytes(host.other(), bytes);
            span.padding_bytes = on_link(self.device_bytes() / pitch * (pitch - width));
            span.row_bytes = Some(on_link(width));
        }
    }
}
