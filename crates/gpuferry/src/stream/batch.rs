//! Many copies of other libraries' arrays, as one job.

use std::fmt;
use std::sync::Arc;

use super::Stream;
use super::future::CopyFuture;
use crate::backend::{Access, Direction, callback};
use crate::error::{Error, HandoverError, Result};
use crate::host::pages::HUGE_PAGE;
use crate::layout::RawArray;
use crate::memory::{BufferReference, DeviceBuffer, StableBox};
use crate::order::Queue;
use crate::transfer::engine::{JobBuilder, ScopedJob};
use crate::transfer::{self, Copies, Pair, RawCopy, Submitted, Transfer};

/// A blocking batch plans this many parts at a time, which bounds its memory.
const MOST_PARTS_AT_ONCE: usize = 256;
/// A job in the background plans all its parts at its start.
const MOST_PARTS_IN_BACKGROUND: usize = 1 << 16;

/// Copies of [`RawArray`]s that run as one job, from [`Stream::batch`]. It is how a binding for
/// another language moves its arrays.
///
/// Small arrays travel together, so thousands of them cost little more than their bytes. The copies
/// come after the stream's earlier work. They run in any order, but where two destinations overlap,
/// the copy that was added later wins.
///
/// ```
/// use gpuferry::RawArray;
///
/// let gpu = gpuferry::Device::auto()?;
/// let (stream, big_endian, mut numbers) = (gpu.stream()?, [0u8, 1, 0, 2], gpu.zeros::<u16>(2)?);
/// let source = RawArray::on_host(big_endian.as_ptr() as usize, &[2], 2).byte_swapped(2)?;
/// stream.with_raw(|raw| {
///     let mut batch = stream.batch();
///     let destination = source.packed_on_device(raw.write(&mut numbers)? as usize);
///     // SAFETY: both arrays outlive the batch, and nothing else uses them meanwhile.
///     unsafe { batch.copy(&source, &destination) }?;
///     batch.run(|| Ok(()))
/// })?;
/// assert_eq!(stream.download(&numbers)?, [1, 2]);
/// # Ok::<(), gpuferry::Error>(())
/// ```
#[must_use = "nothing moves until `run` or `run_async`"]
pub struct Batch<'a> {
    stream: &'a Stream,
    copies: Copies,
    new_buffers: Vec<Arc<DeviceBuffer<u8>>>,
    follows_stream: bool,
    uses_host: bool,
    has_fresh_pages: bool,
    /// The huge pages that are known to be this device's, in order.
    device_pages: Vec<usize>,
}

impl Stream {
    /// An empty batch of copies on this stream.
    pub fn batch(&self) -> Batch<'_> {
        Batch {
            stream: self,
            copies: Copies::default(),
            new_buffers: Vec::new(),
            follows_stream: false,
            uses_host: false,
            has_fresh_pages: false,
            device_pages: Vec::new(),
        }
    }
}

impl<'a> Batch<'a> {
    /// Adds a copy to, from or within the device. The shapes and the elements' sizes must be equal.
    /// The source may be in a file, from [`StoredTensor::array`](crate::StoredTensor::array).
    ///
    /// # Safety
    /// Until the batch has ended or is dropped without running, the source can be read and the
    /// destination written. Meanwhile nothing else writes either, and nothing reads the destination,
    /// not even another copy of the batch. Earlier work on them is on this stream, or has ended.
    pub unsafe fn copy(&mut self, source: &RawArray, destination: &RawArray) -> Result<()> {
        let direction = match (source.is_on_device(), destination.is_on_device()) {
            (false, true) => Direction::Upload,
            (true, false) => Direction::Download,
            (true, true) => Direction::OnDevice,
            (false, false) => {
                return Err(Error::invalid("copy", "both sides are host memory; copy on the host"));
            }
        };
        if let Some(pair) = Pair::new(source, destination)? {
            [source, destination].into_iter().try_for_each(|array| self.check_memory(array))?;
            self.copies.add(direction, pair);
        }
        self.follows_stream = true;
        Ok(())
    }

    /// Adds a copy of each source into new device memory, in row-major order and native byte order.
    /// For each it gives a buffer and an offset in it. Four or more sources under 2 MiB share
    /// buffers of about 64 MiB, in which each is aligned to 256 bytes. A batch of nothing but such
    /// uploads doesn't wait for the stream's earlier work.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy). Only those bytes of the buffers are ever read that the batch
    /// has written, and no other copy of the batch uses them.
    #[track_caller]
    #[doc(hidden)]
    pub unsafe fn copy_to_new(
        &mut self,
        sources: &[RawArray],
    ) -> Result<Vec<(Arc<DeviceBuffer<u8>>, usize)>> {
        let (shared, _origin) = (&self.stream.device.shared, self.stream.attribute());
        self.stream.queue.enter()?;
        sources.iter().try_for_each(|source| self.check_memory(source))?;
        self.follows_stream |= sources.iter().any(RawArray::is_on_device);
        // After an error, no copy into a buffer that has been dropped is left in the batch.
        let mut copies = Copies::default();
        let places = copies.add_to_new(sources, &shared.memory, &*shared.backend)?;
        self.copies.append(copies);
        let first_in_buffer = places.iter().filter(|(_, offset)| *offset == 0);
        self.new_buffers.extend(first_in_buffer.map(|(buffer, _)| buffer.clone()));
        Ok(places)
    }

    /// Says that the host's destinations have just been allocated. Downloads into pages that were
    /// never touched are faster in other portions.
    #[doc(hidden)]
    pub fn into_fresh_pages(self) -> Self {
        Self { has_fresh_pages: true, ..self }
    }

    /// Runs the copies and waits for them. After each gigabyte or so it calls `check_interrupt`, whose error
    /// ends the batch there. Nothing is left running after any error.
    #[track_caller]
    pub fn run(mut self, check_interrupt: impl FnMut() -> Result<()>) -> Result<()> {
        let _origin = self.stream.attribute();
        let keep_order = self.copies.settle_overlaps();
        self.run_in_rounds(keep_order, check_interrupt)
    }

    /// Starts the copies as [`Stream::copy_async`] does, and returns at once. The future owns
    /// `operands`, which should keep the arrays alive.
    ///
    /// If the address ranges of two destinations overlap without being equal, the copies have to run
    /// in order. Then this call waits for them, as it does for over 65,536 large or strided copies.
    #[track_caller]
    pub fn run_async<B: Send + 'static>(
        mut self,
        operands: B,
    ) -> Result<CopyFuture<B>, HandoverError<B>> {
        let (stream, _origin) = (self.stream, self.stream.attribute());
        stream.start_job(operands, |operands: &StableBox<B>, job| {
            let (mut transfers, keep_order) = (Vec::new(), self.copies.settle_overlaps());
            if !keep_order {
                self.copies.for_each_part(false, &mut |copy| {
                    if transfers.len() <= MOST_PARTS_IN_BACKGROUND {
                        transfers.push(self.transfer(copy));
                    }
                    Ok(())
                })?;
            }
            if keep_order || transfers.len() > MOST_PARTS_IN_BACKGROUND {
                transfers.clear();
                self.run_in_rounds(keep_order, || Ok(()))?;
            }
            let operands =
                BufferReference::new(operands.clone(), &stream.device.shared.memory.releases);
            job.keep((operands, self.new_buffers.clone()));
            // SAFETY: the promises of `copy` and `copy_to_new`, and the job keeps the new buffers.
            unsafe { transfer::submit(&transfers, &stream.queue, self.follows_stream, job) }
        })
    }

    /// Queues copies that are all within the device, and returns at once. They end in the stream's
    /// order. Until then, neither `read` nor the new buffers are released or written by other calls.
    #[track_caller]
    #[doc(hidden)]
    pub fn queue(mut self, read: &[&DeviceBuffer<u8>]) -> Result<()> {
        let _origin = self.stream.attribute();
        if self.uses_host {
            return Err(Error::invalid("queue", "a side is host memory; use run or run_async"));
        }
        let read = read.iter().map(|buffer| buffer.elements().region.used(Access::Read));
        let written = self.new_buffers.iter().map(|new| new.elements().region.used(Access::Write));
        let (uses, queue) = (Vec::from_iter(read.chain(written)), &self.stream.queue);
        let keep_order = self.copies.settle_overlaps();
        let queued = queue.submit(&uses, |_, _| {
            self.copies.for_each_part(keep_order, &mut |copy| {
                // SAFETY: the promises of `copy` and `copy_to_new`.
                unsafe { self.transfer(copy).enqueue_on_device(queue) }
            })
        });
        queued.map(drop)
    }

    fn run_in_rounds(
        &self,
        keep_order: bool,
        mut check_interrupt: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        self.stream.queue.enter()?;
        let spare = &self.stream.device.shared.spare_queues;
        let idle = (!self.follows_stream).then(|| spare.lease()).transpose()?;
        let queue = idle.as_deref().unwrap_or(&self.stream.queue);
        let (mut round, mut bytes) = (Vec::new(), 0);
        self.copies.for_each_part(keep_order, &mut |copy| {
            let is_full = keep_order
                || round.len() == MOST_PARTS_AT_ONCE
                || bytes + copy.bytes() > Copies::LARGEST_PART;
            if is_full && !round.is_empty() {
                self.run_round(&std::mem::take(&mut round), queue)
                    .and_then(|()| check_interrupt())?;
                bytes = 0;
            }
            bytes += copy.bytes();
            round.push(self.transfer(copy));
            Ok(())
        })?;
        self.run_round(&round, queue)
    }

    fn run_round(&self, transfers: &[Transfer<'_>], queue: &Queue) -> Result<()> {
        match transfers {
            [] => Ok(()),
            [transfer] => transfer.run(queue).map(drop),
            _ => {
                let _waiting = self.stream.tag.time_wait("batch");
                let job = JobBuilder::blocking(&self.stream.device.shared.engine);
                // SAFETY: the promises of `copy` and `copy_to_new`. Both waits follow in any case.
                let Submitted { job, .. } =
                    unsafe { transfer::submit(transfers, queue, self.follows_stream, job) }?;
                ScopedJob(job).wait().and(queue.drain())
            }
        }
    }

    fn transfer(&self, copy: RawCopy) -> Transfer<'a> {
        let Stream { queue, device, tag, route } = self.stream;
        let is_fresh =
            self.has_fresh_pages && copy.direction == Direction::Download && copy.is_flat();
        let transfer = Transfer::untracked(copy, *route, queue.urgency(), device.resources(tag));
        if is_fresh { transfer.into_fresh_pages() } else { transfer }
    }

    /// Notes host memory, and refuses device memory that is not this device's, going by its ends.
    fn check_memory(&mut self, array: &RawArray) -> Result<()> {
        self.uses_host |= !array.is_on_device();
        if !array.is_on_device() || array.bytes() == 0 {
            return Ok(());
        }
        callback::forbid()?;
        let span = array.as_run().map_or_else(|| array.span(), Ok)?;
        for address in [span.start, span.end - 1] {
            if let Err(place) = self.device_pages.binary_search(&(address / HUGE_PAGE)) {
                self.stream.device.check_holds(address, &span)?;
                self.device_pages.insert(place, address / HUGE_PAGE);
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Batch").field(self.stream).finish()
    }
}
