//! Closures as kernels, for the CPU device.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use super::{Dimensions, Kernel};
use crate::backend::{Access, Argument, Code, Declare, Function, Invocation};
use crate::error::{Error, Result};
use crate::layout::ranges;

/// The limits of current GPUs, so that a launch they would reject fails here too.
const MAX_THREADS: u32 = 1024;
const MAX_SHARED_BYTES: usize = 227 << 10;

/// What a closure kernel gets: the arguments of its launch, by position, and the shape.
///
/// As on a GPU, arguments are bytes. Their sizes are checked, but not their types.
pub struct KernelCall<'a> {
    invocation: &'a Invocation,
    declare: Declare<'a>,
    /// Which `write` arguments have been handed out.
    taken: Vec<Cell<bool>>,
}

impl Kernel {
    /// Makes a kernel for the CPU device. `body` runs once for each launch, for the whole grid.
    ///
    /// An error or a panic in it is a kernel fault: the device is lost, as a GPU would be.
    ///
    /// ```
    /// use gpuferry::{Device, Kernel};
    ///
    /// let scale = Kernel::from_fn("scale", |call| {
    ///     let factor = call.value::<f32>(1)?;
    ///     call.write::<f32>(0)?.iter_mut().for_each(|x| *x *= factor);
    ///     Ok(())
    /// });
    /// let stream = Device::cpu()?.stream()?;
    /// let mut x = stream.upload(&[1.0f32, 2.0])?;
    /// // SAFETY: the closure uses nothing but its arguments.
    /// unsafe { stream.launch(&scale).threads(2).write(&mut x).value(3.0f32).submit() }?;
    /// assert_eq!(stream.download(&x)?, [3.0, 6.0]);
    /// # Ok::<(), gpuferry::Error>(())
    /// ```
    pub fn from_fn(
        name: impl Into<String>,
        body: impl Fn(&KernelCall<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let name = Arc::<str>::from(name.into());
        let own_name = name.clone();
        let run = move |invocation: &Invocation, declare: Declare<'_>| {
            let taken = vec![Cell::new(false); invocation.arguments.len()];
            body(&KernelCall { invocation, declare, taken })
                .map_err(|error| Error::user(format!("the kernel `{own_name}` failed ({error})")))
        };
        let function = Function {
            code: Code::Cpu { name: name.clone(), body: Arc::new(run) },
            max_threads: MAX_THREADS,
            max_shared_bytes: MAX_SHARED_BYTES,
            parameter_sizes: None,
        };
        Self { name, function, module: None }
    }
}

impl KernelCall<'_> {
    /// The argument at `index`, which was added with [`Launch::read`](crate::Launch::read).
    pub fn read<T: Pod>(&self, index: usize) -> Result<&[T]> {
        let (start, len) = self.memory(index, Access::Read)?;
        // SAFETY: the memory is initialised, fits `T`, and nothing writes it while the kernel runs.
        Ok(unsafe { std::slice::from_raw_parts(start, len) })
    }

    /// The argument at `index`, which was added with [`Launch::write`](crate::Launch::write).
    /// Each can be had once.
    #[allow(clippy::mut_from_ref, reason = "`taken` makes the reference unique")]
    pub fn write<T: Pod>(&self, index: usize) -> Result<&mut [T]> {
        let (start, len) = self.memory(index, Access::Write)?;
        if self.taken[index].replace(true) {
            return Err(mismatch(index, "was taken already; keep the first slice"));
        }
        // SAFETY: as in `read`. The launch held an exclusive view, and this is its only reference.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, len) })
    }

    /// The argument at `index`, which was added with [`Launch::value`](crate::Launch::value).
    pub fn value<T: Pod>(&self, index: usize) -> Result<T> {
        let Argument::Value(bytes) = self.argument(index)? else {
            return Err(mismatch(index, "is memory; use read or write"));
        };
        bytemuck::try_pod_read_unaligned(bytes).map_err(|_| {
            mismatch(
                index,
                &format!(
                    "has {} bytes, not {}; use the type that was passed",
                    bytes.len(),
                    size_of::<T>()
                ),
            )
        })
    }

    /// The `len` elements at a device pointer, to read. The race checker sees this access.
    ///
    /// # Safety
    /// The range lies within one allocation, and this kernel holds no mutable slice of it. Work that
    /// writes it, and its release, are ordered against this launch, or races are checked.
    pub unsafe fn read_raw<T: Pod>(&self, device_ptr: u64, len: usize) -> Result<&[T]> {
        let start = self.raw_memory(device_ptr, len, Access::Read)?;
        // SAFETY: the caller's promise; the checker refuses an access that is unordered.
        Ok(unsafe { std::slice::from_raw_parts(start, len) })
    }

    /// The `len` elements at a device pointer, to write. The race checker sees this access.
    ///
    /// # Safety
    /// As for [`read_raw`](Self::read_raw), for shared slices and for work that reads too.
    #[allow(clippy::mut_from_ref, reason = "the caller makes the reference unique")]
    pub unsafe fn write_raw<T: Pod>(&self, device_ptr: u64, len: usize) -> Result<&mut [T]> {
        let start = self.raw_memory(device_ptr, len, Access::Write)?;
        // SAFETY: as in `read_raw`.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, len) })
    }

    fn raw_memory<T: Pod>(&self, device_ptr: u64, len: usize, access: Access) -> Result<*mut T> {
        let range = ranges::at_pointer::<T>(device_ptr, len)?;
        (self.declare)(range.clone(), access)?;
        Ok(if range.is_empty() { std::ptr::dangling_mut() } else { range.start as *mut T })
    }

    /// The number of blocks.
    pub fn grid(&self) -> Dimensions {
        <(u32, u32, u32)>::from(self.invocation.grid).into()
    }

    /// The number of threads in a block.
    pub fn block(&self) -> Dimensions {
        <(u32, u32, u32)>::from(self.invocation.block).into()
    }

    fn argument(&self, index: usize) -> Result<&Argument> {
        let arguments = &self.invocation.arguments;
        arguments.get(index).ok_or_else(|| {
            mismatch(index, &format!("is missing, as the launch has {}; add it", arguments.len()))
        })
    }

    fn memory<T: Pod>(&self, index: usize, wanted: Access) -> Result<(*mut T, usize)> {
        match *self.argument(index)? {
            Argument::Value(_) => Err(mismatch(index, "is a value; use value")),
            Argument::Memory { access: Access::Read, .. } if wanted == Access::Write => {
                Err(mismatch(index, "was added with read; add it with write"))
            }
            Argument::Memory { access: Access::Write, .. } if wanted == Access::Read => {
                Err(mismatch(index, "was added with write; take it with write"))
            }
            Argument::Memory { bytes: 0, .. } => Ok((std::ptr::dangling_mut(), 0)),
            Argument::Memory { address, bytes, .. }
                if bytes.is_multiple_of(size_of::<T>())
                    && address.is_multiple_of(align_of::<T>()) =>
            {
                Ok((address as *mut T, bytes / size_of::<T>()))
            }
            Argument::Memory { bytes, .. } => Err(mismatch(
                index,
                &format!(
                    "has {bytes} bytes, which are no array of {}; use the type that was passed",
                    std::any::type_name::<T>()
                ),
            )),
        }
    }
}

impl fmt::Debug for KernelCall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KernelCall").field(self.invocation).finish()
    }
}

fn mismatch(index: usize, problem: &str) -> Error {
    Error::invalid("kernel arguments", format!("argument {index} {problem}"))
}
