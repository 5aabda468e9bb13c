//! The driver's functions that have wrappers. Each is exported for programs that link the driver, and
//! is handed out in place of the driver's own to those that look it up.
#![allow(non_snake_case, reason = "the names are the driver's")]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use gpuferry::interposition::MemoryType::{Device, Host, Unified};
use gpuferry::interposition::{ContextEnd, Memcpy, Work};

use crate::calls::{self, SUCCESS, Status, Stream};
use crate::driver::{self, Address};
use crate::process;

/// What the driver says when it has not started. Without a driver there is no better answer.
const NOT_INITIALIZED: Status = 3;
/// The handles of the default streams.
const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

pub(crate) struct EntryPoint {
    name: &'static CStr,
    address: Address,
    /// The exported symbol might resolve to another preloaded library, so this is a private function.
    wrapper: fn() -> *mut c_void,
    is_wanted: fn() -> bool,
}

impl EntryPoint {
    #[inline]
    pub(crate) fn in_driver(&self) -> *mut c_void {
        self.address.in_driver(self.name)
    }

    #[inline]
    fn to_call(&self) -> *mut c_void {
        if self.in_driver().is_null() {
            driver::load();
        }
        self.in_driver()
    }

    /// Going by the address settles the version and the default stream, and leaves newer ones alone.
    pub(crate) fn wrapper_for(&self, found: *mut c_void) -> Option<*mut c_void> {
        (found == self.in_driver() && (self.is_wanted)()).then(self.wrapper)
    }
}

pub(crate) fn named(name: &CStr) -> Option<&'static EntryPoint> {
    ALL.iter().copied().find(|entry| entry.name == name)
}

/// Puts a wrapper in place of the answer of `cuGetProcAddress`, if there is one.
///
/// # Safety
/// The arguments are those of a call that ended with this status.
unsafe fn wrap_answer(status: Status, symbol: *const c_char, answer: *mut *mut c_void) -> Status {
    // SAFETY: the driver has just read the one and written the other.
    unsafe {
        if status == SUCCESS && !symbol.is_null() && !answer.is_null() && !(*answer).is_null() {
            let symbol = CStr::from_ptr(symbol).to_bytes();
            let mut versions = ALL.iter().filter(|entry| entry.name.to_bytes().starts_with(symbol));
            *answer = versions.find_map(|entry| entry.wrapper_for(*answer)).unwrap_or(*answer);
        }
    }
    status
}

fn always() -> bool {
    true
}

/// Of two names, the second is for the per-thread default stream. In a body, the first name that
/// `with` gives is the driver's call, and the second makes a `Stream` of a handle.
macro_rules! entry_points {
    (with $call:ident, $stream:ident; $($wanted:path { $($first:ident $(| $second:ident)? ($($parameters:tt)*) => $body:expr;)* })*) => {
        $($(entry_points!(@both $first [$($second)?] ($($parameters)*) $wanted, $call, $stream, $body);)*)*
        static ALL: &[&EntryPoint] = &[$($(&$first::ENTRY, $(&$second::ENTRY,)?)*)*];
    };
    (@both $first:ident [] $($rest:tt)*) => { entry_points!(@one LEGACY $first $($rest)*); };
    (@both $first:ident [$second:ident] $($rest:tt)*) => {
        entry_points!(@one LEGACY $first $($rest)*);
        entry_points!(@one PER_THREAD $second $($rest)*);
    };
    (@one $default:ident $name:ident ($($argument:ident: $kind:ty),*) $wanted:path, $call:ident, $stream:ident, $body:expr) => {
        mod $name {
            use super::*;

            pub(super) static ENTRY: EntryPoint = EntryPoint {
                name: match CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                    Ok(name) => name,
                    Err(_) => unreachable!(),
                },
                address: Address::new(),
                wrapper: || wrapper as *mut c_void,
                is_wanted: $wanted,
            };

            #[unsafe(export_name = stringify!($name))]
            unsafe extern "C" fn exported($($argument: $kind),*) -> Status {
                // SAFETY: both have the contract of the driver's function.
                unsafe { wrapper($($argument),*) }
            }

            #[allow(unused_variables, clippy::too_many_arguments)]
            unsafe extern "C" fn wrapper($($argument: $kind),*) -> Status {
                let $stream = |handle| Stream(if handle == 0 { $default } else { handle });
                // SAFETY: the signature is that of `cuda.h`, and null is `None`. The program has made the
                // promises that the driver's function asks for, and the bodies need no others.
                unsafe {
                    type Function = unsafe extern "C" fn($($kind),*) -> Status;
                    let function = std::mem::transmute::<*mut c_void, Option<Function>>(ENTRY.to_call());
                    let Some(function) = function else { return NOT_INITIALIZED };
                    let $call = || function($($argument),*);
                    if $wanted() { $body } else { $call() }
                }
            }
        }
    };
}

entry_points! {
    with call, stream;
    always {
        cuGetProcAddress(symbol: *const c_char, answer: *mut *mut c_void, version: c_int, flags: usize)
            => wrap_answer(call(), symbol, answer);
        cuGetProcAddress_v2(symbol: *const c_char, answer: *mut *mut c_void, version: c_int, flags: usize, outcome: *mut c_void)
            => wrap_answer(call(), symbol, answer);

        cuMemcpy | cuMemcpy_ptds(to: usize, from: usize, bytes: usize)
            => calls::copy(Some(Memcpy::flat([(Unified, from), (Unified, to)], bytes)), stream(0), false, call);
        cuMemcpyHtoD_v2 | cuMemcpyHtoD_v2_ptds(to: usize, from: usize, bytes: usize)
            => calls::copy(Some(Memcpy::flat([(Host, from), (Device, to)], bytes)), stream(0), false, call);
        cuMemcpyDtoH_v2 | cuMemcpyDtoH_v2_ptds(to: usize, from: usize, bytes: usize)
            => calls::copy(Some(Memcpy::flat([(Device, from), (Host, to)], bytes)), stream(0), false, call);
        cuMemcpy2D_v2 | cuMemcpy2D_v2_ptds(copy: *const c_void)
            => calls::copy(Memcpy::from_2d(copy), stream(0), false, call);
        cuMemcpy2DUnaligned_v2 | cuMemcpy2DUnaligned_v2_ptds(copy: *const c_void)
            => calls::copy(Memcpy::from_2d(copy), stream(0), false, call);
        cuMemcpy3D_v2 | cuMemcpy3D_v2_ptds(copy: *const c_void)
            => calls::copy(Memcpy::from_3d(copy), stream(0), false, call);

        cuMemcpyAsync | cuMemcpyAsync_ptsz(to: usize, from: usize, bytes: usize, on: usize)
            => calls::copy(Some(Memcpy::flat([(Unified, from), (Unified, to)], bytes)), stream(on), true, call);
        cuMemcpyHtoDAsync_v2 | cuMemcpyHtoDAsync_v2_ptsz(to: usize, from: usize, bytes: usize, on: usize)
            => calls::copy(Some(Memcpy::flat([(Host, from), (Device, to)], bytes)), stream(on), true, call);
        cuMemcpyDtoHAsync_v2 | cuMemcpyDtoHAsync_v2_ptsz(to: usize, from: usize, bytes: usize, on: usize)
            => calls::copy(Some(Memcpy::flat([(Device, from), (Host, to)], bytes)), stream(on), true, call);
        cuMemcpy2DAsync_v2 | cuMemcpy2DAsync_v2_ptsz(copy: *const c_void, on: usize)
            => calls::copy(Memcpy::from_2d(copy), stream(on), true, call);
        cuMemcpy3DAsync_v2 | cuMemcpy3DAsync_v2_ptsz(copy: *const c_void, on: usize)
            => calls::copy(Memcpy::from_3d(copy), stream(on), true, call);

        cuCtxDestroy(context: usize) => calls::end_context(ContextEnd::Destroy(context), call);
        cuCtxDestroy_v2(context: usize) => calls::end_context(ContextEnd::Destroy(context), call);
        cuCtxDetach(context: usize) => calls::end_context(ContextEnd::Destroy(context), call);
        cuDevicePrimaryCtxReset(gpu: c_int) => calls::end_context(ContextEnd::Reset(gpu as usize), call);
        cuDevicePrimaryCtxReset_v2(gpu: c_int) => calls::end_context(ContextEnd::Reset(gpu as usize), call);
        cuDevicePrimaryCtxRelease(gpu: c_int) => calls::end_context(ContextEnd::Release(gpu as usize), call);
        cuDevicePrimaryCtxRelease_v2(gpu: c_int) => calls::end_context(ContextEnd::Release(gpu as usize), call);
    }
    process::is_tracing {
        cuMemcpyDtoD_v2 | cuMemcpyDtoD_v2_ptds(to: usize, from: usize, bytes: usize)
            => calls::copy(Some(Memcpy::flat([(Device, from), (Device, to)], bytes)), stream(0), false, call);
        cuMemcpyDtoDAsync_v2 | cuMemcpyDtoDAsync_v2_ptsz(to: usize, from: usize, bytes: usize, on: usize)
            => calls::copy(Some(Memcpy::flat([(Device, from), (Device, to)], bytes)), stream(on), true, call);

        cuMemsetD8_v2 | cuMemsetD8_v2_ptds(to: usize, value: u8, count: usize)
            => calls::queue(Work::Fill(count), stream(0), call);
        cuMemsetD8Async | cuMemsetD8Async_ptsz(to: usize, value: u8, count: usize, on: usize)
            => calls::queue(Work::Fill(count), stream(on), call);
        cuMemsetD32_v2 | cuMemsetD32_v2_ptds(to: usize, value: c_uint, count: usize)
            => calls::queue(Work::Fill(count.saturating_mul(4)), stream(0), call);
        cuMemsetD32Async | cuMemsetD32Async_ptsz(to: usize, value: c_uint, count: usize, on: usize)
            => calls::queue(Work::Fill(count.saturating_mul(4)), stream(on), call);

        cuLaunchKernel | cuLaunchKernel_ptsz(kernel: usize, gx: c_uint, gy: c_uint, gz: c_uint, bx: c_uint, by: c_uint, bz: c_uint, shared: c_uint, on: usize, values: *mut c_void, extra: *mut c_void)
            => calls::launch(kernel, stream(on), call);
        cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz(kernel: usize, gx: c_uint, gy: c_uint, gz: c_uint, bx: c_uint, by: c_uint, bz: c_uint, shared: c_uint, on: usize, values: *mut c_void)
            => calls::launch(kernel, stream(on), call);
        cuLaunchKernelEx | cuLaunchKernelEx_ptsz(config: *const LaunchConfig, kernel: usize, values: *mut c_void, extra: *mut c_void)
            => config.as_ref().map_or_else(call, |config| calls::launch(kernel, stream(config.stream), call));
        cuGraphLaunch | cuGraphLaunch_ptsz(graph: usize, on: usize) => calls::queue(Work::Graph, stream(on), call);

        cuCtxSynchronize() => calls::wait("device synchronize", call);
        cuCtxSynchronize_v2(context: usize) => calls::wait("device synchronize", call);
        cuStreamSynchronize | cuStreamSynchronize_ptsz(on: usize) => calls::wait("stream synchronize", call);
        cuEventSynchronize(event: usize) => calls::wait("event synchronize", call);
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    grid_block_and_shared_bytes: [c_uint; 7],
    stream: usize,
    attributes: usize,
    attribute_count: c_uint,
}
