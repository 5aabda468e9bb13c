//! Ends the command with an error, rather than an abort, when the host has no more memory.
//!
//! The large buffers are allocated fallibly, but parsing or drawing a trace takes countless small
//! allocations, and Rust aborts if one of those fails. Its hook for that is unstable, so the
//! allocator notes the failure, and a handler of `SIGABRT` reports it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use signal_hook::consts::SIGABRT;
use signal_hook::low_level;

use crate::interrupt;

const MESSAGE: &[u8] = b"error: the host is out of memory; raise the process's limit (see `ulimit -a`), or use smaller inputs\n";

thread_local! {
    static HAS_FAILED: Cell<bool> = const { Cell::new(false) };
}

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

struct Allocator;

fn noted(block: *mut u8) -> *mut u8 {
    if block.is_null() {
        HAS_FAILED.set(true);
    }
    block
}

// SAFETY: each call goes to the system's allocator unchanged, and `noted` neither allocates nor panics.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        noted(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        noted(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        noted(unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

pub fn report_as_error() {
    let on_abort = || {
        if HAS_FAILED.get() {
            interrupt::remove_temporary_files_now();
            let _ = rustix::io::write(std::io::stderr(), MESSAGE);
            low_level::exit(1);
        }
        let _ = low_level::emulate_default_handler(SIGABRT);
    };
    // SAFETY: the handler waits for no lock, and only makes system calls. It goes beyond the default
    // action only where Rust itself aborts, which is outside the allocator.
    let _ = unsafe { low_level::register(SIGABRT, on_abort) };
}
