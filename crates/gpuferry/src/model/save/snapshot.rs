//! Replaces tensors with copies of ours, so that the originals may change while the file is written.

use std::sync::Arc;

use super::interrupts::Interrupts;
use super::tensor::{Source, Tensor, pack};
use crate::error::{Error, Result};
use crate::host::pages::Pages;
use crate::host::{dma_pages, limits};
use crate::layout::RawArray;

/// A smaller snapshot on the host is not worth asking the system about its memory.
const NEGLIGIBLE_BYTES: usize = 1 << 20;

pub(super) struct Snapshot<'a> {
    pub(super) sources: &'a [Source<'a>],
    pub(super) on_host: bool,
    /// The size of the snapshots that are still being written, wherever they are.
    pub(super) pending_bytes: usize,
}

impl Snapshot<'_> {
    /// Copies the tensors that have no snapshot yet. Returns false if there is no room for some.
    /// Copies on a device are ready in the order of the tensor's stream.
    ///
    /// # Safety
    /// As for [`Checkpoint::add_raw`](super::Checkpoint::add_raw), of each tensor.
    #[track_caller]
    pub(super) unsafe fn take(
        &self,
        tensors: &mut [Tensor],
        interrupts: &mut Interrupts<'_>,
    ) -> Result<bool> {
        for (position, source) in self.sources.iter().enumerate().filter(|_| !self.on_host) {
            let is_due =
                |each: &&mut Tensor| each.snapshot.is_none() && each.source == Some(position);
            // SAFETY: the caller's promise.
            unsafe { self.take_on_device(tensors.iter_mut().filter(is_due).collect(), source) }?;
        }
        let others = tensors.iter_mut().filter(|each| each.snapshot.is_none()).collect();
        // SAFETY: the caller's promise.
        unsafe { self.take_on_host(others, interrupts) }
    }

    /// Leaves them as they are if there is no room.
    ///
    /// # Safety
    /// As for [`take`](Self::take).
    #[track_caller]
    unsafe fn take_on_device(&self, tensors: Vec<&mut Tensor>, source: &Source<'_>) -> Result<()> {
        let Source { stream, uses } = source;
        let pool = &stream.device().shared.memory;
        if tensors.is_empty() || !self.fits(bytes_of(&tensors), pool.free_after_releases()?) {
            return Ok(());
        }
        let arrays = Vec::from_iter(tensors.iter().map(|tensor| tensor.array.clone()));
        let mut batch = stream.batch();
        // SAFETY: the caller's promise. The copies are read only after the stream's work.
        let places = match unsafe { batch.copy_to_new(&arrays) } {
            Err(Error::OutOfDeviceMemory { .. }) => return Ok(()),
            places => places?,
        };
        batch.queue(&[])?;
        stream.queue.track(uses)?;
        for (tensor, (buffer, offset)) in tensors.into_iter().zip(places) {
            tensor.array = tensor.array.packed_on_device(buffer.device_ptr() as usize + offset);
            tensor.snapshot = Some(buffer);
        }
        Ok(())
    }

    /// # Safety
    /// As for [`take`](Self::take).
    unsafe fn take_on_host(
        &self,
        tensors: Vec<&mut Tensor>,
        interrupts: &mut Interrupts<'_>,
    ) -> Result<bool> {
        let bytes = bytes_of(&tensors);
        let has_room = bytes < NEGLIGIBLE_BYTES || self.fits(bytes, limits::available_memory());
        let Some(Ok(mut pages)) = has_room.then(|| Pages::new(bytes.max(1))) else {
            return Ok(false);
        };
        let threads = if bytes < NEGLIGIBLE_BYTES { 1 } else { limits::cores() };
        pages.touch(threads);
        let streams = Vec::from_iter(self.sources.iter().map(|source| source.stream));
        let arrays = tensors.iter().map(|tensor| (&tensor.array, tensor.source));
        let (mut address, pages) = (pages.as_ptr().expose_provenance(), Arc::new(pages));
        // SAFETY: the caller's promise, and the pages are new and large enough.
        unsafe { pack(arrays, &streams, address, threads, interrupts) }?;
        // A child, such as a data loader's worker, would keep the memory for as long as it lives.
        dma_pages::leave_out_of_forks(&(address..address + pages.len()));
        for tensor in tensors {
            let array = &tensor.array;
            tensor.array = RawArray::on_host(address, array.shape(), array.element_bytes());
            tensor.source = None;
            tensor.snapshot = Some(pages.clone());
            address += tensor.array.bytes();
        }
        Ok(true)
    }

    /// Snapshots take at most half of the memory that would be free without them.
    fn fits(&self, bytes: usize, free: usize) -> bool {
        self.pending_bytes.saturating_add(bytes) <= free.saturating_sub(bytes)
    }
}

fn bytes_of(tensors: &[&mut Tensor]) -> usize {
    tensors.iter().map(|tensor| tensor.array.bytes()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::{self, Cpu};
    use crate::device::Device;

    #[test]
    fn snapshots_leave_as_much_of_a_device_free_as_they_take() -> Result<()> {
        const BYTES: usize = 1000;
        let info = crate::DeviceInfo { total_memory: 4 * BYTES, ..cpu::describe() };
        let backend = Cpu::new(info, usize::MAX, Default::default());
        let stream = Device::builder().assemble(Arc::new(backend))?.stream()?;
        let buffer = stream.upload(&[7u8; BYTES])?;
        let array = RawArray::on_device(buffer.device_ptr() as usize, &[BYTES], 1);
        let sources = [Source { stream: &stream, uses: Vec::new() }];
        for (pending_bytes, on_device) in [(BYTES, true), (BYTES + 1, false)] {
            let (name, dtype, array) = (String::new(), safetensors::Dtype::U8, array.clone());
            let mut tensors = [Tensor { name, dtype, array, source: Some(0), snapshot: None }];
            let snapshot = Snapshot { sources: &sources, on_host: false, pending_bytes };
            // SAFETY: the buffer outlives the wait, and nothing writes it.
            assert!(unsafe { snapshot.take(&mut tensors, &mut Interrupts::default()) }?);
            assert_eq!(tensors[0].array.is_on_device(), on_device);
            drop(tensors);
            stream.synchronize()?;
        }
        Ok(())
    }
}
