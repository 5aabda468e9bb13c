//! The memory that the benchmarks of copies run on, and one checked run of each contender.
//!
//! Each run copies another part of one random array, so stale bytes can't pass for fresh ones, and
//! sources are as cold as a user's would be.

use anyhow::Result;
use gpuferry::{Device, PinnedBuffer, Route};

use super::copier::{Copier, GpuferryMemory};
use super::direction::Direction;
use super::driver::{DriverMemory, DriverPinned};
use super::shape::Shape;
use crate::measure::{Sample, filled, same_bytes, timed};

/// How far the source of the largest copy can move.
const SLACK: usize = 16 << 20;
/// A loop of single copies takes this many rows. It takes scattered pieces all.
const LOOPED_ROWS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contender {
    /// gpuferry, with pageable memory.
    Pageable,
    /// gpuferry, with its pinned memory.
    Pinned,
    /// The same, queued in a scope that then waits for it.
    Scoped,
    /// The baseline with pageable memory: the bare driver, or `memcpy` on the CPU device.
    Plain,
    /// The baseline with gpuferry's pinned memory.
    PlainPinned,
    /// The baseline with pageable memory, and a call for each run of a shape.
    Loop,
    /// The bare driver with its pinned memory, flat whatever the shape. There is none on the CPU device.
    Link,
}

impl Contender {
    pub fn name(self, on_gpu: bool) -> &'static str {
        match self {
            Self::Pageable => "ordinary",
            Self::Pinned => "pinned",
            Self::Scoped => "scoped",
            Self::Plain if on_gpu => "driver",
            Self::Plain => "memcpy",
            Self::PlainPinned => "driver-pinned",
            Self::Loop => "loop",
            Self::Link => "link",
        }
    }

    /// How many of a shape's runs it copies.
    pub fn runs_of(self, shape: &Shape) -> usize {
        let takes_few = self == Self::Loop && !matches!(shape, Shape::Pieces { .. });
        shape.runs().min(if takes_few { LOOPED_ROWS } else { usize::MAX })
    }
}

pub struct CopyBuffers {
    data: Vec<u8>,
    /// Each contender's host memory holds `data` for uploads, and is overwritten by downloads.
    pageable: Vec<u8>,
    pinned: PinnedBuffer<u8>,
    link: Option<DriverPinned>,
    /// Where uploads are read back to.
    read_back: PinnedBuffer<u8>,
    ours: Box<dyn Copier>,
    theirs: Box<dyn Copier>,
    prepared_for_uploads: Option<bool>,
    offsets: fastrand::Rng,
}

/// What one run uses.
struct RunBuffers<'a> {
    copier: &'a mut dyn Copier,
    host: &'a mut [u8],
    read_back: &'a mut [u8],
    /// Where its source starts, and the data from there on.
    offset: usize,
    data: &'a [u8],
}

impl CopyBuffers {
    pub fn new(device: &Device, largest: usize) -> Result<Self> {
        let len = largest + SLACK;
        let mut data = filled(len, 0)?;
        fastrand::Rng::with_seed(2).fill(&mut data);
        let (theirs, link): (Box<dyn Copier>, _) = match device.info().ordinal {
            Some(ordinal) => {
                (Box::new(DriverMemory::new(ordinal, len)?), Some(DriverPinned::new(len)?))
            }
            None => (Box::new(filled(len, 0)?), None),
        };
        Ok(Self {
            data,
            pageable: filled(len, 0)?,
            pinned: device.pinned_zeros(len)?,
            link,
            read_back: device.pinned_zeros(largest.min(SLACK * 4))?,
            ours: GpuferryMemory::boxed(device, len)?,
            theirs,
            prepared_for_uploads: None,
            offsets: fastrand::Rng::with_seed(3),
        })
    }

    /// Shapes are read back whole, gaps and all.
    pub fn for_shapes(device: &Device, longest_span: usize) -> Result<Self> {
        Ok(Self {
            read_back: device.pinned_zeros(longest_span)?,
            ..Self::new(device, longest_span)?
        })
    }

    /// Moves gpuferry's side to a device with other settings. Only `Pageable` may run on it.
    pub fn switch_to(&mut self, device: &Device) -> Result<()> {
        self.ours = GpuferryMemory::boxed(device, self.data.len())?;
        self.prepared_for_uploads = None;
        Ok(())
    }

    /// Puts the data where `direction` starts from.
    pub fn prepare(&mut self, direction: Direction) -> Result<()> {
        let uploads = direction == Direction::Up;
        match self.prepared_for_uploads.replace(uploads) {
            Some(before) if before == uploads => {}
            _ if uploads => {
                let hosts = [&mut self.pageable[..], &mut self.pinned]
                    .into_iter()
                    .chain(self.link.as_mut().map(DriverPinned::bytes));
                hosts.for_each(|host| host.copy_from_slice(&self.data));
            }
            _ => [&mut self.ours, &mut self.theirs]
                .into_iter()
                .try_for_each(|copier| copier.upload(&self.data))?,
        }
        Ok(())
    }

    fn choose(&mut self, contender: Contender, span: usize) -> RunBuffers<'_> {
        let offset = self.offsets.usize(1..=(self.data.len() - span) / 256) * 256;
        let (copier, host) = match (contender, &mut self.link) {
            (Contender::Pageable, _) => (&mut self.ours, &mut self.pageable[..]),
            (Contender::Pinned | Contender::Scoped, _) => (&mut self.ours, &mut self.pinned[..]),
            (Contender::PlainPinned, _) => (&mut self.theirs, &mut self.pinned[..]),
            (Contender::Link, Some(link)) => (&mut self.theirs, link.bytes()),
            _ => (&mut self.theirs, &mut self.pageable[..]),
        };
        copier.set_scoped(contender == Contender::Scoped);
        RunBuffers {
            copier: copier.as_mut(),
            host,
            read_back: &mut self.read_back,
            offset,
            data: &self.data[offset..],
        }
    }

    /// Also gives gpuferry's route.
    pub fn run_shaped(
        &mut self,
        contender: Contender,
        direction: Direction,
        shape: &Shape,
    ) -> Result<(Sample, Option<Route>)> {
        if contender == Contender::Link {
            return Ok((self.run(contender, direction, shape.bytes())?, None));
        }
        let ([host_span, device_span], runs) = (shape.spans(), contender.runs_of(shape));
        let RunBuffers { copier, host, read_back, offset, data } =
            self.choose(contender, host_span.max(device_span));
        let one_by_one = (contender == Contender::Loop).then_some(runs);
        if direction == Direction::Up {
            let (route, time) = timed(|| copier.upload_shape(shape, one_by_one, &host[offset..]))?;
            copier.download(0, &mut read_back[..shape.place(runs - 1)[1] + shape.width()])?;
            return Ok((Sample { time, right: shape.agree(runs, data, read_back) }, route));
        }
        let (route, time) = timed(|| copier.download_shape(shape, one_by_one, offset, host))?;
        Ok((Sample { time, right: shape.agree(runs, host, data) }, route))
    }

    pub fn run(
        &mut self,
        contender: Contender,
        direction: Direction,
        len: usize,
    ) -> Result<Sample> {
        let RunBuffers { copier, host, read_back, offset, data } = self.choose(contender, len);
        let expected = &data[..len];
        let (right, time) = match direction {
            Direction::Up => {
                let ((), time) = timed(|| copier.upload(&host[offset..offset + len]))?;
                let mut right = true;
                for (index, part) in expected.chunks(read_back.len()).enumerate() {
                    copier.download(index * read_back.len(), &mut read_back[..part.len()])?;
                    right &= same_bytes(&read_back[..part.len()], part);
                }
                (right, time)
            }
            Direction::Down => {
                let ((), time) = timed(|| copier.download(offset, &mut host[..len]))?;
                (same_bytes(&host[..len], expected), time)
            }
            Direction::DownNew => timed(|| copier.download_new(offset, len))
                .map(|(values, time)| (same_bytes(&values, expected), time))?,
        };
        Ok(Sample { time, right })
    }
}
