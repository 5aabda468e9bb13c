//! The workers' copy loops, for a user's own packing on the host.

use super::StorePolicy;
use super::blocks::block;
use crate::error::{Error, Result, check_lengths};
use crate::layout::{Pairing, RawArray};

impl RawArray {
    /// Copies its elements into `packed`, in row-major order and native byte order, on this thread.
    /// The array has to lie within `memory`. It may be converted, but not from `take_rows`.
    #[doc(hidden)]
    pub fn pack(&self, memory: &[u8], packed: &mut [u8]) -> Result<()> {
        self.check_is_in_memory()?;
        check_lengths(self.bytes(), packed.len())?;
        if self.has_taken_rows() {
            return Err(Error::invalid(
                "pack",
                "its rows are taken by index; pack the whole table",
            ));
        }
        let destination = self.packed_on_device(packed.as_mut_ptr().expose_provenance());
        let Some(pairing) = Pairing::new(self, &destination)? else { return Ok(()) };
        let (span, start) = (&pairing.spans[0], memory.as_ptr().expose_provenance());
        if self.is_on_device() || span.start < start || span.end > start + memory.len() {
            let problem = format!(
                "the array spans {:#x}..{:#x}, and the memory is {} bytes at {start:#x}; pass the host memory that holds it",
                span.start,
                span.end,
                memory.len()
            );
            return Err(Error::invalid("pack", problem));
        }
        pairing.for_each_block(usize::MAX, &mut |part| {
            // SAFETY: the source lies in `memory`, and the destination is `packed`, without gaps.
            unsafe { block(part, StorePolicy::Plain) };
            Ok(())
        })
    }
}
