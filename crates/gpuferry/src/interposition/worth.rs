//! Which of a program's copies are worth staging, going by their numbers alone.
//!
//! A program can't choose, so these limits leave a wider margin than those of gpuferry's own calls.
#![forbid(unsafe_code)]

use crate::backend::Direction;
use crate::backend::cuda::{Memcpy, MemoryType};

/// Two workers match the driver from this size on. It is also where the driver begins to hold the
/// caller of an upload until the stream's earlier work has ended.
pub(super) const LEAST_FLAT: usize = 4 << 20;
/// The driver is slow at rows that are narrower than this and have gaps on the host.
const WIDE_ROW: usize = 1024;
const LEAST_IN_NARROW_ROWS: usize = 128 << 10;
/// It uploads them faster if they have this width or more, and the width divides the pitch.
const NARROWEST_EVEN_ROW: usize = 16;
const LEAST_IN_EVEN_ROWS: usize = 1 << 20;

/// Whether [`try_stage`](super::try_stage) might take it. It takes a few instructions.
#[inline]
pub fn may_stage(memcpy: &Memcpy) -> bool {
    possible_directions(memcpy).any(|direction| is_worth_staging(memcpy, direction, usize::MAX))
}

/// Those that agree with what the call says of its pointers.
#[inline]
pub(super) fn possible_directions(memcpy: &Memcpy) -> impl Iterator<Item = Direction> {
    let [source, destination] = memcpy.sides.map(|side| side.memory_type);
    let up = source != MemoryType::Device && destination != MemoryType::Host;
    let down = source != MemoryType::Host && destination != MemoryType::Device;
    [up.then_some(Direction::Upload), down.then_some(Direction::Download)].into_iter().flatten()
}

/// One worker does what the driver's own thread does, so it gains only on the slowest rows.
#[inline]
pub(super) fn is_worth_staging(memcpy: &Memcpy, direction: Direction, workers: usize) -> bool {
    let (bytes, [width, ..], is_upload) =
        (memcpy.bytes(), memcpy.extents, direction == Direction::Upload);
    let pitch = memcpy.sides[usize::from(!is_upload)].pitch;
    if width >= WIDE_ROW || pitch <= width {
        bytes >= LEAST_FLAT && workers > 1
    } else if is_upload && width >= NARROWEST_EVEN_ROW && pitch.is_multiple_of(width) {
        bytes >= LEAST_IN_EVEN_ROWS && workers > 1
    } else {
        bytes >= LEAST_IN_NARROW_ROWS
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Direction::{Download, Upload};
    use crate::backend::cuda::MemcpySide;

    /// The least power of two that is taken on one core and on two, with packed rows on the device.
    fn least(direction: Direction, width: usize, pitch: usize) -> [Option<usize>; 2] {
        let mut sides =
            [pitch, width].map(|pitch| MemcpySide::new(MemoryType::Unified, 0, pitch, 0));
        if direction == Download {
            sides.reverse();
        }
        [1, 2].map(|workers| {
            (0..40).map(|power| 1usize << power).find(|bytes| {
                let extents = [width, bytes.div_ceil(width), 1];
                is_worth_staging(&Memcpy { sides, extents, is_pitched: true }, direction, workers)
            })
        })
    }

    #[test]
    fn rows_are_taken_the_sooner_the_slower_the_driver_is_at_them() {
        for (direction, width, pitch) in
            [(Upload, 200, 256), (Upload, 4, 16), (Download, 512, 1024)]
        {
            assert_eq!(least(direction, width, pitch), [Some(128 << 10); 2]);
        }
        assert_eq!(least(Upload, 512, 1024), [None, Some(1 << 20)]);
        for (direction, width, pitch) in [(Upload, 200, 200), (Download, 4096, 8192)] {
            assert_eq!(least(direction, width, pitch), [None, Some(4 << 20)]);
        }
    }
}
