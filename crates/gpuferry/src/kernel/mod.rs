//! Kernels: GPU code from modules, closures for the CPU device, and the built-in ones.

mod builtin;
mod closure;
mod image;
mod launch;
mod module;

use std::fmt;
use std::sync::Arc;

pub use self::builtin::{AddKernel, Addable, CopyKernel};
pub use self::closure::KernelCall;
pub use self::launch::{Dimensions, Launch};
use self::module::Loaded;
pub use self::module::{CudaSource, Module};
use crate::backend::Function;

/// Code to launch, from [`Module::kernel`] for a GPU or [`Kernel::from_fn`] for the CPU device.
#[derive(Clone)]
pub struct Kernel {
    name: Arc<str>,
    function: Function,
    /// `None` for a closure.
    module: Option<Arc<Loaded>>,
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
