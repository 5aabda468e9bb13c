//! Wraps `dlsym`, by which cudart and most bindings reach the driver.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};

use crate::driver::{Dlsym, next_dlsym};
use crate::entry_points;

/// glibc takes `RTLD_NEXT` and `RTLD_DEFAULT` relative to the return address, so this jumps to the
/// function that `choose` names, and leaves no frame of its own.
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        "endbr64",
        "push rdi",
        "push rsi",
        "sub rsp, 8",
        "call {choose}",
        "add rsp, 8",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        choose = sym choose,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "bti c",
        "stp x29, x30, [sp, #-32]!",
        "stp x0, x1, [sp, #16]",
        "bl {choose}",
        "mov x16, x0",
        "ldp x0, x1, [sp, #16]",
        "ldp x29, x30, [sp], #32",
        "br x16",
        choose = sym choose,
    );
}

/// # Safety
/// As for `dlsym`.
unsafe extern "C" fn choose(handle: *mut c_void, name: *const c_char) -> Dlsym {
    // SAFETY: the caller's promise. The first test calls nothing in libc, since another library may
    // wrap `strlen` and be asking for the real one.
    let entry = unsafe {
        let is_cuda = *name as u8 == b'c' && *name.add(1) as u8 == b'u';
        if is_cuda { entry_points::named(CStr::from_ptr(name)) } else { None }
    };
    let Some(entry) = entry else { return next_dlsym() };
    if handle != libc::RTLD_DEFAULT && handle != libc::RTLD_NEXT {
        look_up_and_wrap
    } else if entry.in_driver().is_null() {
        look_up_behind_us
    } else {
        next_dlsym()
    }
}

/// # Safety
/// As for `dlsym`.
unsafe extern "C" fn look_up_and_wrap(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller's promise.
    let (found, entry) =
        unsafe { (next_dlsym()(handle, name), entry_points::named(CStr::from_ptr(name))) };
    match entry.filter(|_| !found.is_null()) {
        // The handle is the program's own, through which all preloaded libraries show.
        // SAFETY: the caller's promise.
        Some(entry) if is_ours(found) && entry.in_driver().is_null() => unsafe {
            look_up_behind_us(handle, name)
        },
        entry => entry.and_then(|entry| entry.wrapper_for(found)).unwrap_or(found),
    }
}

fn is_ours(function: *mut c_void) -> bool {
    // SAFETY: zeros are a valid `Dl_info`, and the call only fills that in.
    let library_of = |address| unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address, &mut info);
        info.dli_fbase
    };
    library_of(function) == library_of(is_ours as *mut c_void)
}

/// A program that asks whether the driver has a function must not be told yes on our account.
///
/// # Safety
/// As for `dlsym`.
unsafe extern "C" fn look_up_behind_us(_: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller's promise.
    let found = unsafe { next_dlsym()(libc::RTLD_NEXT, name) };
    // Otherwise the call could become a jump, and `RTLD_NEXT` would be relative to the caller.
    std::hint::black_box(found)
}

/// Every copy of gpuferry in the process finds the driver's own functions through this.
///
/// # Safety
/// As for `dlsym`.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpuferry_next_dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller's promise.
    unsafe { next_dlsym()(handle, name) }
}
