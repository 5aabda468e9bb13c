//! The CPU device: streams are threads, device memory is host memory, and every copy is truly
//! asynchronous, so code that forgets a wait goes wrong here as it would on a GPU.

mod stream;

use std::collections::HashMap;
use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use self::stream::{CpuStream, Fault, Mark, Operation};
use super::pinned_ranges::PinnedRanges;
use super::{
    Backend, Code, EventHandle, Function, HostKind, Invocation, ModuleHandle, NEEDS_GPU, Pattern,
    RawCopy, SharedBackend, StreamHandle, callback,
};
use crate::error::{Error, Result};
use crate::host::limits;
use crate::host::pages::Pages;
use crate::info::{DeviceInfo, DeviceKind};

/// New memory holds this rather than zeros, which would hide a missing write.
const JUNK: u8 = 0xA5;

pub(crate) fn describe() -> DeviceInfo {
    DeviceInfo {
        kind: DeviceKind::Cpu,
        ordinal: None,
        name: "CPU device".into(),
        total_memory: limits::memory(),
        copy_engines: limits::cores().min(2),
        concurrent_kernels: limits::cores() > 1,
        priority_range: None,
        driver_version: None,
        compute_capability: None,
        numa_node: None,
    }
}

/// A new device that shares nothing with any other.
pub(crate) fn open() -> SharedBackend {
    Arc::new(Cpu::new(describe(), usize::MAX))
}

pub(crate) struct Cpu {
    info: DeviceInfo,
    fault: Fault,
    next_handle: AtomicUsize,
    streams: Mutex<Streams>,
    events: Mutex<HashMap<EventHandle, Mark>>,

    /// Mappings, since a heap would fragment around blocks this large.
    allocations: Mutex<HashMap<usize, Pages>>,
    pinned: PinnedRanges,
    pin_limit: usize,
}

#[derive(Default)]
struct Streams {
    live: HashMap<StreamHandle, CpuStream>,
    /// The ends of destroyed streams that may still be running.
    finishing: Vec<Mark>,
}

impl Cpu {
    /// It refuses to pin more than `pin_limit` bytes, as some systems do.
    pub(crate) fn new(info: DeviceInfo, pin_limit: usize) -> Self {
        Self {
            info,
            fault: Fault::default(),
            next_handle: AtomicUsize::new(16),
            streams: Mutex::default(),
            events: Mutex::default(),

            allocations: Mutex::default(),
            pinned: PinnedRanges::default(),
            pin_limit,
        }
    }

    fn check(&self) -> Result<()> {
        self.fault.get().map_or(Ok(()), |fault| Err(fault.clone()))
    }

    fn push(&self, stream: StreamHandle, operation: Operation) -> Result<()> {
        self.check()?;
        self.streams.lock().live[&stream].push(operation);
        Ok(())
    }

    fn push_work(
        &self,
        stream: StreamHandle,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.push(stream, Operation::Work(Box::new(work)))
    }

    /// `None` for an event that was never recorded, which counts as complete.
    fn mark_of(&self, event: EventHandle) -> Option<Mark> {
        self.events.lock().get(&event).cloned()
    }

    fn wait_for(&self, marks: impl IntoIterator<Item = Mark>) -> Result<()> {
        callback::forbid()?;
        for mark in marks {
            mark.wait();
        }
        self.check()
    }
}

impl Backend for Cpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Result<usize> {
        let allocated = self.allocations.lock().values().map(Pages::len).sum();
        Ok(self.info.total_memory.saturating_sub(allocated))
    }

    fn synchronize(&self) -> Result<()> {
        let streams = self.streams.lock();
        let marks: Vec<_> = streams
            .live
            .values()
            .map(CpuStream::mark)
            .chain(streams.finishing.iter().cloned())
            .collect();
        drop(streams);
        self.wait_for(marks)
    }

    fn create_stream(&self) -> Result<StreamHandle> {
        self.check()?;
        let stream = CpuStream::start(self.fault.clone())?;
        let handle = StreamHandle(self.next_handle.fetch_add(1, Ordering::Relaxed));
        self.streams.lock().live.insert(handle, stream);
        Ok(handle)
    }

    fn destroy_stream(&self, stream: StreamHandle) {
        let mut streams = self.streams.lock();
        let end = streams.live.remove(&stream).as_ref().map(CpuStream::mark);
        streams.finishing.retain(|mark| mark.get().is_none());
        streams.finishing.extend(end);
    }

    fn synchronize_stream(&self, stream: StreamHandle) -> Result<()> {
        let mark = self.streams.lock().live[&stream].mark();
        self.wait_for([mark])
    }

    fn wait_event(&self, stream: StreamHandle, event: EventHandle) -> Result<()> {
        self.mark_of(event).map_or(Ok(()), |mark| self.push(stream, Operation::Wait(mark)))
    }

    fn create_event(&self, _timed: bool) -> Result<EventHandle> {
        Ok(EventHandle(self.next_handle.fetch_add(1, Ordering::Relaxed)))
    }

    fn destroy_event(&self, event: EventHandle) {
        self.events.lock().remove(&event);
    }

    fn record_event(&self, event: EventHandle, stream: StreamHandle) -> Result<()> {
        let mark = Mark::default();
        self.push(stream, Operation::Mark(mark.clone()))?;
        self.events.lock().insert(event, mark);
        Ok(())
    }

    fn query_event(&self, event: EventHandle) -> Result<bool> {
        match self.mark_of(event) {
            Some(mark) if mark.get().is_none() => Ok(false),
            _ => self.check().map(|()| true),
        }
    }

    fn synchronize_event(&self, event: EventHandle) -> Result<()> {
        self.wait_for(self.mark_of(event))
    }

    fn elapsed(&self, start: EventHandle, end: EventHandle) -> Result<Duration> {
        let time = |event| self.mark_of(event)?.get().copied();
        Ok(time(start)
            .zip(time(end))
            .map_or(Duration::ZERO, |(start, end)| end.saturating_duration_since(start)))
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        self.check()?;
        let free = self.free_memory()?;
        let pages = (bytes <= free)
            .then(|| Pages::new(bytes).ok())
            .flatten()
            .ok_or(Error::OutOfDeviceMemory { requested: bytes, free })?;
        // SAFETY: the pages are this long, and ours alone.
        unsafe { pages.as_ptr().write_bytes(JUNK, bytes) };
        let address = pages.as_ptr().expose_provenance();
        self.allocations.lock().insert(address, pages);

        Ok(address)
    }

    unsafe fn free(&self, address: usize, _bytes: usize) {
        self.allocations.lock().remove(&address);
    }

    fn free_stalls(&self) -> bool {
        false
    }

    fn trim(&self) -> Result<()> {
        self.check()
    }

    unsafe fn register(&self, address: usize, bytes: usize) -> Result<()> {
        if self.pinned.total_bytes() + bytes > self.pin_limit {
            return Err(Error::PinningRefused {
                requested: bytes,
                reason: format!("the limit is {} bytes", self.pin_limit),
            });
        }
        self.pinned.insert(address, bytes);
        Ok(())
    }

    fn unregister(&self, address: usize) {
        self.pinned.remove(address);
    }

    fn own_host_kind(&self, address: usize, bytes: usize) -> HostKind {
        self.pinned.kind(address, bytes)
    }

    unsafe fn copy(&self, copy: RawCopy, stream: StreamHandle) -> Result<()> {
        self.push_work(stream, move || {
            // SAFETY: the caller keeps both ranges valid and undisturbed until this has run.
            unsafe {
                std::ptr::copy_nonoverlapping(
                    copy.source as *const u8,
                    copy.destination as *mut u8,
                    copy.bytes,
                )
            };
            Ok(())
        })
    }

    unsafe fn fill(
        &self,
        address: usize,
        bytes: usize,
        pattern: Pattern,
        stream: StreamHandle,
    ) -> Result<()> {
        self.push_work(stream, move || {
            // SAFETY: the caller keeps the range valid and undisturbed, and aligns it for words.
            unsafe {
                match pattern {
                    Pattern::Byte(byte) => (address as *mut u8).write_bytes(byte, bytes),
                    Pattern::Word(word) => {
                        std::slice::from_raw_parts_mut(address as *mut u32, bytes / 4).fill(word)
                    }
                }
            }
            Ok(())
        })
    }

    unsafe fn load_module(&self, _image: &[u8]) -> Result<ModuleHandle> {
        Err(NEEDS_GPU)
    }

    fn unload_module(&self, _module: ModuleHandle) {}

    fn function(&self, _module: ModuleHandle, _name: &CStr) -> Result<Option<Function>> {
        Err(NEEDS_GPU)
    }

    unsafe fn launch(
        &self,
        code: &Code,
        invocation: Invocation,
        stream: StreamHandle,
    ) -> Result<()> {
        let Code::Cpu(kernel) = code.clone() else { return Err(NEEDS_GPU) };
        self.push_work(stream, move || kernel(&invocation))
    }
}
