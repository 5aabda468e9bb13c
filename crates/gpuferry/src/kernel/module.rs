//! GPU code: loading it, compiling it, and finding kernels in it.

use std::ffi::CString;
use std::fmt;
use std::sync::Arc;

use super::image;
use crate::backend::cuda::nvrtc::{self, Compiled};
use crate::backend::{
    Access, Function, ModuleHandle, NEEDS_GPU, SharedBackend, callback, check_same_device,
};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::DevicePool;
use crate::order::{Region, ReleaseKind, Tracker, Use};

/// Code that is loaded on a GPU. It stays loaded while one of its kernels exists or is queued,
/// and then until the next load or [`Device::trim`].
#[derive(Clone)]
pub struct Module {
    loaded: Arc<Loaded>,
    symbols: Arc<[String]>,
}

/// Code to launch, from [`Module::kernel`] for a GPU or [`Kernel::from_fn`] for the CPU device.
#[derive(Clone)]
pub struct Kernel {
    pub(super) name: Arc<str>,
    pub(super) function: Function,
    /// `None` for a closure.
    pub(super) module: Option<Arc<Loaded>>,
}

pub(super) struct Loaded {
    handle: ModuleHandle,
    /// Each launch counts as a read of the module.
    tracker: Tracker,
    pool: Arc<DevicePool>,
}

/// CUDA C++ for [`Device::compile`]. A `&str` converts to one.
#[derive(Clone, Debug)]
#[must_use]
pub struct CudaSource {
    name: String,
    text: String,
    headers: Vec<(String, String)>,
    options: Vec<String>,
}

impl CudaSource {
    /// Source text, which the compiler's log calls `kernel.cu`.
    pub fn new(text: impl Into<String>) -> Self {
        Self {
            name: "kernel.cu".into(),
            text: text.into(),
            headers: Vec::new(),
            options: Vec::new(),
        }
    }

    /// Sets the file name that the compiler's log shows.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Makes `text` available as `#include "name"`.
    pub fn header(mut self, name: impl Into<String>, text: impl Into<String>) -> Self {
        self.headers.push((name.into(), text.into()));
        self
    }

    /// Adds an NVRTC option, such as `-DWIDTH=8` or `--use_fast_math`.
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }
}

impl From<&str> for CudaSource {
    fn from(text: &str) -> Self {
        Self::new(text)
    }
}

impl Device {
    /// Loads PTX. If the driver rejects it, [`Error::Compile`] holds its log.
    pub fn load_ptx(&self, ptx: &str) -> Result<Module> {
        let ptx = ptx.trim_end_matches('\0');
        // The driver tells formats apart by their first bytes, and trusts the sizes in binary ones.
        let image = CString::new(format!(" {ptx}")).map_err(|error| {
            Error::invalid(
                "PTX",
                format!(
                    "it has a NUL at byte {}; pass text, or use load_cubin",
                    error.nul_position() - 1
                ),
            )
        })?;
        // SAFETY: it is text that ends in a NUL.
        unsafe { self.load(image.as_bytes_with_nul(), image::ptx_kernels(ptx)) }
    }

    /// Loads a cubin that was built for this GPU's architecture.
    ///
    /// A file that is cut short, or is no cubin at all, is refused.
    ///
    /// # Safety
    /// What is inside its sections is as a CUDA compiler wrote it, since the driver takes that on trust.
    pub unsafe fn load_cubin(&self, cubin: &[u8]) -> Result<Module> {
        let symbols = image::cubin_kernels(cubin)?;
        // The driver reads ELF headers in place, so they have to be aligned.
        let aligned: Vec<u64> = bytemuck::pod_collect_to_vec(cubin);
        // SAFETY: `cubin_kernels` found that the file is whole, and the caller answers for its content.
        unsafe { self.load(bytemuck::cast_slice(&aligned), symbols) }
    }

    /// Compiles CUDA C++ for this GPU and loads it. If that fails, [`Error::Compile`] holds the log.
    ///
    /// It needs NVRTC: what `GPUFERRY_NVRTC` names, or else one on the library path, in a toolkit,
    /// or among the packages of pip or conda. The source may include CUDA's headers, such as
    /// `cuda_fp16.h`, if they are installed there too.
    pub fn compile(&self, source: impl Into<CudaSource>) -> Result<Module> {
        let (architecture, driver) =
            self.info().compute_capability.zip(self.info().driver_version).ok_or(NEEDS_GPU)?;
        let CudaSource { name, text, headers, options } = &source.into();
        match nvrtc::compile(&nvrtc::Unit { name, text, headers, options }, architecture, driver)? {
            // SAFETY: NVRTC has just written it.
            Compiled::Cubin(cubin) => unsafe { self.load_cubin(&cubin) },
            Compiled::Ptx(ptx) => self.load_ptx(&ptx),
        }
    }

    /// # Safety
    /// As for [`Backend::load_module`](crate::backend::Backend::load_module).
    unsafe fn load(&self, image: &[u8], symbols: Vec<String>) -> Result<Module> {
        callback::forbid()?;
        self.shared.memory.releases.release(&[ReleaseKind::Module]);
        // SAFETY: the caller's promise.
        let handle = unsafe { self.shared.backend.load_module(image) }?;
        let loaded = Loaded {
            handle,
            tracker: Tracker::new(self.shared.backend.clone()),
            pool: self.shared.memory.clone(),
        };
        Ok(Module { loaded: Arc::new(loaded), symbols: symbols.into() })
    }
}

impl Module {
    /// The names of the kernels, as [`kernel`](Self::kernel) takes them.
    pub fn kernel_names(&self) -> Vec<&str> {
        self.symbols.iter().map(|symbol| self.shortest_name(symbol)).collect()
    }

    /// Finds a kernel by its symbol, or by its C++ name if it is global and not overloaded.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        callback::forbid()?;
        let symbol = self
            .symbols
            .iter()
            .find(|symbol| self.shortest_name(symbol) == name)
            .map_or(name, String::as_str);
        let lookup =
            |symbol: CString| self.loaded.tracker.backend.function(self.loaded.handle, &symbol);
        let Some(function) = CString::new(symbol).map_or(Ok(None), lookup)? else {
            let available = self.kernel_names().into_iter().map(String::from).collect();
            return Err(Error::NoSuchKernel { name: name.into(), available });
        };
        Ok(Kernel { name: name.into(), function, module: Some(self.loaded.clone()) })
    }

    fn shortest_name<'a>(&self, symbol: &'a str) -> &'a str {
        let plain = image::plain_name(symbol);
        let namesakes = self.symbols.iter().filter(|other| image::plain_name(other) == plain);
        if namesakes.count() == 1 { plain } else { symbol }
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Module").field(&self.symbols).finish()
    }
}

impl Kernel {
    /// The name in the module, or the one given with the closure.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.name).finish()
    }
}

impl Loaded {
    pub(super) fn used_on(&self, backend: &SharedBackend) -> Result<Use<'_>> {
        check_same_device(backend, &self.tracker.backend, "kernel")?;
        Ok(Region { tracker: &self.tracker, address: 0, bytes: 1 }.used(Access::Read))
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        struct Unload(SharedBackend, ModuleHandle);
        impl Drop for Unload {
            fn drop(&mut self) {
                self.0.unload_module(self.1);
            }
        }
        let (pool, fences) = (self.pool.clone(), self.tracker.take_fences());
        let unload = Unload(self.tracker.backend.clone(), self.handle);
        callback::release(move || pool.releases.hold(ReleaseKind::Module, fences, unload));
    }
}
