//! Host memory for the results that a pipeline hands to a closure.
#![forbid(unsafe_code)]

use std::ops::DerefMut;

use bytemuck::Pod;

use crate::device::Device;
use crate::error::{Error, Result, byte_size};

/// Pinned if possible, which saves the workers a copy.
pub(super) fn result_memory<U: Pod>(
    device: &Device,
    len: usize,
) -> Result<Box<dyn DerefMut<Target = [U]>>> {
    if let Ok(pinned) = device.pinned_zeros(len) {
        return Ok(Box::new(pinned));
    }
    let requested = byte_size::<U>(len)?;
    let pageable = bytemuck::try_zeroed_vec(len).map_err(|()| Error::OutOfHostMemory { requested });
    Ok(Box::new(pageable?))
}
