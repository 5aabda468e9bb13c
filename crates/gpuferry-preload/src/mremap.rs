//! Asking for huge pages splits a mapping, and `mremap` refuses to resize what is not one mapping.

use std::ffi::{c_int, c_void};

use crate::driver::{Address, next_dlsym};
use crate::process;

type Mremap = unsafe extern "C" fn(*mut c_void, usize, usize, c_int, ...) -> *mut c_void;

/// On x86-64 and aarch64 Linux, the optional argument is passed as a fixed one would be.
///
/// # Safety
/// As for `mremap`.
#[unsafe(no_mangle)]
unsafe extern "C" fn mremap(
    start: *mut c_void,
    len: usize,
    new_len: usize,
    flags: c_int,
    target: *mut c_void,
) -> *mut c_void {
    static NEXT: Address = Address::new();
    // SAFETY: glibc has the function, and the caller has made its promises. The advice changes no contents.
    unsafe {
        let next = NEXT.get_or(|| next_dlsym()(libc::RTLD_NEXT, c"mremap".as_ptr()));
        let call =
            || std::mem::transmute::<*mut c_void, Mremap>(next)(start, len, new_len, flags, target);
        let moved = call();
        if moved != libc::MAP_FAILED
            || *libc::__errno_location() != libc::EFAULT
            || !process::has_used_cuda()
        {
            return moved;
        }
        // The same advice for all of it joins the parts.
        libc::madvise(start, len, libc::MADV_HUGEPAGE);
        call()
    }
}
