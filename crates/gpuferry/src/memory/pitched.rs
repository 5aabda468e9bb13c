//! Owned device memory whose rows are aligned.
#![forbid(unsafe_code)]

use std::fmt;

use bytemuck::Pod;

use super::{DeviceBuffer, DeviceView, DeviceViewMut};
use crate::error::Result;
use crate::layout::{Layout, row_bytes};

/// An image, a volume or a higher array in device memory, whose rows are padded as
/// `cuMemAllocPitch` pads them. It comes from [`Device::pitched_zeros`](crate::Device::pitched_zeros),
/// and is ordered and dropped like a [`DeviceBuffer`].
///
/// The padding follows the last axis, however short. So make a colour image `[height, width]` pixels
/// of `[u8; 3]`, or `[height, width * 3]` bytes, and never `[height, width, 3]`.
///
/// ```
/// # let gpu = gpuferry::Device::auto()?;
/// # let stream = gpu.stream()?;
/// let mut image = gpu.pitched_zeros::<u8>([2, 3])?;
/// stream.copy(&[1, 2, 3, 4], image.crop_mut([0..2, 1..3])?)?;
/// assert_eq!(stream.download(&image)?, [0, 1, 2, 0, 3, 4]);
/// # Ok::<(), gpuferry::Error>(())
/// ```
pub struct PitchedBuffer<T> {
    buffer: DeviceBuffer<T>,
    pub(crate) layout: Layout<T>,
    pitch_bytes: usize,
}

impl<T: Pod> PitchedBuffer<T> {
    /// The layout, the pitch, and the number of elements that covers the last row's padding too.
    pub(crate) fn plan(shape: &[usize], alignment: usize) -> Result<(Layout<T>, usize, usize)> {
        let pitch_bytes = row_bytes::<T>(shape)?.next_multiple_of(alignment);
        let layout = Layout::pitched(shape, pitch_bytes)?;
        let bytes = layout.required_bytes().next_multiple_of(pitch_bytes.max(1));
        Ok((layout, pitch_bytes, bytes.div_ceil(size_of::<T>().max(1))))
    }

    pub(crate) fn new(buffer: DeviceBuffer<T>, layout: Layout<T>, pitch_bytes: usize) -> Self {
        let width = row_bytes::<T>(layout.shape()).unwrap_or(pitch_bytes);
        buffer.elements().region.tracker.rows.get_or_init(|| [width, pitch_bytes]);
        Self { buffer, layout, pitch_bytes }
    }

    /// The number of elements along each axis. The last is the width.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The number of elements, without the padding.
    pub fn len(&self) -> usize {
        self.layout.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.layout.is_empty()
    }

    /// The distance from the start of a row to the start of the next.
    pub fn pitch_bytes(&self) -> usize {
        self.pitch_bytes
    }

    /// Where its elements lie in [`padded`](Self::padded).
    pub fn layout(&self) -> Layout<T> {
        self.layout
    }

    /// All its memory, padding included: for a kernel, a fill, its address, or a layout of your own.
    pub fn padded(&self) -> DeviceView<'_, T> {
        self.buffer.as_view()
    }

    /// The exclusive form of [`padded`](Self::padded).
    pub fn padded_mut(&mut self) -> DeviceViewMut<'_, T> {
        self.buffer.as_view_mut()
    }
}

impl<T: Pod> fmt::Debug for PitchedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PitchedBuffer")
            .field("shape", &self.shape())
            .field("pitch_bytes", &self.pitch_bytes)
            .field("memory", &self.buffer)
            .finish()
    }
}
