//! Borrowed parts of device memory.
#![forbid(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};

use bytemuck::Pod;

use crate::error::{Error, Result};
use crate::layout::ranges;
use crate::order::Region;

/// A typed region. Whoever wraps it in a view answers for the right to read or write it.
#[derive(Clone, Copy)]
pub(crate) struct Elements<'a, T> {
    pub(crate) region: Region<'a>,
    pub(crate) len: usize,
    element: PhantomData<T>,
}

impl<'a, T: Pod> Elements<'a, T> {
    pub(crate) fn new(region: Region<'a>, len: usize) -> Self {
        debug_assert_eq!(region.bytes, len * size_of::<T>());
        Self { region, len, element: PhantomData }
    }

    fn part(self, range: Range<usize>) -> Self {
        let (start, len) = (range.start, range.len());
        Self::new(self.region.part(start * size_of::<T>(), len * size_of::<T>()), len)
    }

    pub(super) fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        ranges::within(range, self.len).map(|range| self.part(range))
    }

    pub(super) fn split_at(self, middle: usize) -> Result<(Self, Self)> {
        Ok((self.slice(..middle)?, self.slice(middle..)?))
    }

    pub(super) fn chunks(
        self,
        chunk_len: usize,
    ) -> Result<impl ExactSizeIterator<Item = Self> + use<'a, T>> {
        Ok(ranges::chunks(self.len, chunk_len)?.map(move |range| self.part(range)))
    }

    pub(super) fn cast<U: Pod>(self) -> Result<Elements<'a, U>> {
        let (bytes, size, alignment) = (self.region.bytes, size_of::<U>(), align_of::<U>());
        if size == 0
            || !bytes.is_multiple_of(size)
            || !self.region.address.is_multiple_of(alignment)
        {
            let (name, address) = (std::any::type_name::<U>(), self.region.address);
            let problem = format!(
                "{bytes} bytes at {address:#x} are no array of {name}, with size {size} and alignment {alignment}; slice on its boundaries"
            );
            return Err(Error::invalid("cast", problem));
        }
        Ok(Elements::new(self.region, bytes / size))
    }
}

/// A shared view of device memory, as `&[T]` is of host memory.
#[derive(Clone, Copy)]
pub struct DeviceView<'a, T>(pub(crate) Elements<'a, T>);

/// An exclusive view of device memory, as `&mut [T]` is of host memory.
pub struct DeviceViewMut<'a, T>(pub(crate) Elements<'a, T>);

/// The methods of anything with `fn elements(&self)` that may be read. Views last for `$life`.
macro_rules! shared_methods {
    ($life:lifetime) => {
        /// The number of elements.
        pub fn len(&self) -> usize {
            self.elements().len
        }

        /// Whether there are no elements.
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }

        /// The address of the first element, as a `CUdeviceptr`. gpuferry doesn't order what you do
        /// with it; [`Stream::with_raw`](crate::Stream::with_raw) does.
        pub fn device_ptr(&self) -> u64 {
            self.elements().region.address as u64
        }

        /// A view of some elements, or [`Error::OutOfBounds`](crate::Error::OutOfBounds).
        pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<DeviceView<$life, T>> {
            self.elements().slice(range).map(DeviceView)
        }

        /// Views of the elements before `middle`, and of the rest.
        pub fn split_at(
            &self,
            middle: usize,
        ) -> Result<(DeviceView<$life, T>, DeviceView<$life, T>)> {
            self.elements()
                .split_at(middle)
                .map(|(front, back)| (DeviceView(front), DeviceView(back)))
        }

        /// Consecutive views of `chunk_len` elements; the last may be shorter.
        pub fn chunks(
            &self,
            chunk_len: usize,
        ) -> Result<impl ExactSizeIterator<Item = DeviceView<$life, T>> + use<$life, T>> {
            Ok(self.elements().chunks(chunk_len)?.map(DeviceView))
        }

        /// The same bytes as elements of another type, whose size and alignment must fit.
        pub fn cast<U: Pod>(&self) -> Result<DeviceView<$life, U>> {
            self.elements().cast().map(DeviceView)
        }
    };
}

/// The further methods of anything with `fn elements(&self)` that may be written.
macro_rules! exclusive_methods {
    () => {
        /// A shared view of all elements.
        pub fn as_view(&self) -> DeviceView<'_, T> {
            DeviceView(self.elements())
        }

        /// An exclusive view of all elements.
        pub fn as_view_mut(&mut self) -> DeviceViewMut<'_, T> {
            DeviceViewMut(self.elements())
        }

        /// The exclusive form of [`slice`](Self::slice).
        pub fn slice_mut(
            &mut self,
            range: impl RangeBounds<usize>,
        ) -> Result<DeviceViewMut<'_, T>> {
            self.elements().slice(range).map(DeviceViewMut)
        }

        /// The exclusive form of [`split_at`](Self::split_at). Work on one half doesn't wait for
        /// work on the other.
        pub fn split_at_mut(
            &mut self,
            middle: usize,
        ) -> Result<(DeviceViewMut<'_, T>, DeviceViewMut<'_, T>)> {
            self.elements()
                .split_at(middle)
                .map(|(front, back)| (DeviceViewMut(front), DeviceViewMut(back)))
        }

        /// The exclusive form of [`chunks`](Self::chunks).
        pub fn chunks_mut(
            &mut self,
            chunk_len: usize,
        ) -> Result<impl ExactSizeIterator<Item = DeviceViewMut<'_, T>> + use<'_, T>> {
            Ok(self.elements().chunks(chunk_len)?.map(DeviceViewMut))
        }

        /// The exclusive form of [`cast`](Self::cast).
        pub fn cast_mut<U: Pod>(&mut self) -> Result<DeviceViewMut<'_, U>> {
            self.elements().cast().map(DeviceViewMut)
        }
    };
}
pub(super) use {exclusive_methods, shared_methods};

impl<'a, T: Pod> DeviceView<'a, T> {
    pub(crate) fn elements(&self) -> Elements<'a, T> {
        self.0
    }

    shared_methods!('a);
}

impl<T: Pod> DeviceViewMut<'_, T> {
    pub(crate) fn elements(&self) -> Elements<'_, T> {
        self.0
    }

    shared_methods!('_);
    exclusive_methods!();
}

impl<'a, T: Pod> From<&DeviceView<'a, T>> for DeviceView<'a, T> {
    fn from(view: &Self) -> Self {
        *view
    }
}

impl<'a, T: Pod> From<&'a DeviceViewMut<'_, T>> for DeviceView<'a, T> {
    fn from(view: &'a DeviceViewMut<'_, T>) -> Self {
        view.as_view()
    }
}

impl<'a, T: Pod> From<&'a mut DeviceViewMut<'_, T>> for DeviceViewMut<'a, T> {
    fn from(view: &'a mut DeviceViewMut<'_, T>) -> Self {
        view.as_view_mut()
    }
}

impl<T> Elements<'_, T> {
    pub(super) fn debug(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{name}<{}>({} at {:#x})",
            std::any::type_name::<T>(),
            self.len,
            self.region.address
        )
    }
}

impl<T> fmt::Debug for DeviceView<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.debug("DeviceView", f)
    }
}

impl<T> fmt::Debug for DeviceViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.debug("DeviceViewMut", f)
    }
}
