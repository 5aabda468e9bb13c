//! What the driver knows about an address. The caller makes the context current.

use std::ffi::{c_int, c_uint, c_void};

use super::driver::call;
use super::table::{self, Driver};
use crate::backend::HostKind;

struct Attributes {
    memory_type: c_uint,
    buffer_id: u64,
    ordinal: c_int,
}

fn look_up(driver: &Driver, address: usize) -> Option<Attributes> {
    let mut found = Attributes { memory_type: 0, buffer_id: 0, ordinal: 0 };
    let mut wanted =
        [table::POINTER_MEMORY_TYPE, table::POINTER_BUFFER_ID, table::POINTER_DEVICE_ORDINAL];
    let mut values: [*mut c_void; 3] = [
        (&raw mut found.memory_type).cast(),
        (&raw mut found.buffer_id).cast(),
        (&raw mut found.ordinal).cast(),
    ];
    // SAFETY: each value has its attribute's type, and the address is only looked up.
    unsafe {
        call!(driver, cuPointerGetAttributes(3, wanted.as_mut_ptr(), values.as_mut_ptr(), address))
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
        (None, None) => HostKind::Ordinary,
        (first, last) if first == last => HostKind::Pinned,
        _ => HostKind::Mixed,
    }
}

/// The ordinal of the GPU whose memory holds `address`.
pub(super) fn device_at(driver: &Driver, address: usize) -> Option<usize> {
    let found = look_up(driver, address)?;
    (found.memory_type == table::MEMORY_TYPE_DEVICE).then_some(found.ordinal as usize)
}
