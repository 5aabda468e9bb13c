//! What the driver knows about an address. The caller makes the context current.

use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;

use super::driver::call;
use super::table::{self, Driver};
use crate::backend::HostKind;

struct Attributes {
    memory_type: c_uint,
    buffer_id: u64,
    ordinal: c_int,
    device_address: usize,
}

fn look_up(driver: &Driver, address: usize) -> Option<Attributes> {
    let mut found = Attributes { memory_type: 0, buffer_id: 0, ordinal: 0, device_address: 0 };
    let mut wanted = [
        table::POINTER_MEMORY_TYPE,
        table::POINTER_BUFFER_ID,
        table::POINTER_DEVICE_ORDINAL,
        table::POINTER_DEVICE_POINTER,
    ];
    let mut values: [*mut c_void; 4] = [
        (&raw mut found.memory_type).cast(),
        (&raw mut found.buffer_id).cast(),
        (&raw mut found.ordinal).cast(),
        (&raw mut found.device_address).cast(),
    ];
    // SAFETY: each value has its attribute's type, and the address is only looked up.
    unsafe {
        call!(driver, cuPointerGetAttributes(4, wanted.as_mut_ptr(), values.as_mut_ptr(), address))
    }
    .ok()?;
    Some(found)
}

/// Judges a range by its ends.
pub(super) fn host_kind(driver: &Driver, address: usize, bytes: usize) -> HostKind {
    let pinned_buffer_at = |address| {
        let found = look_up(driver, address)?;
        (found.memory_type == table::MEMORY_TYPE_HOST).then_some(found.buffer_id)
    };
    match (pinned_buffer_at(address), pinned_buffer_at(address + bytes - 1)) {
        (None, None) => HostKind::Pageable,
        (first, last) if first == last => HostKind::Pinned,
        _ => HostKind::Mixed,
    }
}

/// Where a kernel finds a range of host memory, if it lies within one pinned buffer that is mapped.
pub(super) fn mapping_of(driver: &Driver, range: Range<usize>) -> Option<usize> {
    let (first, last) = (look_up(driver, range.start)?, look_up(driver, range.end - 1)?);
    (first.device_address != 0 && last.device_address != 0 && first.buffer_id == last.buffer_id)
        .then_some(first.device_address)
}

/// The ordinal of the GPU whose memory holds `address`.
pub(super) fn device_at(driver: &Driver, address: usize) -> Option<usize> {
    let found = look_up(driver, address)?;
    (found.memory_type == table::MEMORY_TYPE_DEVICE).then_some(found.ordinal as usize)
}
