//! Writes a file from one thread, through one buffer.
//!
//! The engine's workers don't do it: a file system lets one thread write a file at a time, and the
//! others would be missing from the program's transfers. A download takes a small share of a write's
//! time, and the disk works on through both.

use std::io::Write;
use std::ops::DerefMut;
use std::sync::Arc;

use super::interrupts::Interrupts;
use super::order::SaveOrder;
use super::tensor::{Source, Tensor, pack};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::host::fork_guard::ForkGuard;
use crate::host::output_file::OutputFile;
use crate::info::DeviceKind;
use crate::layout::RawArray;
use crate::memory::{PinnedBuffer, Recycled};
use crate::stream::Event;

const BUFFER_BYTES: usize = 16 << 20;

/// All that a file will hold.
pub(super) struct Contents {
    header: Vec<u8>,
    /// In the file's order.
    tensors: Vec<Tensor>,
    /// For each source, its device, and the point at which its tensors can be read.
    ready: Vec<(Device, Event)>,
}

/// As much of a tensor as the buffer holds.
struct Part {
    array: RawArray,
    source: Option<usize>,
    _snapshot: Option<Arc<dyn Send + Sync>>,
}

impl Contents {
    /// The tensors count as they are after the work that their streams have now.
    pub(super) fn new(header: Vec<u8>, tensors: Vec<Tensor>, from: &[Source<'_>]) -> Result<Self> {
        let ready =
            |Source { stream, .. }: &Source<'_>| Ok((stream.device().clone(), stream.record()?));
        Ok(Self { header, tensors, ready: from.iter().map(ready).collect::<Result<_>>()? })
    }

    pub(super) fn tensor_bytes(&self) -> usize {
        self.tensors.iter().map(|tensor| tensor.array.bytes()).sum()
    }

    pub(super) fn needs_gpu(&self) -> bool {
        self.ready.iter().any(|(device, _)| device.info().kind == DeviceKind::Cuda)
    }

    /// Lets go of each snapshot once it is written.
    ///
    /// # Safety
    /// From the points of `ready` on, the tensors can be read, and nothing writes them.
    pub(super) unsafe fn write(
        self,
        order: &SaveOrder,
        interrupts: &mut Interrupts<'_>,
    ) -> Result<()> {
        let failure = |error| Error::unwritable(&order.destination, error);
        let mut file = OutputFile::create(&order.destination).map_err(failure);
        let write = |bytes: &[u8]| {
            let file = file.as_mut().map_err(|error| error.clone())?;
            file.write_all(bytes).map(|()| file.start_flush()).map_err(failure)
        };
        // SAFETY: the caller's promise.
        unsafe { self.for_each_piece(&mut ForkGuard::new(), interrupts, write) }?;
        let mut file = file?;
        file.flush().map_err(failure)?;
        interrupts.check_now()?;
        order.publish(|| file.finish()).map_err(failure)
    }

    /// Gives `write` all of the file's bytes, in order. It makes all calls of the devices, drops too.
    ///
    /// # Safety
    /// As for [`write`](Self::write).
    unsafe fn for_each_piece(
        self,
        forks: &mut ForkGuard,
        interrupts: &mut Interrupts<'_>,
        mut write: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        forks.lifted(|| write(&self.header))?;
        let (mut buffer, mut streams) = (self.new_buffer(), Vec::new());
        for (device, event) in &self.ready {
            forks.lifted(|| {
                interrupts.wait_until(|| {
                    let _forks = ForkGuard::new();
                    event.is_complete()
                })
            })?;
            streams.push(device.stream_builder().name("saves").build()?);
        }
        let streams = Vec::from_iter(&streams);
        let mut parts = self.tensors.into_iter().flat_map(parts_of).peekable();
        while parts.peek().is_some() {
            let mut filled = 0;
            let fitting = Vec::from_iter(std::iter::from_fn(|| {
                let part = parts.next_if(|part| part.array.bytes() <= buffer.len() - filled)?;
                filled += part.array.bytes();
                Some(part)
            }));
            let arrays = fitting.iter().map(|part| (&part.array, part.source));
            let start = buffer.as_mut_ptr().expose_provenance();
            // SAFETY: the caller's promise, and they fit the buffer, which is ours alone.
            unsafe { pack(arrays, &streams, start, 1, &mut Interrupts::default()) }?;
            forks.lifted(|| write(&buffer[..filled]).and_then(|()| interrupts.check()))?;
        }
        Ok(())
    }

    /// Any part fits it. If it can be pinned, downloads leave the cores to the program.
    fn new_buffer(&self) -> Box<dyn DerefMut<Target = [u8]>> {
        let bytes = self.tensor_bytes().min(BUFFER_BYTES);
        let source = self.tensors.iter().find_map(|tensor| tensor.source);
        let pool = source.map(|source| &self.ready[source].0.shared.pinned);
        // Few sizes, since the pool keeps each.
        match pool.map(|pool| PinnedBuffer::new(pool, bytes.next_power_of_two(), Recycled::AsItIs))
        {
            Some(Ok(mut pinned)) => {
                pinned.skip_at_fork();
                Box::new(pinned)
            }
            _ => Box::new(vec![0; bytes]),
        }
    }
}

fn parts_of(Tensor { array, source, snapshot, .. }: Tensor) -> impl Iterator<Item = Part> {
    array.into_parts(BUFFER_BYTES).map(move |array| Part {
        array,
        source,
        _snapshot: snapshot.clone(),
    })
}
