//! The CPU device: streams are threads, device memory is host memory, and every copy is truly
//! asynchronous, so code that forgets a wait goes wrong here as it would on a GPU.

mod checks;
mod clock;
mod history;
mod memory;
mod monitor;
mod shuffle;
mod streams;
mod thread;

use std::collections::HashMap;
use std::ffi::CStr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

pub(crate) use self::checks::Checks;
use self::memory::Memory;
use self::monitor::Monitor;
use self::streams::Streams;
use self::thread::Mark;
use super::pinned_ranges::PinnedRanges;
use super::{
    Access, Argument, Backend, Callback, Code, Declare, Direction, EventHandle, Function, HostKind,
    Invocation, ModuleHandle, NEEDS_GPU, Pattern, Run, SharedBackend, StreamHandle, StreamTraits,
    callback,
};
use crate::error::{Error, Result};
use crate::host::copy::StorePolicy;
use crate::host::{self, limits};
use crate::info::{DeviceInfo, DeviceKind};
use crate::layout::{Block, Side};

pub(crate) fn describe() -> DeviceInfo {
    DeviceInfo {
        kind: DeviceKind::Cpu,
        ordinal: None,
        name: "CPU device".into(),
        total_memory: limits::memory(),
        pitch_alignment: 512,
        copy_engines: limits::cores().min(2),
        concurrent_kernels: limits::cores() > 1,
        priority_range: None,
        driver_version: None,
        compute_capability: None,
        numa_node: None,
        unavailable_reason: None,
    }
}

/// A new device that shares nothing with any other.
pub(crate) fn open(checks: Checks) -> SharedBackend {
    Arc::new(Cpu::new(describe(), usize::MAX, checks))
}

pub(crate) struct Cpu {
    info: DeviceInfo,
    monitor: Arc<Monitor>,
    streams: Mutex<Streams>,
    urgent_streams: AtomicUsize,
    next_event: AtomicUsize,
    events: Mutex<HashMap<EventHandle, Arc<Mark>>>,
    memory: Memory,
    pinned: PinnedRanges,
    pin_limit: usize,
    /// Tests clear it, to stand for a driver that can't compile PTX.
    pub(crate) can_repack: bool,
}

impl Cpu {
    /// It refuses to pin more than `pin_limit` bytes, as some systems do.
    pub(crate) fn new(info: DeviceInfo, pin_limit: usize, checks: Checks) -> Self {
        let monitor = Arc::<Monitor>::default();
        Self {
            memory: Memory::new(info.total_memory, monitor.clone()),
            info,
            streams: Mutex::new(Streams::new(monitor.clone(), checks)),
            monitor,
            urgent_streams: AtomicUsize::new(0),
            next_event: AtomicUsize::new(1),
            events: Mutex::default(),
            pinned: PinnedRanges::new(),
            pin_limit,
            can_repack: true,
        }
    }

    fn on_stream<R>(
        &self,
        stream: StreamHandle,
        action: impl FnOnce(&mut Streams, usize) -> R,
    ) -> Result<R> {
        self.monitor.process.check()?;
        let mut streams = self.streams.lock();
        let id = streams.resolve(stream)?;
        Ok(action(&mut streams, id))
    }

    fn push_work(
        &self,
        stream: StreamHandle,
        describe: &dyn Fn() -> String,
        work: impl FnOnce(Declare<'_>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.monitor.check()?;
        self.on_stream(stream, |streams, id| {
            drop(streams.push(id, streams.predecessors(id), Some((describe, Box::new(work)))))
        })
    }

    /// # Safety
    /// As for [`Backend::copy`].
    unsafe fn push_copy(
        &self,
        direction: Direction,
        block: Block,
        stream: StreamHandle,
    ) -> Result<()> {
        let operation = match direction {
            Direction::Upload => "an upload",
            Direction::Download => "a download",
            Direction::OnDevice => "a copy on the device",
        };
        let checks_races = self.streams.lock().checks_races();
        self.push_work(stream, &|| operation.into(), move |declare| {
            let sides = [(Side::Source, Access::Read), (Side::Destination, Access::Write)];
            for (side, access) in sides.into_iter().filter(|_| checks_races) {
                let runs = block.unconverted(side, 0).in_order_of(side).alone(side);
                runs.for_each_inner(0, &mut |run| declare(run.span(side), access))?;
            }
            // SAFETY: the caller keeps both sides valid and undisturbed until this has run.
            unsafe { host::copy::block(&block, StorePolicy::Plain) };
            Ok(())
        })
    }

    /// `None` for an event that was never recorded, which counts as complete.
    fn mark_of(&self, event: EventHandle) -> Option<Arc<Mark>> {
        self.events.lock().get(&event).cloned()
    }

    fn wait_for(&self, marks: &[Arc<Mark>]) -> Result<()> {
        callback::forbid()?;
        self.monitor.process.check()?;
        self.streams.lock().demand(marks);
        for mark in marks {
            mark.passed.wait();
        }
        self.streams.lock().learn(marks);
        self.monitor.check()
    }

    fn query(&self, marks: &[Arc<Mark>]) -> Result<bool> {
        self.monitor.process.check()?;
        let shuffler = self.streams.lock().shuffler().filter(|_| !callback::is_observing());
        let has_passed = |mark: &Arc<Mark>| {
            let now = || mark.passed.get().is_some();
            shuffler.as_ref().map_or_else(now, |shuffler| shuffler.query(mark.step, now))
        };
        if !marks.iter().all(has_passed) {
            return Ok(false);
        }
        self.streams.lock().learn(marks);
        self.monitor.check().map(|()| true)
    }
}

impl Drop for Cpu {
    fn drop(&mut self) {
        let streams = self.streams.get_mut();
        if streams.checks_races() && self.monitor.process.is_current() {
            let (ends, monitor) = (streams.ends(|_| true), self.monitor.clone());
            streams.demand(&ends);
            callback::tear_down(move || {
                monitor.raise_untold_race(|| ends.iter().all(|end| end.passed.get().is_some()))
            });
        }
    }
}

fn span(address: usize, bytes: usize) -> Range<usize> {
    address..address + bytes
}

impl Backend for Cpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Result<usize> {
        Ok(self.memory.free_bytes())
    }

    fn synchronize(&self) -> Result<()> {
        let ends = self.streams.lock().ends(|_| true);
        self.wait_for(&ends)
    }

    fn finish_frees(&self) -> Result<()> {
        if self.monitor.has_race() { self.monitor.check() } else { Ok(()) }
    }

    fn urgent_streams(&self) -> &AtomicUsize {
        &self.urgent_streams
    }

    fn create_stream(&self, name: &str, traits: StreamTraits) -> Result<StreamHandle> {
        self.monitor.check()?;
        self.streams.lock().create(name, traits).map(StreamHandle)
    }

    unsafe fn inspect_stream(&self, stream: StreamHandle) -> Result<StreamTraits> {
        self.on_stream(stream, |streams, id| streams.traits(id))
    }

    fn destroy_stream(&self, stream: StreamHandle) {
        self.streams.lock().destroy(stream.0);
    }

    fn synchronize_stream(&self, stream: StreamHandle) -> Result<()> {
        self.wait_for(&self.on_stream(stream, |streams, id| streams.ends_of(id))?)
    }

    fn query_stream(&self, stream: StreamHandle) -> Result<bool> {
        self.query(&self.on_stream(stream, |streams, id| streams.ends_of(id))?)
    }

    fn wait_event(&self, stream: StreamHandle, event: EventHandle) -> Result<()> {
        self.monitor.check()?;
        let awaited = Vec::from_iter(self.mark_of(event));
        self.on_stream(stream, |streams, id| {
            drop(streams.push(id, [streams.predecessors(id), awaited].concat(), None))
        })
    }

    fn add_callback(&self, stream: StreamHandle, callback: Callback) -> Result<()> {
        self.push_work(stream, &|| "a callback".into(), |_| {
            callback();
            Ok(())
        })
    }

    fn create_event(&self, timed: bool) -> Result<EventHandle> {
        // The lowest bit says whether it is timed.
        Ok(EventHandle(self.next_event.fetch_add(1, Ordering::Relaxed) << 1 | usize::from(timed)))
    }

    fn destroy_event(&self, event: EventHandle) {
        self.events.lock().remove(&event);
    }

    fn record_event(&self, event: EventHandle, stream: StreamHandle) -> Result<()> {
        self.monitor.check()?;
        let mark = self.on_stream(stream, |streams, id| {
            // As on a GPU, an untimed event takes no turn with the legacy stream.
            let after = if event.0 & 1 == 1 {
                streams.predecessors(id)
            } else {
                Vec::from_iter(streams.own_end(id))
            };
            streams.push(id, after, None)
        })?;
        self.events.lock().insert(event, mark);
        Ok(())
    }

    fn query_event(&self, event: EventHandle) -> Result<bool> {
        self.query(self.mark_of(event).as_slice())
    }

    fn peek_event(&self, event: EventHandle) -> Result<bool> {
        Ok(self.mark_of(event).is_none_or(|mark| self.streams.lock().is_settled(&mark)))
    }

    fn synchronize_event(&self, event: EventHandle) -> Result<()> {
        self.wait_for(self.mark_of(event).as_slice())
    }

    fn elapsed(&self, start: EventHandle, end: EventHandle) -> Result<Duration> {
        let time = |event| self.mark_of(event)?.passed.get().copied();
        Ok(time(start)
            .zip(time(end))
            .map_or(Duration::ZERO, |(start, end)| end.saturating_duration_since(start)))
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        self.monitor.check()?;
        self.memory.allocate(bytes, &self.streams)
    }

    fn retire(&self, address: usize, after: &mut dyn Iterator<Item = EventHandle>) {
        self.memory.retire(address, after.filter_map(|event| self.mark_of(event)), &self.streams);
    }

    unsafe fn free(&self, address: usize, _bytes: usize) {
        self.memory.free(address);
    }

    fn free_stalls(&self) -> bool {
        false
    }

    fn may_hold(&self, address: usize) -> bool {
        address != 0
    }

    fn trim(&self) -> Result<()> {
        self.monitor.check()
    }

    unsafe fn register(&self, address: usize, bytes: usize, _access: Access) -> Result<()> {
        if self.pinned.kind(address, bytes, 0) != HostKind::Pageable {
            return Err(Error::PinnedOverlap { address, bytes });
        }
        if self.pinned.total_bytes() + bytes > self.pin_limit {
            return Err(Error::PinningRefused {
                requested: bytes,
                reason: format!("the limit is {} bytes", self.pin_limit),
            });
        }
        self.pinned.insert(address, bytes, None);
        Ok(())
    }

    fn unregister(&self, address: usize) {
        self.pinned.remove(address);
    }

    fn own_host_kind(&self, address: usize, bytes: usize) -> HostKind {
        self.pinned.kind(address, bytes, 0)
    }

    unsafe fn copy(&self, direction: Direction, block: &Block, stream: StreamHandle) -> Result<()> {
        debug_assert!(
            block.is_pitched() && block.conversion.is_none(),
            "a GPU's driver would refuse {block:?}"
        );
        // SAFETY: the caller's promise.
        unsafe { self.push_copy(direction, *block, stream) }
    }

    fn can_repack(&self) -> bool {
        self.can_repack
    }

    unsafe fn repack(
        &self,
        direction: Direction,
        block: &Block,
        stream: StreamHandle,
    ) -> Result<bool> {
        let host = direction.host_side().map(|side| block.span(side));
        if host.is_some_and(|span| self.pinned.kind(span.start, span.len(), 0) != HostKind::Pinned)
        {
            return Ok(false);
        }
        // SAFETY: the caller's promise.
        unsafe { self.push_copy(direction, *block, stream) }.map(|()| true)
    }

    unsafe fn copy_runs(&self, runs: &[Run], stream: StreamHandle) -> Result<()> {
        let runs = runs.to_vec();
        self.push_work(stream, &|| "a copy on the device".into(), move |declare| {
            runs.into_iter().try_for_each(|Run { addresses: [source, destination], bytes }| {
                declare(span(source, bytes), Access::Read)?;
                declare(span(destination, bytes), Access::Write)?;
                let block = Block::flat(source, destination, bytes);
                // SAFETY: the caller keeps both sides valid and undisturbed until this has run.
                unsafe { host::copy::block(&block, StorePolicy::Plain) };
                Ok(())
            })
        })
    }

    unsafe fn fill(
        &self,
        address: usize,
        bytes: usize,
        pattern: Pattern,
        stream: StreamHandle,
    ) -> Result<()> {
        self.push_work(stream, &|| "a fill".into(), move |declare| {
            declare(span(address, bytes), Access::Write)?;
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
        let Code::Cpu { name, body } = code.clone() else { return Err(NEEDS_GPU) };
        self.push_work(stream, &|| format!("the kernel `{name}`"), move |declare| {
            for argument in &invocation.arguments {
                if let Argument::Memory { address, bytes, access } = *argument {
                    declare(span(address, bytes), access)?;
                }
            }
            body(&invocation, declare)
        })
    }
}
