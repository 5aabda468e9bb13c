//! Kernels: GPU code from modules, closures for the CPU device, and the built-in ones.

mod builtin;
mod closure;
mod image;
mod launch;
mod module;

pub use self::builtin::{AddKernel, Addable, CopyKernel};
pub use self::closure::KernelCall;
pub use self::launch::{Dimensions, Launch};
pub use self::module::{CudaSource, Kernel, Module};
