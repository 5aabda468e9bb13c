//! The memory that the copy benchmark runs on, and one checked run of each contender.
//!
//! Each run copies another part of one random array, so stale bytes can't pass for fresh ones, and
//! sources are as cold as a user's would be.

use anyhow::Result;
use gpuferry::{Destination, Device, DeviceBuffer, PinnedBuffer, Source, Stream};

use super::bare::{BareMemory, BarePinned};
use crate::measure::{Sample, filled, same_bytes, timed};

/// How far the source of the largest copy can move.
const SLACK: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Up,
    Down,
    /// Down, into a `Vec` that is allocated within the time.
    DownNew,
}

impl Way {
    pub fn name(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Down => "down",
            Self::DownNew => "down-new",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contender {
    /// gpuferry, with ordinary memory.
    Ordinary,
    /// gpuferry, with its pinned memory.
    Pinned,
    /// The same, queued in a scope that then waits for it.
    Scoped,
    /// The baseline with ordinary memory: the bare driver, or `memcpy` on the CPU device.
    Plain,
    /// The bare driver with its pinned memory. There is none on the CPU device.
    Link,
}

impl Contender {
    pub fn name(self, on_gpu: bool) -> &'static str {
        match self {
            Self::Ordinary => "ordinary",
            Self::Pinned => "pinned",
            Self::Scoped => "scoped",
            Self::Plain if on_gpu => "driver",
            Self::Plain => "memcpy",
            Self::Link => "link",
        }
    }
}

/// Device memory, and a means of copying to its front and from anywhere in it.
trait Remote {
    fn upload(&mut self, source: &[u8]) -> Result<()>;
    fn download(&self, offset: usize, destination: &mut [u8]) -> Result<()>;

    /// Switches to queuing each copy and then waiting, where that differs.
    fn set_scoped(&mut self, _scoped: bool) {}

    fn download_new(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        // Zeroed pages come untouched from the system, so the copy pays their faults.
        let mut values = vec![0; len];
        self.download(offset, &mut values).map(|()| values)
    }
}

struct Ours {
    stream: Stream,
    buffer: DeviceBuffer<u8>,
    scoped: bool,
}

impl Ours {
    fn boxed(device: &Device, len: usize) -> Result<Box<dyn Remote>> {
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

impl Remote for Ours {
    fn upload(&mut self, source: &[u8]) -> Result<()> {
        copy(&self.stream, self.scoped, source, self.buffer.slice_mut(..source.len())?)
    }

    fn download(&self, offset: usize, destination: &mut [u8]) -> Result<()> {
        let part = self.buffer.slice(offset..offset + destination.len())?;
        copy(&self.stream, self.scoped, part, destination)
    }

    fn set_scoped(&mut self, scoped: bool) {
        self.scoped = scoped;
    }

    fn download_new(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        Ok(self.stream.download(self.buffer.slice(offset..offset + len)?)?)
    }
}

impl Remote for BareMemory {
    fn upload(&mut self, source: &[u8]) -> Result<()> {
        self.upload(source)
    }

    fn download(&self, offset: usize, destination: &mut [u8]) -> Result<()> {
        self.download(offset, destination)
    }
}

impl Remote for Vec<u8> {
    fn upload(&mut self, source: &[u8]) -> Result<()> {
        self[..source.len()].copy_from_slice(source);
        Ok(())
    }

    fn download(&self, offset: usize, destination: &mut [u8]) -> Result<()> {
        destination.copy_from_slice(&self[offset..offset + destination.len()]);
        Ok(())
    }
}

pub struct Course {
    data: Vec<u8>,
    /// Each contender's host memory holds `data` for uploads, and is overwritten by downloads.
    ordinary: Vec<u8>,
    pinned: PinnedBuffer<u8>,
    link: Option<BarePinned>,
    /// Where uploads are read back to.
    echo: PinnedBuffer<u8>,
    ours: Box<dyn Remote>,
    theirs: Box<dyn Remote>,
    prepared_for_uploads: Option<bool>,
    offsets: fastrand::Rng,
}

impl Course {
    pub fn new(device: &Device, largest: usize) -> Result<Self> {
        let len = largest + SLACK;
        let mut data = filled(len, 0)?;
        fastrand::Rng::with_seed(2).fill(&mut data);
        let (theirs, link): (Box<dyn Remote>, _) = match device.info().ordinal {
            Some(ordinal) => {
                (Box::new(BareMemory::new(ordinal, len)?), Some(BarePinned::new(len)?))
            }
            None => (Box::new(filled(len, 0)?), None),
        };
        Ok(Self {
            data,
            ordinary: filled(len, 0)?,
            pinned: device.pinned_zeros(len)?,
            link,
            echo: device.pinned_zeros(largest.min(SLACK * 4))?,
            ours: Ours::boxed(device, len)?,
            theirs,
            prepared_for_uploads: None,
            offsets: fastrand::Rng::with_seed(3),
        })
    }

    /// Moves gpuferry's side to a device with other settings. Only `Ordinary` may run on it.
    pub fn switch_to(&mut self, device: &Device) -> Result<()> {
        self.ours = Ours::boxed(device, self.data.len())?;
        self.prepared_for_uploads = None;
        Ok(())
    }

    /// Puts the data where `way` starts from.
    pub fn prepare(&mut self, way: Way) -> Result<()> {
        let uploads = way == Way::Up;
        match self.prepared_for_uploads.replace(uploads) {
            Some(before) if before == uploads => {}
            _ if uploads => {
                let hosts = [&mut self.ordinary[..], &mut self.pinned]
                    .into_iter()
                    .chain(self.link.as_mut().map(BarePinned::bytes));
                hosts.for_each(|host| host.copy_from_slice(&self.data));
            }
            _ => [&mut self.ours, &mut self.theirs]
                .into_iter()
                .try_for_each(|remote| remote.upload(&self.data))?,
        }
        Ok(())
    }

    pub fn run(&mut self, contender: Contender, way: Way, len: usize) -> Result<Sample> {
        let offset = self.offsets.usize(1..=(self.data.len() - len) / 256) * 256;
        let expected = &self.data[offset..offset + len];
        let (remote, host) = match (contender, &mut self.link) {
            (Contender::Ordinary, _) => (&mut self.ours, &mut self.ordinary[..]),
            (Contender::Pinned | Contender::Scoped, _) => (&mut self.ours, &mut self.pinned[..]),
            (Contender::Link, Some(link)) => (&mut self.theirs, link.bytes()),
            (Contender::Plain | Contender::Link, _) => (&mut self.theirs, &mut self.ordinary[..]),
        };
        remote.set_scoped(contender == Contender::Scoped);
        let (right, time) = match way {
            Way::Up => {
                let ((), time) = timed(|| remote.upload(&host[offset..offset + len]))?;
                let mut right = true;
                for (index, part) in expected.chunks(self.echo.len()).enumerate() {
                    remote.download(index * self.echo.len(), &mut self.echo[..part.len()])?;
                    right &= same_bytes(&self.echo[..part.len()], part);
                }
                (right, time)
            }
            Way::Down => {
                let ((), time) = timed(|| remote.download(offset, &mut host[..len]))?;
                (same_bytes(&host[..len], expected), time)
            }
            Way::DownNew => timed(|| remote.download_new(offset, len))
                .map(|(values, time)| (same_bytes(&values, expected), time))?,
        };
        Ok(Sample { time, right })
    }
}
