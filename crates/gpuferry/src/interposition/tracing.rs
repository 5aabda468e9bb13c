//! Records the calls that a program makes of the driver itself.

use std::sync::Arc;

use super::contexts::{self, Attached};
use super::staging::direction_and_memory;
use super::tally::Reason;
use crate::backend::cuda::{Memcpy, Memory, ProgramContext};
use crate::backend::{Access, Direction, HostKind, StreamHandle};
use crate::host::threads;
use crate::layout::Side;
use crate::route::Route;
use crate::trace::SpanKind;
use crate::trace::record::{Label, StreamTag};
use crate::transfer::RawCopy;

/// What a call puts on a stream.
#[derive(Clone, Copy, Debug)]
pub enum Work<'a> {
    /// A copy that the driver does.
    Copy {
        /// Its arguments.
        memcpy: &'a Memcpy,
        /// Whether the call's name ends in `Async`.
        is_async: bool,
    },
    /// A `CUfunction` or a `CUkernel`.
    Kernel {
        /// Its handle.
        function: usize,
        /// Makes a span's name of its symbol.
        demangle: fn(&str) -> Arc<str>,
    },
    /// A graph, which shows as one kernel.
    Graph,
    /// A memset of so many bytes.
    Fill(usize),
}

/// Records this thread's context from now on, unless the stream is being captured. Says whether this
/// call began the recording.
///
/// # Safety
/// The driver may be asked about the stream.
pub unsafe fn start_tracing(stream: usize) -> bool {
    let Ok(context) = contexts::current() else { return false };
    if contexts::find(context).is_some_and(|attached| attached.recording.get().is_some()) {
        return false;
    }
    let mut began = false;
    // SAFETY: the caller's promise.
    let is_free = unsafe { context.check_stream(StreamHandle(stream)) }.is_ok();
    // Measuring the link waits for threads.
    if is_free && threads::new_ones_run() {
        let attached = contexts::attach(context);
        attached.recording.get_or_init(|| attached.start_recording().inspect(|_| began = true));
    }
    began
}

/// Makes the driver's `call`, which says whether it succeeded, and records its work if it did.
///
/// # Safety
/// `work` and `stream` are the arguments of that call.
pub unsafe fn trace_work(work: Work<'_>, stream: usize, call: impl FnOnce() -> bool) {
    let stream = StreamHandle(stream);
    let describe = |(context, attached): (ProgramContext, Arc<Attached>)| {
        let device = attached.device.as_ref().ok()?;
        // SAFETY: the caller's promise. An event would become part of a captured graph.
        let tag =
            unsafe { context.check_stream(stream).and_then(|()| contexts::tag(device, stream)) }
                .ok()?;
        let label = match work {
            Work::Copy { memcpy, is_async } => {
                let (copy, route) = copy_and_route(context, memcpy)?;
                let mut label = copy.label(&tag, route, device.shared.backend.as_ref())?;
                label.span.blocking =
                    route == Route::Driver || (route == Route::Pinned && !is_async);
                label
            }
            work => label_of(work, &tag)?,
        };
        Some((context, label))
    };
    let Some((context, label)) = recorded_context().and_then(describe) else {
        call();
        return;
    };
    let waiting = || label.part(SpanKind::HostWait, label.span.bytes).time_thread();
    let _waiting = label.span.blocking.then(waiting);
    let mut timer = label.time_stream(stream);
    if !call() {
        return timer.discard();
    }
    if let Work::Kernel { function, demangle } = work
        // SAFETY: the launch has succeeded.
        && let Some(symbol) = unsafe { context.kernel_symbol(function) }
    {
        timer.rename(demangle(&symbol));
    }
}

/// Makes a `call` that waits for the GPU, and records the time that the thread is in it.
pub fn trace_wait(name: &str, call: impl FnOnce()) {
    let _waiting = recorded_context().and_then(|(_, attached)| {
        attached.device.as_ref().ok()?.shared.recorder.time_thread(SpanKind::HostWait, name)
    });
    call();
}

fn recorded_context() -> Option<(ProgramContext, Arc<Attached>)> {
    let context = contexts::current().ok()?;
    contexts::find(context).map(|attached| (context, attached))
}

fn label_of(work: Work<'_>, tag: &StreamTag) -> Option<Box<Label>> {
    match work {
        Work::Fill(bytes) => tag.fill_label(bytes),
        Work::Graph => tag.label(SpanKind::Kernel, "graph"),
        _ => tag.label(SpanKind::Kernel, "kernel"),
    }
}

/// `None` for a copy that is empty or wrong, or that is none of this GPU's.
fn copy_and_route(context: ProgramContext, memcpy: &Memcpy) -> Option<(RawCopy, Route)> {
    let block = memcpy.block().ok()??;
    let is_on_device = |side| context.memory(block.span(side), Access::Read) == Memory::Device;
    let (direction, route) = match direction_and_memory(context, memcpy, &block) {
        Ok((direction, HostKind::Pinned)) => (direction, Route::Pinned),
        Ok((direction, _)) => (direction, Route::Driver),
        Err(Reason::Managed) => return None,
        Err(_) if is_on_device(Side::Source) || is_on_device(Side::Destination) => {
            (Direction::OnDevice, Route::OnDevice)
        }
        Err(_) => return None,
    };
    Some((RawCopy::of_block(direction, block), route))
}
