//! Fills device memory with a value of any size, from fills of bytes and words.

use crate::backend::{Access, Backend, Direction, Pattern, StreamHandle};
use crate::error::Result;
use crate::layout::Block;
use crate::memory::DeviceViewMut;
use crate::order::Queue;
use crate::trace::record::StreamTag;

pub(crate) fn fill<T: bytemuck::Pod>(
    queue: &Queue,
    tag: &StreamTag,
    view: DeviceViewMut<'_, T>,
    value: T,
) -> Result<()> {
    let region = view.0.region;
    let value = bytemuck::bytes_of(&value);
    let queued = queue.submit(&[region.used(Access::Write)], |backend, stream| {
        if region.bytes == 0 {
            return Ok(());
        }
        let _timer = tag.fill_label(region.bytes).map(|label| label.time_stream(stream));
        // SAFETY: the view is exclusive and holds whole elements, and the tracker orders the work.
        unsafe { repeat(backend, stream, region.address, region.bytes, value) }
    });
    queued.map(drop)
}

/// # Safety
/// As for [`Backend::fill`]; `bytes` is a multiple of the value's length, and not zero.
unsafe fn repeat(
    backend: &dyn Backend,
    stream: StreamHandle,
    address: usize,
    bytes: usize,
    value: &[u8],
) -> Result<()> {
    let by_words = address.is_multiple_of(4) && value.len().is_multiple_of(4);
    let uniform_bytes = value.iter().all(|&byte| byte == value[0]);
    let unit = if by_words && !uniform_bytes { 4 } else { 1 };
    let pattern = |part: &[u8]| {
        part.try_into()
            .map_or(Pattern::Byte(part[0]), |word| Pattern::Word(u32::from_ne_bytes(word)))
    };

    if value.chunks(unit).all(|part| part == &value[..unit]) {
        // SAFETY: the caller's promise; words are used only where they are aligned.
        return unsafe { backend.fill(address, bytes, pattern(&value[..unit]), stream) };
    }
    for (index, part) in value.chunks(unit).enumerate() {
        // SAFETY: as above, within the first element.
        unsafe { backend.fill(address + index * unit, unit, pattern(part), stream) }?;
    }
    let mut filled = value.len();
    while filled < bytes {
        let more = filled.min(bytes - filled);
        let doubling = Block::flat(address, address + filled, more);
        // SAFETY: the filled front goes to the disjoint part after it, within the range.
        unsafe { backend.copy(Direction::OnDevice, &doubling, stream) }?;
        filled += more;
    }
    Ok(())
}
