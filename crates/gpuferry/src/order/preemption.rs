//! Puts preemption points into bulk copies, at which urgent ones can pass.
//!
//! A copy engine serves one stream for as long as that has a copy ready, whatever the priorities.
//! So the slices of a bulk copy take turns on its own stream and on a second one, each after an
//! event of the one before. All are queued at once, and the last turn is its own stream's, so later
//! work there still comes after the whole copy.

use std::ops::Range;

use super::proof::wait_or_abort;
use crate::backend::{EventHandle, SharedBackend, StreamHandle, StreamTraits, callback};
use crate::error::Result;

/// An urgent copy waits for at most this much: 0.15 ms of PCIe 5.0. Each switch costs about 6 µs.
const SLICE_BYTES: usize = 8 << 20;
/// The driver queues only so much before it makes the caller wait, so huge copies get longer slices.
const MOST_SLICES: usize = 256;
/// Only real work takes turns with the legacy stream: the driver lets an untimed event pass. So on
/// a blocking stream, this much at each end of a copy stays on that stream.
const BLOCKING_EDGE: usize = 4 << 10;

pub(super) struct Preemption {
    backend: SharedBackend,
    second_stream: StreamHandle,
    handover_event: EventHandle,
    edge: usize,
    /// Small copies in a row never free the engine either, so this counts across them.
    since_switch: usize,
}

impl Preemption {
    pub(super) fn new(backend: &SharedBackend, blocking: bool) -> Result<Self> {
        let edge = if blocking { BLOCKING_EDGE } else { 0 };
        let handover_event = backend.create_event(false)?;
        let second_stream = backend.create_stream("second stream", StreamTraits::default());
        let second_stream = second_stream.inspect_err(|_| backend.destroy_event(handover_event))?;
        Ok(Self { backend: backend.clone(), second_stream, handover_event, edge, since_switch: 0 })
    }

    /// Has `queue` queue each slice of `bytes`. After an error the second stream is idle.
    pub(super) fn queue_slices(
        &mut self,
        own: StreamHandle,
        bytes: usize,
        queue: impl FnMut(Range<usize>, StreamHandle) -> Result<()>,
    ) -> Result<()> {
        self.alternate(own, bytes, queue).inspect_err(|_| {
            drop(wait_or_abort(|| self.backend.synchronize_stream(self.second_stream)))
        })
    }

    fn alternate(
        &mut self,
        own: StreamHandle,
        bytes: usize,
        mut queue: impl FnMut(Range<usize>, StreamHandle) -> Result<()>,
    ) -> Result<()> {
        if self.since_switch + bytes <= SLICE_BYTES || bytes <= 2 * self.edge {
            self.since_switch += bytes;
            return queue(0..bytes, own);
        }
        let mut queue = |range: Range<usize>, stream| {
            if range.is_empty() { Ok(()) } else { queue(range, stream) }
        };
        let (slice, end) =
            (bytes.div_ceil(MOST_SLICES).next_multiple_of(SLICE_BYTES), bytes - self.edge);
        let (mut current, mut next) = (own, self.second_stream);
        queue(0..self.edge, own)?;
        for start in (self.edge..end).step_by(slice) {
            let range = start..end.min(start + slice);
            if self.since_switch > 0 && self.since_switch + range.len() > SLICE_BYTES {
                self.hand_over(current, next)?;
                (current, next) = (next, current);
            }
            self.since_switch += range.len();
            queue(range, current)?;
        }
        if current != own {
            self.hand_over(current, own)?;
        }
        queue(end..bytes, own)
    }

    fn hand_over(&mut self, from: StreamHandle, to: StreamHandle) -> Result<()> {
        self.since_switch = 0;
        self.backend.record_event(self.handover_event, from)?;
        self.backend.wait_event(to, self.handover_event)
    }
}

impl Drop for Preemption {
    fn drop(&mut self) {
        let (backend, second_stream, handover_event) =
            (self.backend.clone(), self.second_stream, self.handover_event);
        callback::release(move || {
            backend.destroy_stream(second_stream);
            backend.destroy_event(handover_event);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu;

    /// The length of each slice, and whether it went to the copy's own stream.
    fn slices(copies: &[usize]) -> Vec<(usize, bool)> {
        let mut preemption = Preemption::new(&cpu::open(Default::default()), false).unwrap();
        let (own, mut slices) = (StreamHandle::LEGACY, Vec::new());
        for &bytes in copies {
            let note = |range: Range<usize>, stream| {
                slices.push((range.len(), stream == own));
                Ok(())
            };
            preemption.queue_slices(own, bytes, note).unwrap();
        }
        slices
    }

    #[test]
    fn no_stream_carries_more_than_a_slice_in_a_row() {
        assert_eq!(
            slices(&[2 * SLICE_BYTES + 1]),
            [(SLICE_BYTES, true), (SLICE_BYTES, false), (1, true)]
        );
        let turns = slices(&[SLICE_BYTES / 2; 6]).into_iter().map(|(_, own)| own);
        assert!(turns.eq([true, true, false, true, true, false]));
    }

    #[test]
    fn a_huge_copy_has_few_slices() {
        let slices = slices(&[(80 << 30) + 1]);
        assert!((MOST_SLICES / 2..=MOST_SLICES).contains(&slices.len()));
        assert_eq!(slices.iter().map(|(bytes, _)| bytes).sum::<usize>(), (80 << 30) + 1);
    }
}
