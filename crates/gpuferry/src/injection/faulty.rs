//! A CPU device that fails at one chosen call, and keeps account of what it has handed out.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use crate::backend::cpu::{self, Checks, Cpu};
use crate::backend::*;
use crate::error::{Error, Result};
use crate::info::DeviceInfo;
use crate::layout::Block;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// That call alone fails: it is out of memory, or it is refused pinning.
    Passing,
    /// So do all later ones.
    Lost,
}

/// A method, how many of its calls succeed first, and the fault.
pub(super) type Plan = (&'static str, usize, Fault);

pub(super) struct Faulty {
    cpu: Cpu,
    pub(super) plan: Mutex<Option<Plan>>,
    pub(super) calls: Mutex<BTreeMap<&'static str, usize>>,
    is_lost: RwLock<bool>,
    /// Events after the copies of host memory.
    host_copies: Mutex<Vec<EventHandle>>,
    /// Streams, events, allocations and pinned ranges.
    pub(super) held: AtomicUsize,
}

impl Faulty {
    /// It checks for races, so a release before the work's end is an error whatever the timing.
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self {
            cpu: Cpu::new(cpu::describe(), usize::MAX, Checks { races: true, shuffle: None }),
            plan: Mutex::default(),
            calls: Mutex::default(),
            is_lost: RwLock::default(),
            host_copies: Mutex::default(),
            held: AtomicUsize::new(0),
        })
    }

    /// Whether the host has waited for each copy of its memory. One that ended by luck doesn't count.
    pub(super) fn host_memory_is_free(&self) -> bool {
        self.host_copies.lock().iter().all(|&end| self.cpu.peek_event(end).unwrap())
    }

    pub(super) fn race(&self) -> Option<Error> {
        self.cpu.synchronize().err()
    }

    fn call<R>(&self, name: &'static str, call: impl FnOnce(&Cpu) -> Result<R>) -> Result<R> {
        let count = {
            let mut calls = self.calls.lock();
            let count = calls.entry(name).or_default();
            std::mem::replace(count, *count + 1)
        };
        let planned = self.plan.lock().take_if(|plan| (plan.0, plan.1) == (name, count));
        match (planned.map(|plan| plan.2), name) {
            (Some(Fault::Passing), "allocate") => {
                return Err(Error::OutOfDeviceMemory { requested: 1, free: 0 });
            }
            (Some(Fault::Passing), "register") => {
                return Err(Error::PinningRefused { requested: 1, reason: "injected".into() });
            }
            (Some(Fault::Passing), _) => {
                return Err(Error::Driver { call: name, code: 2, description: "injected".into() });
            }
            (Some(Fault::Lost), _) => {
                let mut is_lost = self.is_lost.write();
                // A lost device has stopped. This thread may only be observing, and so learn nothing.
                std::thread::scope(|scope| scope.spawn(|| self.cpu.synchronize()).join().unwrap())?;
                *is_lost = true;
            }
            (None, _) => {}
        }
        let is_lost = self.is_lost.read();
        if *is_lost {
            return Err(Error::DeviceLost { cause: "injected".into(), remedy: "none" });
        }
        call(&self.cpu)
    }

    fn obtain<R>(&self, name: &'static str, call: impl FnOnce(&Cpu) -> Result<R>) -> Result<R> {
        self.call(name, call).inspect(|_| _ = self.held.fetch_add(1, Ordering::Relaxed))
    }

    fn release(&self) -> &Cpu {
        self.held.fetch_sub(1, Ordering::Relaxed);
        &self.cpu
    }

    fn watch(&self, direction: Direction, stream: StreamHandle) -> Result<()> {
        if direction != Direction::OnDevice {
            let end = self.cpu.create_event(false)?;
            self.cpu.record_event(end, stream)?;
            self.host_copies.lock().push(end);
        }
        Ok(())
    }
}

macro_rules! forward {
    ($how:ident: $(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {$(
        fn $name(&self, $($argument: $kind),*) -> $result {
            forward!(@$how self, $name($($argument),*))
        }
    )*};
    (@plain $this:ident, $name:ident $arguments:tt) => { $this.cpu.$name $arguments };
    (@release $this:ident, $name:ident $arguments:tt) => { $this.release().$name $arguments };
    (@$how:ident $this:ident, $name:ident $arguments:tt) => {
        $this.$how(stringify!($name), |cpu| cpu.$name $arguments)
    };
}

impl Backend for Faulty {
    forward! { plain:
        fn info() -> &DeviceInfo;
        fn urgent_streams() -> &AtomicUsize;
        fn retire(address: usize, after: &mut dyn Iterator<Item = EventHandle>) -> ();
        fn free_stalls() -> bool;
        fn may_hold(address: usize) -> bool;
        fn own_host_kind(address: usize, bytes: usize) -> HostKind;
        fn can_repack() -> bool;
        fn unload_module(module: ModuleHandle) -> ();
        fn function(module: ModuleHandle, name: &CStr) -> Result<Option<Function>>;
    }
    forward! { call:
        fn free_memory() -> Result<usize>;
        fn synchronize() -> Result<()>;
        fn finish_frees() -> Result<()>;
        fn synchronize_stream(stream: StreamHandle) -> Result<()>;
        fn query_stream(stream: StreamHandle) -> Result<bool>;
        fn wait_event(stream: StreamHandle, event: EventHandle) -> Result<()>;
        fn add_callback(stream: StreamHandle, callback: Callback) -> Result<()>;
        fn record_event(event: EventHandle, stream: StreamHandle) -> Result<()>;
        fn query_event(event: EventHandle) -> Result<bool>;
        fn peek_event(event: EventHandle) -> Result<bool>;
        fn synchronize_event(event: EventHandle) -> Result<()>;
        fn elapsed(start: EventHandle, end: EventHandle) -> Result<Duration>;
        fn trim() -> Result<()>;
    }
    forward! { obtain:
        fn create_stream(name: &str, traits: StreamTraits) -> Result<StreamHandle>;
        fn create_event(timed: bool) -> Result<EventHandle>;
        fn allocate(bytes: usize) -> Result<usize>;
    }
    forward! { release:
        fn destroy_stream(stream: StreamHandle) -> ();
        fn destroy_event(event: EventHandle) -> ();
        fn unregister(address: usize) -> ();
    }

    unsafe fn inspect_stream(&self, stream: StreamHandle) -> Result<StreamTraits> {
        // SAFETY: the caller's promise, as in each call below.
        self.call("inspect_stream", |cpu| unsafe { cpu.inspect_stream(stream) })
    }

    unsafe fn free(&self, address: usize, bytes: usize) {
        // SAFETY: as above.
        unsafe { self.release().free(address, bytes) }
    }

    unsafe fn register(&self, address: usize, bytes: usize, access: Access) -> Result<()> {
        // SAFETY: as above.
        self.obtain("register", |cpu| unsafe { cpu.register(address, bytes, access) })
    }

    unsafe fn copy(&self, direction: Direction, block: &Block, stream: StreamHandle) -> Result<()> {
        self.call("copy", |cpu| {
            // SAFETY: as above.
            unsafe { cpu.copy(direction, block, stream) }
                .and_then(|()| self.watch(direction, stream))
        })
    }

    unsafe fn repack(
        &self,
        direction: Direction,
        block: &Block,
        stream: StreamHandle,
    ) -> Result<bool> {
        self.call("repack", |cpu| {
            // SAFETY: as above.
            unsafe { cpu.repack(direction, block, stream) }
                .and_then(|queued| self.watch(direction, stream).map(|()| queued))
        })
    }

    unsafe fn copy_runs(&self, runs: &[Run], stream: StreamHandle) -> Result<()> {
        // SAFETY: as above.
        self.call("copy_runs", |cpu| unsafe { cpu.copy_runs(runs, stream) })
    }

    unsafe fn fill(
        &self,
        address: usize,
        bytes: usize,
        pattern: Pattern,
        stream: StreamHandle,
    ) -> Result<()> {
        // SAFETY: as above.
        self.call("fill", |cpu| unsafe { cpu.fill(address, bytes, pattern, stream) })
    }

    unsafe fn load_module(&self, _image: &[u8]) -> Result<ModuleHandle> {
        Err(NEEDS_GPU)
    }

    unsafe fn launch(
        &self,
        code: &Code,
        invocation: Invocation,
        stream: StreamHandle,
    ) -> Result<()> {
        // SAFETY: as above.
        self.call("launch", |cpu| unsafe { cpu.launch(code, invocation, stream) })
    }
}
