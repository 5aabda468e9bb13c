//! A device for each of the program's contexts, from its first need until that context ends.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use crate::backend::cuda::{self, ProgramContext};
use crate::backend::{
    DEFAULT_STREAM_TRAITS, LEGACY_NAME, PER_THREAD_NAME, StreamHandle, StreamKind,
};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::host::process::{self, ProcessId};
use crate::trace::record::StreamTag;
use crate::trace::{Recording, Report, Trace};

/// A program may leave a kernel running that never ends.
const LONGEST_WAIT_FOR_SPANS: Duration = Duration::from_secs(2);
/// A program may make any number of contexts.
const MOST_ENDED_TRACES: usize = 8;

static REGISTRY: OnceLock<Registry> = OnceLock::new();

#[derive(Default)]
struct Registry {
    process: ProcessId,
    attached: Mutex<Vec<Arc<Attached>>>,
    ended_traces: Mutex<Vec<Trace>>,
}

pub(super) struct Attached {
    context: ProgramContext,
    is_destroyed: Arc<AtomicBool>,
    /// A failure is kept, so that it costs only once.
    pub(super) device: Result<Device>,
    /// Staging has been refused pinned memory or threads, without which the driver is faster.
    pub(super) was_refused: AtomicBool,
    pub(super) recording: OnceLock<Option<Recording>>,
}

/// A call that may end a context.
#[derive(Clone, Copy, Debug)]
pub enum ContextEnd {
    /// `cuCtxDestroy` or `cuCtxDetach` of this handle.
    Destroy(usize),
    /// `cuDevicePrimaryCtxReset` of this GPU.
    Reset(usize),
    /// `cuDevicePrimaryCtxRelease` of this GPU, which ends its context if it is the last one.
    Release(usize),
}

/// `None` until a context has been current, and in a forked child of that process.
fn registry() -> Option<&'static Registry> {
    REGISTRY.get().filter(|registry| registry.process.is_current())
}

/// This thread's context.
pub(super) fn current() -> Result<ProgramContext> {
    REGISTRY.get().map_or(Ok(()), |registry| registry.process.check())?;
    let context = ProgramContext::current()?;
    // From here on, a forked child knows that it is one.
    REGISTRY.get_or_init(Registry::default);
    Ok(context)
}

pub(super) fn find(context: ProgramContext) -> Option<Arc<Attached>> {
    registry()?.attached.lock().iter().find(|known| known.context.id == context.id).cloned()
}

/// The context comes from `current`.
pub(super) fn attach(context: ProgramContext) -> Arc<Attached> {
    let registry = REGISTRY.get_or_init(Registry::default);
    let mut attached = registry.attached.lock();
    if let Some(known) = attached.iter().find(|known| known.context.id == context.id) {
        return known.clone();
    }
    // Nobody has told us of their end, but their handle has a new owner.
    registry.retire(&mut attached, |known| known.context.handle == context.handle);
    let is_destroyed = Arc::<AtomicBool>::default();
    // SAFETY: a device is used while its context is current, or around a call that ends it. Otherwise
    // it is only touched by `retire`, which sets the flag first.
    let backend = unsafe { cuda::borrow(context, is_destroyed.clone()) };
    let device = backend.and_then(|backend| Device::builder().assemble(backend));
    let (was_refused, recording) = Default::default();
    let new = Arc::new(Attached { context, is_destroyed, device, was_refused, recording });
    attached.push(new.clone());
    new
}

impl Registry {
    /// Dropping the result frees what they hold, which may wait for their GPU.
    fn take(&self, is_chosen: impl Fn(&Attached) -> bool) -> Vec<Arc<Attached>> {
        self.attached.lock().extract_if(.., |known| is_chosen(known)).collect()
    }

    /// The driver has taken back these contexts' streams, events and registrations.
    fn retire(&self, attached: &mut Vec<Arc<Attached>>, has_ended: impl Fn(&Attached) -> bool) {
        for ended in attached.extract_if(.., |known| has_ended(known)) {
            ended.is_destroyed.store(true, Ordering::Release);
            self.keep_trace(&ended, Duration::ZERO);
        }
    }

    fn keep_trace(&self, ended: &Attached, wait: Duration) {
        let mut traces = self.ended_traces.lock();
        traces.extend(ended.trace(wait));
        if traces.len() > MOST_ENDED_TRACES {
            traces.remove(0);
        }
    }
}

impl Attached {
    /// Whether a release or a reset has ended the context.
    ///
    /// # Safety
    /// It has not been given to `cuCtxDestroy`.
    unsafe fn has_ended(&self) -> bool {
        // SAFETY: the caller's promise. A green context, which another call destroys, has no device.
        self.device.is_ok() && !unsafe { self.context.is_alive() }
    }

    /// What has been recorded, after a wait for work that is still queued.
    fn trace(&self, wait: Duration) -> Option<Trace> {
        let recording = self.recording.get()?.as_ref()?;
        let _ = recording.synchronize_timeout(wait);
        recording.snapshot().ok().filter(|trace| !trace.spans.is_empty())
    }

    pub(super) fn start_recording(&self) -> Option<Recording> {
        let name = format!("{} (process {})", process::program_name(), std::process::id());
        self.device.as_ref().ok()?.start_recording(name, true).ok()
    }
}

/// How spans name a stream of the program's, which is not being captured.
///
/// # Safety
/// The handle is live.
pub(super) unsafe fn tag(device: &Device, stream: StreamHandle) -> Result<StreamTag> {
    let (name, traits) = match stream {
        StreamHandle::LEGACY => (LEGACY_NAME.into(), DEFAULT_STREAM_TRAITS),
        StreamHandle::PER_THREAD => (PER_THREAD_NAME.into(), DEFAULT_STREAM_TRAITS),
        // SAFETY: the caller's promise.
        StreamHandle(raw) => (format!("stream {raw:#x}").into(), unsafe {
            device.shared.backend.inspect_stream(stream)
        }?),
    };
    let (recorder, kind) = (device.shared.recorder.clone(), StreamKind::of(stream, traits));
    Ok(StreamTag { recorder, name, kind })
}

/// Makes the driver's `call`, and lets go of what ends with it.
///
/// # Safety
/// Every `cuCtxDestroy` of the process passes through here.
pub unsafe fn around_context_end(end: ContextEnd, call: impl FnOnce()) {
    let Some(registry) = registry() else { return call() };
    let (gpu, wait) = match end {
        ContextEnd::Destroy(handle) => {
            // It goes first, so that no other thread asks about a handle that has been freed.
            let ending = registry.take(|known| known.context.handle == handle);
            ending
                .into_iter()
                .for_each(|known| registry.keep_trace(&known, LONGEST_WAIT_FOR_SPANS));
            return call();
        }
        ContextEnd::Reset(gpu) => (gpu, LONGEST_WAIT_FOR_SPANS),
        // Libraries release at any time.
        ContextEnd::Release(gpu) => (gpu, Duration::ZERO),
    };
    // Events go with their context, so they are read first.
    for known in registry.attached.lock().iter().filter(|known| known.context.ordinal == gpu) {
        known.recording.get().into_iter().flatten().for_each(|each| each.read_ended_spans(wait));
    }
    call();
    // SAFETY: the caller's promise, as a destroyed one has left the list.
    registry.retire(&mut registry.attached.lock(), |known| unsafe { known.has_ended() });
}

/// All that this process has recorded.
///
/// # Safety
/// As for [`around_context_end`].
pub unsafe fn finish_traces() -> Report {
    let Some(registry) = registry() else { return Report::default() };
    let mut attached = registry.attached.lock();
    // SAFETY: the caller's promise.
    registry.retire(&mut attached, |known| unsafe { known.has_ended() });
    let running = attached.iter().filter_map(|known| known.trace(LONGEST_WAIT_FOR_SPANS));
    std::mem::take(&mut *registry.ended_traces.lock()).into_iter().chain(running).collect()
}

/// Frees what gpuferry holds in this thread's context. The driver may wait for the whole GPU.
pub fn trim() -> Result<(), Error> {
    let id = current()?.id;
    drop(registry().map(|registry| registry.take(|known| known.context.id == id)));
    Ok(())
}
