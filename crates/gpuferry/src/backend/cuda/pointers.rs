//! What the driver knows about an address. The caller makes the context current.

use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;

use super::driver::call;
use super::table::{self, Driver, Handle};
use crate::backend::{Access, HostKind};

/// What a range of addresses is to a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Memory {
    /// The driver knows nothing of it, or has pinned it.
    Host(HostKind),
    Managed,
    /// Device memory that the context can use as asked, from end to end.
    Device,
    /// It starts in the device memory of another GPU, or of another context.
    Foreign,
    /// It starts in device memory, but leaves its allocation or what may be accessed.
    OutOfBounds,
}

#[derive(Default)]
struct Attributes {
    memory_type: c_uint,
    buffer_id: u64,
    ordinal: c_int,
    device_address: usize,
}

/// # Safety
/// Each value has the type of its attribute.
unsafe fn query<const N: usize>(
    driver: &Driver,
    address: usize,
    asked: [(c_int, *mut c_void); N],
) -> Option<()> {
    let (mut wanted, mut values) = (asked.map(|each| each.0), asked.map(|each| each.1));
    let (wanted, values) = (wanted.as_mut_ptr(), values.as_mut_ptr());
    // SAFETY: the caller's promise, and the address is only looked up.
    unsafe { call!(driver, cuPointerGetAttributes(N as c_uint, wanted, values, address)) }.ok()
}

fn look_up(driver: &Driver, address: usize) -> Option<Attributes> {
    let mut found = Attributes::default();
    let asked = [
        (table::POINTER_MEMORY_TYPE, (&raw mut found.memory_type).cast()),
        (table::POINTER_BUFFER_ID, (&raw mut found.buffer_id).cast()),
        (table::POINTER_DEVICE_ORDINAL, (&raw mut found.ordinal).cast()),
        (table::POINTER_DEVICE_POINTER, (&raw mut found.device_address).cast()),
    ];
    // SAFETY: each value has its attribute's type.
    unsafe { query(driver, address, asked) }.map(|()| found)
}

/// `user` is a context and the ordinal of its GPU.
pub(super) fn classify(
    driver: &Driver,
    range: Range<usize>,
    access: Access,
    user: (Handle, usize),
) -> Memory {
    let (mut memory_type, mut is_managed, mut ordinal): (c_uint, c_uint, c_int) = (0, 0, 0);
    let (mut owner, mut start, mut size) = (0usize, 0usize, 0usize);
    let asked = [
        (table::POINTER_MEMORY_TYPE, (&raw mut memory_type).cast()),
        (table::POINTER_IS_MANAGED, (&raw mut is_managed).cast()),
        (table::POINTER_DEVICE_ORDINAL, (&raw mut ordinal).cast()),
        (table::POINTER_CONTEXT, (&raw mut owner).cast()),
        (table::POINTER_RANGE_START_ADDR, (&raw mut start).cast()),
        (table::POINTER_RANGE_SIZE, (&raw mut size).cast()),
    ];
    // SAFETY: each value has its attribute's type.
    let answered = unsafe { query(driver, range.start, asked) };
    match memory_type {
        _ if answered.is_none() => Memory::OutOfBounds,
        _ if is_managed != 0 => Memory::Managed,
        // It is reserved for device memory, which is not mapped there.
        0 if size != 0 => Memory::OutOfBounds,
        0 | table::MEMORY_TYPE_HOST => Memory::Host(host_kind(driver, range.start, range.len())),
        // Memory from a pool or from `cuMemMap` belongs to no context.
        _ if ordinal as usize != user.1 || ![0, user.0].contains(&owner) => Memory::Foreign,
        _ if range.end > start.saturating_add(size) => Memory::OutOfBounds,
        _ if owner == 0 && !is_accessible(driver, range, access) => Memory::OutOfBounds,
        _ => Memory::Device,
    }
}

/// A reserved range may have holes, and parts that are read-only.
fn is_accessible(driver: &Driver, mut range: Range<usize>, access: Access) -> bool {
    let needed = match access {
        Access::Read => table::POINTER_ACCESS_FLAG_READ,
        Access::Write => table::POINTER_ACCESS_FLAG_READWRITE,
    };
    while !range.is_empty() {
        let (mut allowed, mut start, mut size): (c_uint, usize, usize) = (0, 0, 0);
        let asked = [
            (table::POINTER_ACCESS_FLAGS, (&raw mut allowed).cast()),
            (table::POINTER_MAPPING_BASE_ADDR, (&raw mut start).cast()),
            (table::POINTER_MAPPING_SIZE, (&raw mut size).cast()),
        ];
        // SAFETY: each value has its attribute's type.
        let answered = unsafe { query(driver, range.start, asked) };
        let mapping = start..start.saturating_add(size);
        if answered.is_none() || allowed & needed != needed || !mapping.contains(&range.start) {
            return false;
        }
        range.start = mapping.end;
    }
    true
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
