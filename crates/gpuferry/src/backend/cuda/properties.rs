//! What a GPU is and can do.

use std::ffi::c_int;
use std::ops::RangeInclusive;

use super::context::Context;
use super::driver::{call, text_of};
use super::table::{self, Driver};
use crate::error::Result;
use crate::host::numa;
use crate::info::{DeviceInfo, DeviceKind, Version};

/// Describes a GPU without keeping its context, which takes memory on it. A GPU that is busy or
/// full gives no context, and is described with the reason.
pub(crate) fn describe(ordinal: usize) -> Result<DeviceInfo> {
    let info = without_context(Driver::get()?, ordinal)?;
    Ok(match Context::retain(ordinal).and_then(|context| priority_range(&context)) {
        Ok(priority_range) => DeviceInfo { priority_range, ..info },
        Err(reason) => DeviceInfo { unavailable_reason: Some(reason.to_string()), ..info },
    })
}

pub(super) fn describe_open(context: &Context, ordinal: usize) -> Result<DeviceInfo> {
    let priority_range = priority_range(context)?;
    Ok(DeviceInfo { priority_range, ..without_context(context.driver, ordinal)? })
}

fn priority_range(context: &Context) -> Result<Option<RangeInclusive<i32>>> {
    let _current = context.enter()?;
    let (mut least, mut most) = (0, 0);
    // SAFETY: writes two integers.
    unsafe { call!(context.driver, cuCtxGetStreamPriorityRange(&mut least, &mut most)) }?;
    Ok((most != least).then_some(most..=least))
}

fn without_context(driver: &Driver, ordinal: usize) -> Result<DeviceInfo> {
    let (mut device, mut total_memory) = (0, 0);
    let (mut name, mut bus) = ([0u8; 256], [0u8; 32]);
    // SAFETY: each buffer is passed with its length; the other pointers take one value.
    unsafe {
        call!(driver, cuDeviceGet(&mut device, ordinal as c_int))?;
        call!(driver, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, device))?;
        call!(driver, cuDeviceGetPCIBusId(bus.as_mut_ptr().cast(), bus.len() as c_int, device))?;
        call!(driver, cuDeviceTotalMem_v2(&mut total_memory, device))?;
    }
    let attribute = |attribute| driver.attribute(device, attribute);
    Ok(DeviceInfo {
        kind: DeviceKind::Cuda,
        ordinal: Some(ordinal),
        name: text_of(&name),
        total_memory,
        pitch_alignment: attribute(table::DEVICE_TEXTURE_ALIGNMENT)?.max(1) as usize,
        copy_engines: attribute(table::DEVICE_ASYNC_ENGINE_COUNT)? as usize,
        concurrent_kernels: attribute(table::DEVICE_CONCURRENT_KERNELS)? != 0,
        priority_range: None,
        driver_version: Some(driver.version()),
        compute_capability: Some(Version {
            major: attribute(table::DEVICE_COMPUTE_CAPABILITY_MAJOR)?,
            minor: attribute(table::DEVICE_COMPUTE_CAPABILITY_MINOR)?,
        }),
        numa_node: numa::node_of(&text_of(&bus)),
        unavailable_reason: None,
    })
}
