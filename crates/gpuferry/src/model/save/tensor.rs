//! A tensor on its way into a file, and how its bytes reach host memory.

use std::sync::Arc;

use safetensors::Dtype;

use super::interrupts::Interrupts;
use crate::error::Result;
use crate::host::copy::StorePolicy;
use crate::host::{self, parallel};
use crate::layout::{Pairing, RawArray};
use crate::order::Use;
use crate::stream::Stream;

/// One thread copies this much of the host's tensors at a time.
const PORTION_BYTES: usize = 8 << 20;
const ROUND_BYTES: usize = 512 << 20;

pub(super) struct Tensor {
    pub(super) name: String,
    pub(super) dtype: Dtype,
    pub(super) array: RawArray,
    /// The position of its stream among the sources. `None` on the host.
    pub(super) source: Option<usize>,
    /// What holds `array`, once that is a copy of ours.
    pub(super) snapshot: Option<Arc<dyn Send + Sync>>,
}

/// A stream that tensors are ordered on, and the tracked memory among them.
pub(super) struct Source<'a> {
    pub(super) stream: &'a Stream,
    pub(super) uses: Vec<Use<'a>>,
}

/// Copies arrays one after another into host memory at `address`, in row-major order, and waits for
/// that. Each comes with the position of its stream, unless it is on the host.
///
/// # Safety
/// As for [`Batch::copy`](crate::Batch::copy), with a destination that has room for them all.
pub(super) unsafe fn pack<'a>(
    arrays: impl Iterator<Item = (&'a RawArray, Option<usize>)>,
    streams: &[&Stream],
    mut address: usize,
    most_threads: usize,
    interrupts: &mut Interrupts<'_>,
) -> Result<()> {
    let mut batches = Vec::from_iter(streams.iter().map(|_| None));
    let (mut blocks, mut host_bytes) = (Vec::new(), 0);
    for (array, source) in arrays {
        let place = RawArray::on_host(address, array.shape(), array.element_bytes());
        address += array.bytes();
        if let Some(source) = source {
            let batch = batches[source].get_or_insert_with(|| streams[source].batch());
            // SAFETY: the caller's promise.
            unsafe { batch.copy(array, &place) }?;
        } else if let Some(pairing) = Pairing::new(array, &place)? {
            host_bytes += array.bytes();
            pairing.for_each_block(PORTION_BYTES, &mut |block| {
                blocks.push(*block);
                Ok(())
            })?;
        }
    }
    // Each round ends at a point where the call can be interrupted.
    for round in blocks.chunks(blocks.len().div_ceil(host_bytes / ROUND_BYTES + 1).max(1)) {
        parallel::share_out(round.iter(), most_threads.min(host_bytes / PORTION_BYTES), |block| {
            // SAFETY: the caller's promise, and no two blocks have a byte of the destination in common.
            unsafe { host::copy::block(block, StorePolicy::Cached) }
        });
        interrupts.check()?;
    }
    for (stream, batch) in streams.iter().zip(batches) {
        let Some(batch) = batch else { continue };
        let earlier_work = stream.record()?;
        interrupts.wait_until(|| earlier_work.is_complete())?;
        batch.run(|| interrupts.check())?;
    }
    Ok(())
}
