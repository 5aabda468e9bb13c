//! Loads the driver once for the process, and turns its codes into errors.

use std::ffi::{CStr, c_int};
use std::sync::OnceLock;

use libloading::Library;
use libloading::os::unix;

use super::table::{self, Driver, Status};
use crate::error::{Error, Result};
use crate::host::process::ProcessId;
use crate::info::Version;

const LIBRARY: &str = "libcuda.so.1";
const OLDEST: Version = Version { major: 12, minor: 0 };
const UPDATE: &str = "install NVIDIA driver 525 (CUDA 12.0) or later";

/// Calls an entry point and checks its status.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}
pub(super) use call;

impl Driver {
    /// The initialised driver.
    pub(super) fn get() -> Result<&'static Self> {
        static STARTED: OnceLock<(Result<&'static Driver>, ProcessId)> = OnceLock::new();
        match STARTED.get_or_init(|| (Self::start(), ProcessId::default())) {
            (Ok(driver), process) => process.check().map(|()| *driver),
            (Err(error), _) => Err(error.clone()),
        }
    }

    /// The driver, which may not be initialised. It is never unloaded, which would crash its threads.
    pub(super) fn loaded() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Driver>> = OnceLock::new();
        let load = || {
            // SAFETY: this is NVIDIA's driver, whose initialisers are fit to run in any process.
            let library = unsafe { Library::new(LIBRARY) }.map_err(|error| {
                no_gpu(format!("the NVIDIA driver did not load ({}); {UPDATE}, or give the container access to the GPU", load_failure(&error)))
            })?;
            // SAFETY: the table follows `cuda.h`.
            unsafe { Self::load(library) }.map_err(|symbol| {
                no_gpu(format!("the driver is too old, as it lacks {symbol}; {UPDATE}"))
            })
        };
        LOADED.get_or_init(load).as_ref().map_err(Error::clone)
    }

    fn start() -> Result<&'static Self> {
        // SAFETY: this loads nothing, so no initialiser runs.
        let was_loaded =
            unsafe { unix::Library::open(Some(LIBRARY), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }
                .is_ok();
        let driver = Self::loaded()?;
        // SAFETY: takes flags only.
        Err(no_gpu(match unsafe { (driver.cuInit)(0) } {
            table::SUCCESS if driver.version() >= OLDEST => return Ok(driver),
            table::SUCCESS => {
                format!("the driver supports CUDA {} only; {UPDATE}", driver.version())
            }
            // That is its answer once another library has started it in a parent process.
            table::NOT_INITIALIZED if was_loaded => return Err(Error::Forked {}),
            table::NO_DEVICE => {
                "the driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES".into()
            }
            table::STUB_LIBRARY => format!(
                "{LIBRARY} is the toolkit's stub; take its stubs folder out of LD_LIBRARY_PATH"
            ),
            status => format!(
                "the driver did not start ({}, code {status}); check nvidia-smi",
                driver.describe(status)
            ),
        }))
    }

    pub(super) fn version(&self) -> Version {
        let mut encoded: c_int = 0;
        // SAFETY: writes one integer, and fails only for a null pointer.
        unsafe { (self.cuDriverGetVersion)(&mut encoded) };
        Version { major: encoded as u32 / 1000, minor: encoded as u32 % 1000 / 10 }
    }

    pub(super) fn attribute(&self, device: c_int, attribute: c_int) -> Result<u32> {
        let mut value = 0;
        // SAFETY: writes one integer.
        unsafe { call!(self, cuDeviceGetAttribute(&mut value, attribute, device)) }?;
        Ok(value as u32)
    }

    #[inline]
    pub(super) fn check(&self, call: &'static str, code: Status) -> Result<()> {
        if code == table::SUCCESS { Ok(()) } else { self.fail(call, code) }
    }

    #[cold]
    fn fail(&self, call: &'static str, code: Status) -> Result<()> {
        match code {
            _ if table::STICKY.contains(&code) => Err(Error::DeviceLost {
                cause: format!("{} (code {code})", self.describe(code)),
                remedy: "mend the kernel at fault, and restart the process",
            }),
            _ => Err(Error::Driver { call, code, description: self.describe(code) }),
        }
    }

    /// Checks the status of a query, and gives its answer.
    pub(super) fn is_ready(&self, call: &'static str, code: Status) -> Result<bool> {
        if code == table::NOT_READY { Ok(false) } else { self.check(call, code).map(|()| true) }
    }

    fn describe(&self, status: Status) -> String {
        let mut text = std::ptr::null();
        // SAFETY: the driver writes null, or a pointer to a static C string.
        unsafe {
            (self.cuGetErrorString)(status, &mut text);
            if text.is_null() {
                "unknown error".into()
            } else {
                CStr::from_ptr(text).to_string_lossy().into_owned()
            }
        }
    }
}

fn no_gpu(reason: String) -> Error {
    Error::NoGpu { reason }
}

/// The dynamic loader's own words, which `libloading` keeps in the error's source.
pub(super) fn load_failure(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

/// The text before the first NUL of a buffer that C code filled.
pub(super) fn text_of(buffer: &[u8]) -> String {
    let text = buffer.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).trim_end().to_owned()
}
