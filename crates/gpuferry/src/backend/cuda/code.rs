//! Loads and launches GPU code. The caller makes the context current.

use std::ffi::{CStr, c_int, c_void};

use super::context::Context;
use super::driver::{call, text_of};
use super::table::{self, Driver, Handle};
use crate::backend::{Argument, Code, Function, Invocation};
use crate::error::{Error, Result};

/// Dynamic shared memory beyond this needs the kernel's consent.
const DEFAULT_SHARED_BYTES: usize = 48 << 10;

/// # Safety
/// As for [`Backend::load_module`](crate::backend::Backend::load_module).
pub(super) unsafe fn load(driver: &Driver, image: &[u8]) -> Result<Handle> {
    let mut module = 0;
    let mut log = vec![0u8; 16 << 10];
    let mut options = [table::JIT_ERROR_LOG_BUFFER, table::JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values: [*mut c_void; 2] =
        [log.as_mut_ptr().cast(), std::ptr::without_provenance_mut(log.len())];
    // SAFETY: the caller vouches for the image, and the log is passed with its length.
    let loaded = unsafe {
        call!(
            driver,
            cuModuleLoadDataEx(
                &mut module,
                image.as_ptr().cast(),
                2,
                options.as_mut_ptr(),
                values.as_mut_ptr()
            )
        )
    };
    match loaded {
        Err(Error::Driver { code, description, .. }) if code != table::OUT_OF_MEMORY => {
            let remedy = match code {
                table::UNSUPPORTED_PTX_VERSION => {
                    "update the driver, or compile with an older toolkit"
                }
                _ => "check that it is valid and built for this GPU",
            };
            Err(Error::Compile {
                what: format!("the driver rejected the module ({description}); {remedy}"),
                log: text_of(&log),
            })
        }
        other => other.map(|()| module),
    }
}

pub(super) fn function(context: &Context, module: Handle, name: &CStr) -> Result<Option<Function>> {
    let driver = context.driver;
    let mut handle = 0;
    // SAFETY: the module is loaded, the name ends in a NUL, and the call writes one handle.
    match unsafe { call!(driver, cuModuleGetFunction(&mut handle, module, name.as_ptr())) } {
        Err(Error::Driver { code: table::NOT_FOUND, .. }) => return Ok(None),
        other => other?,
    }
    let attribute = |attribute: c_int| {
        let mut value = 0;
        // SAFETY: writes one integer.
        unsafe { call!(driver, cuFuncGetAttribute(&mut value, attribute, handle)) }
            .map(|()| value as u32)
    };
    let per_block = context.attribute(table::DEVICE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize;
    let max_shared_bytes = per_block
        .max(DEFAULT_SHARED_BYTES)
        .saturating_sub(attribute(table::FUNCTION_SHARED_SIZE_BYTES)? as usize);
    if per_block > DEFAULT_SHARED_BYTES {
        // SAFETY: takes integers only.
        unsafe {
            call!(
                driver,
                cuFuncSetAttribute(
                    handle,
                    table::FUNCTION_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    max_shared_bytes as c_int
                )
            )
        }?;
    }
    Ok(Some(Function {
        code: Code::Gpu(handle),
        max_threads: attribute(table::FUNCTION_MAX_THREADS_PER_BLOCK)?,
        max_shared_bytes,
        parameter_sizes: parameter_sizes(driver, handle),
    }))
}

fn parameter_sizes(driver: &Driver, function: Handle) -> Option<Vec<usize>> {
    let query = driver.cuFuncGetParamInfo?;
    let mut sizes = Vec::new();
    loop {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: writes two sizes.
        match unsafe { query(function, sizes.len(), &mut offset, &mut size) } {
            table::SUCCESS => sizes.push(size),
            // The only way to learn the count is to ask for one too many.
            table::INVALID_VALUE => return Some(sizes),
            _ => return None,
        }
    }
}

/// # Safety
/// As for [`Backend::launch`](crate::backend::Backend::launch).
pub(super) unsafe fn launch(
    driver: &Driver,
    function: Handle,
    invocation: &Invocation,
    stream: Handle,
) -> Result<()> {
    let pointer_to = |argument: &Argument| match argument {
        Argument::Memory { address, .. } => std::ptr::from_ref(address).cast_mut().cast::<c_void>(),
        Argument::Value(bytes) => bytes.as_ptr().cast_mut().cast(),
    };
    let mut parameters: Vec<_> = invocation.arguments.iter().map(pointer_to).collect();
    let ([gx, gy, gz], [bx, by, bz]) = (invocation.grid, invocation.block);
    let shared = invocation.shared_bytes as u32;
    // SAFETY: the caller's promise. The driver only reads the parameters, before it returns.
    unsafe {
        call!(
            driver,
            cuLaunchKernel(
                function,
                gx,
                gy,
                gz,
                bx,
                by,
                bz,
                shared,
                stream,
                parameters.as_mut_ptr(),
                std::ptr::null_mut()
            )
        )
    }
}
