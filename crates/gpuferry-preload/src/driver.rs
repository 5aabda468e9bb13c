//! Finds the driver's own functions, if the program has loaded it.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

pub(crate) type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

const LIBRARY: &CStr = c"libcuda.so.1";
/// The first version of `dlsym`, which every glibc has.
const DLSYM_VERSION: &CStr =
    if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };

/// An address that is looked up until it is found. It takes no lock and allocates nothing, since an
/// allocator may call `dlsym` while it starts.
pub(crate) struct Address(AtomicPtr<c_void>);

impl Address {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    #[inline]
    pub(crate) fn get_or(&self, look_up: impl FnOnce() -> *mut c_void) -> *mut c_void {
        let mut address = self.0.load(Ordering::Acquire);
        if address.is_null() {
            address = look_up();
            self.0
                .fetch_update(Ordering::AcqRel, Ordering::Acquire, |known| {
                    known.is_null().then_some(address)
                })
                .ok();
        }
        address
    }

    /// The driver's function of this name, or null.
    #[inline]
    pub(crate) fn in_driver(&self, name: &CStr) -> *mut c_void {
        self.get_or(|| look_up_in_driver(name))
    }
}

/// The `dlsym` that the program would have had without us.
pub(crate) fn next_dlsym() -> Dlsym {
    static NEXT: Address = Address::new();
    let name = c"dlsym".as_ptr();
    // SAFETY: the names are C strings, and glibc has `dlsym` in that version. Its answer is itself, or
    // the wrapper of a library that is preloaded after us.
    unsafe {
        let as_dlsym = |address| std::mem::transmute::<*mut c_void, Dlsym>(address);
        as_dlsym(NEXT.get_or(|| {
            as_dlsym(libc::dlvsym(libc::RTLD_NEXT, name, DLSYM_VERSION.as_ptr()))(
                libc::RTLD_NEXT,
                name,
            )
        }))
    }
}

/// For a call that has reached us in place of a library's own stub, which would have loaded it.
#[cold]
pub(crate) fn load() {
    // SAFETY: this is NVIDIA's driver, whose initialisers are fit to run in any process.
    unsafe { libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_LAZY) };
}

#[cold]
fn look_up_in_driver(name: &CStr) -> *mut c_void {
    static DRIVER: Address = Address::new();
    // SAFETY: the names are C strings, and nothing is loaded. The handle is never closed, so the
    // addresses stay valid.
    unsafe {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
        let driver = DRIVER.get_or(|| libc::dlopen(LIBRARY.as_ptr(), flags));
        let found = if driver.is_null() { driver } else { next_dlsym()(driver, name.as_ptr()) };
        // The program must not find an error of ours there.
        libc::dlerror();
        found
    }
}
