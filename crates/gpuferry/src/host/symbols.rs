//! Finds a library's own functions, even under `gpuferry exec`, whose `dlsym` gives out wrappers.

use std::ffi::{CStr, CString, c_char, c_void};

use libloading::Library;
use libloading::os::unix;

/// The preloaded library exports the `dlsym` that it hides under this name. Any release of gpuferry
/// may meet any other in one process, so the name stays.
const HIDDEN_DLSYM: &CStr = c"gpuferry_next_dlsym";

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// Keeps the library loaded.
pub(crate) struct Symbols {
    handle: usize,
    dlsym: Dlsym,
}

impl Symbols {
    pub(crate) fn of(library: Library) -> Self {
        // SAFETY: the name is a C string. What has that name is such a function, and null is `None`.
        let hidden = unsafe {
            let found = libc::dlsym(libc::RTLD_DEFAULT, HIDDEN_DLSYM.as_ptr());
            std::mem::transmute::<*mut c_void, Option<Dlsym>>(found)
        };
        let handle = unix::Library::from(library).into_raw().expose_provenance();
        Self { handle, dlsym: hidden.unwrap_or(libc::dlsym) }
    }

    /// # Safety
    /// `F` is the type of a pointer to that function, which is used only while `self` lives.
    pub(crate) unsafe fn function<F>(&self, name: &str) -> Option<F> {
        let (name, handle) = (CString::new(name).ok()?, self.handle());
        // SAFETY: the handle is live, and the caller vouches for the type.
        unsafe {
            let found = (self.dlsym)(handle, name.as_ptr());
            (!found.is_null()).then(|| std::mem::transmute_copy(&found))
        }
    }

    fn handle(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.handle)
    }
}

impl Drop for Symbols {
    fn drop(&mut self) {
        // SAFETY: the handle came from `into_raw`, and its functions are no longer used.
        drop(unsafe { unix::Library::from_raw(self.handle()) });
    }
}
