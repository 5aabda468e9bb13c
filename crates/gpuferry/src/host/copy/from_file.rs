//! Host copies whose source is a file.

use std::cell::RefCell;

use super::blocks;
use super::stores::StorePolicy;
use crate::error::Result;
use crate::input_file::InputFile;
use crate::layout::{Block, Side};

/// It stays in a core's own cache.
const BOUNCE_BYTES: usize = 256 << 10;
/// Reading a gap of this size takes about as long as another system call.
const LONGEST_READ_GAP: usize = 4 << 10;

thread_local! {
    /// For bytes that have gaps or are converted, on their way to the destination.
    static BOUNCE_BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; BOUNCE_BYTES]);
}

/// Copies a block that is not empty, and whose source addresses are offsets in the file.
///
/// # Safety
/// As for [`blocks::block`], of the destination. That is initialised.
pub(crate) unsafe fn read_block(
    file: &InputFile,
    block: &Block,
    stores: StorePolicy,
) -> Result<()> {
    let (span, bytes) = (block.span(Side::Source), block.bytes());
    if block.is_plain() {
        let start = std::ptr::with_exposed_provenance_mut(block.address(Side::Destination));
        // SAFETY: the caller's promise, and the block is just these bytes.
        let destination = unsafe { std::slice::from_raw_parts_mut(start, bytes) };
        return file.read(span.start, destination);
    }
    let gaps = span.len().saturating_sub(block.stored_bytes(Side::Source, bytes));
    if span.len() > BOUNCE_BYTES || gaps > (bytes / block.run - 1) * LONGEST_READ_GAP {
        let unit = block.axes.last().map_or(size_of::<u64>(), |outer| bytes / outer.extent);
        let middle = bytes / unit / 2 * unit;
        return [0..middle, middle..bytes].into_iter().try_for_each(|half| {
            // SAFETY: the caller's promise, for a part.
            block.for_each_part(half, &mut |part| unsafe { read_block(file, part, stores) })
        });
    }
    BOUNCE_BUFFER.with_borrow_mut(|buffer| {
        file.read(span.start, &mut buffer[..span.len()])?;
        let mut bounced = *block;
        bounced.addresses[Side::Source as usize] =
            buffer.as_ptr().expose_provenance() + (block.address(Side::Source) - span.start);
        // SAFETY: the caller's promise, and the buffer holds the source's whole span.
        unsafe { blocks::block(&bounced, stores) };
        Ok(())
    })
}
