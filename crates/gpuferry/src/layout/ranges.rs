//! Checked parts of an array.

use std::ops::{Bound, Range, RangeBounds};

use crate::error::{Error, Result, byte_size};

pub(crate) fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        return Err(Error::OutOfBounds { start, end, len });
    }
    Ok(start..end)
}

pub(crate) fn chunks(
    len: usize,
    chunk_len: usize,
) -> Result<impl ExactSizeIterator<Item = Range<usize>>> {
    if chunk_len == 0 {
        return Err(Error::invalid("chunk length", "it is 0; use at least 1"));
    }
    Ok((0..len).step_by(chunk_len).map(move |start| start..start + chunk_len.min(len - start)))
}

/// The addresses of `len` elements at a pointer that a user gave.
pub(crate) fn at_pointer<T>(device_ptr: u64, len: usize) -> Result<Range<usize>> {
    let (start, bytes, alignment) = (device_ptr as usize, byte_size::<T>(len)?, align_of::<T>());
    match start.checked_add(bytes) {
        Some(end) if bytes == 0 || (start != 0 && start.is_multiple_of(alignment)) => {
            Ok(start..end)
        }
        _ => Err(Error::invalid(
            "device pointer",
            format!(
                "{start:#x} can't hold {bytes} bytes aligned to {alignment}; pass the first element's address, and a count of elements"
            ),
        )),
    }
}
