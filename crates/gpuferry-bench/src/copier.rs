//! Device memory and the calls that copy to and from it, behind one trait: gpuferry's, the driver's, or `memcpy`.

use anyhow::Result;
use gpuferry::{Destination, Device, DeviceBuffer, Gather, Layout, Route, Scatter, Source, Stream};

use super::direction::Direction;
use super::driver::DriverMemory;
use super::shape::Shape;

/// Copies go to its front, and come from anywhere in it.
pub trait Copier {
    fn upload(&mut self, source: &[u8]) -> Result<()>;
    fn download(&self, offset: usize, destination: &mut [u8]) -> Result<()>;

    /// A baseline copies the first `one_by_one` runs singly, or else takes a pitched shape whole.
    fn upload_shape(
        &mut self,
        shape: &Shape,
        one_by_one: Option<usize>,
        source: &[u8],
    ) -> Result<Option<Route>>;
    fn download_shape(
        &self,
        shape: &Shape,
        one_by_one: Option<usize>,
        offset: usize,
        destination: &mut [u8],
    ) -> Result<Option<Route>>;

    /// Switches to queuing each copy and then waiting, where that differs.
    fn set_scoped(&mut self, _scoped: bool) {}

    fn download_new(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        // Zeroed pages come untouched from the system, so the copy pays their faults.
        let mut values = vec![0; len];
        self.download(offset, &mut values).map(|()| values)
    }
}

pub struct GpuferryMemory {
    stream: Stream,
    buffer: DeviceBuffer<u8>,
    scoped: bool,
}

impl GpuferryMemory {
    pub fn boxed(device: &Device, len: usize) -> Result<Box<dyn Copier>> {
        Ok(Box::new(Self { stream: device.stream()?, buffer: device.zeros(len)?, scoped: false }))
    }
}

fn copy<'a>(
    stream: &'a Stream,
    scoped: bool,
    source: impl Source<'a, u8>,
    destination: impl Destination<'a, u8>,
) -> Result<()> {
    if scoped {
        stream.scope(|s| s.copy(source, destination))?;
    } else {
        stream.copy(source, destination)?;
    }
    Ok(())
}

impl Copier for GpuferryMemory {
    fn upload(&mut self, source: &[u8]) -> Result<()> {
        copy(&self.stream, self.scoped, source, self.buffer.slice_mut(..source.len())?)
    }

    fn download(&self, offset: usize, destination: &mut [u8]) -> Result<()> {
        let part = self.buffer.slice(offset..offset + destination.len())?;
        copy(&self.stream, self.scoped, part, destination)
    }

    fn upload_shape(
        &mut self,
        shape: &Shape,
        _: Option<usize>,
        source: &[u8],
    ) -> Result<Option<Route>> {
        let (stream, buffer) = (&self.stream, &mut self.buffer);
        let report = match shape {
            Shape::Pitched(pitched) => {
                let [host, device] = pitched.layouts()?;
                stream.copy(host.over(source), device.over(buffer))
            }
            Shape::Transposed { edge } => {
                let matrix = Layout::<[u8; 4]>::contiguous([*edge; 2])?;
                let mut floats = buffer.slice_mut(..shape.bytes())?;
                stream.copy(matrix.transpose().over(source.as_chunks().0), floats.cast_mut()?)
            }
            Shape::Pieces { width, offsets } => {
                let pieces = offsets.iter().map(|&offset| &source[offset..][..*width]);
                stream.copy(Gather::new(pieces), buffer.slice_mut(..shape.bytes())?)
            }
        };
        Ok(Some(report?.route))
    }

    fn download_shape(
        &self,
        shape: &Shape,
        _: Option<usize>,
        offset: usize,
        destination: &mut [u8],
    ) -> Result<Option<Route>> {
        let (stream, part) = (&self.stream, self.buffer.slice(offset..offset + shape.spans()[1])?);
        let report = match shape {
            Shape::Pitched(pitched) => {
                let [host, device] = pitched.layouts()?;
                stream.copy(device.over(part), host.over(destination))
            }
            Shape::Transposed { edge } => {
                let matrix = Layout::<[u8; 4]>::contiguous([*edge; 2])?;
                stream.copy(part.cast()?, matrix.transpose().over(destination.as_chunks_mut().0))
            }
            Shape::Pieces { width, offsets } => {
                let (mut rest, mut passed) = (destination, 0);
                let pieces = offsets.iter().filter_map(|&offset| {
                    let gap = offset - std::mem::replace(&mut passed, offset + width);
                    Some(&mut rest.split_off_mut(..gap + width)?[gap..])
                });
                stream.copy(part, Scatter::new(pieces))
            }
        };
        Ok(Some(report?.route))
    }

    fn set_scoped(&mut self, scoped: bool) {
        self.scoped = scoped;
    }

    fn download_new(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        Ok(self.stream.download(self.buffer.slice(offset..offset + len)?)?)
    }
}

impl Copier for DriverMemory {
    fn upload(&mut self, source: &[u8]) -> Result<()> {
        self.upload(source)
    }

    fn download(&self, offset: usize, destination: &mut [u8]) -> Result<()> {
        self.download(offset, destination)
    }

    fn upload_shape(
        &mut self,
        shape: &Shape,
        one_by_one: Option<usize>,
        source: &[u8],
    ) -> Result<Option<Route>> {
        // SAFETY: the memory is borrowed for the call, and an upload only reads it.
        unsafe { self.copy_shape(shape, one_by_one, Direction::Up, 0, source) }.map(|()| None)
    }

    fn download_shape(
        &self,
        shape: &Shape,
        one_by_one: Option<usize>,
        offset: usize,
        destination: &mut [u8],
    ) -> Result<Option<Route>> {
        // SAFETY: the memory is borrowed exclusively for the call.
        unsafe {
            self.copy_shape(shape, one_by_one, Direction::Down, offset, &raw mut *destination)
        }
        .map(|()| None)
    }
}

impl Copier for Vec<u8> {
    fn upload(&mut self, source: &[u8]) -> Result<()> {
        self[..source.len()].copy_from_slice(source);
        Ok(())
    }

    fn download(&self, offset: usize, destination: &mut [u8]) -> Result<()> {
        destination.copy_from_slice(&self[offset..offset + destination.len()]);
        Ok(())
    }

    fn upload_shape(
        &mut self,
        shape: &Shape,
        one_by_one: Option<usize>,
        source: &[u8],
    ) -> Result<Option<Route>> {
        for [host, device] in (0..one_by_one.unwrap_or(shape.runs())).map(|run| shape.place(run)) {
            self[device..][..shape.width()].copy_from_slice(&source[host..][..shape.width()]);
        }
        Ok(None)
    }

    fn download_shape(
        &self,
        shape: &Shape,
        one_by_one: Option<usize>,
        offset: usize,
        destination: &mut [u8],
    ) -> Result<Option<Route>> {
        for [host, device] in (0..one_by_one.unwrap_or(shape.runs())).map(|run| shape.place(run)) {
            self.download(offset + device, &mut destination[host..][..shape.width()])?;
        }
        Ok(None)
    }
}
