//! Loads stored tensors into new device buffers.

use super::tensor::StoredTensor;
use crate::error::Result;
use crate::memory::DeviceBuffer;
use crate::stream::Stream;

impl Stream {
    /// Reads each tensor from its file into a new buffer, in row-major order, after this stream's
    /// earlier work. On return the bytes have arrived and every stream sees them.
    ///
    /// They move as one job through the staging slots, so the host's memory doesn't grow with them.
    /// [`DeviceBuffer::cast`] gives a buffer its type.
    #[track_caller]
    pub fn load<'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a StoredTensor>,
    ) -> Result<Vec<DeviceBuffer<u8>>> {
        let (mut buffers, mut batch) = (Vec::new(), self.batch());
        self.queue.enter()?;
        for tensor in tensors {
            let source = tensor.array()?;
            let buffer = DeviceBuffer::unwritten(&self.device().shared.memory, source.bytes())?;
            // SAFETY: the source keeps its file open. The buffer is new and large enough, and is
            // kept until the batch has ended or is dropped.
            unsafe { batch.copy(&source, &source.packed_on_device(buffer.device_ptr() as usize)) }?;
            buffers.push(buffer);
        }
        batch.run(|| Ok(())).map(|()| buffers)
    }
}
