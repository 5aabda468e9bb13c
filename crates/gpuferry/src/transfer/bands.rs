//! Repacks pageable memory on the device. The bytes cross the link in the host's own order, a band
//! at a time, and a kernel moves each band between a scratch buffer and its place.
//!
//! The kernels go ahead of the user's, but may still wait for room on the GPU. So they stay off
//! staging's streams, where that would hold up every other copy.

use std::collections::VecDeque;
use std::ops::Range;

use super::staging::{Ticket, Workload};
use super::{RawCopy, Transfer, enqueue};
use crate::backend::{Access, Direction};
use crate::error::Result;
use crate::memory::Allocation;
use crate::order::{Fence, Region};
use crate::route::{Refusals, Route};
use crate::trace::SpanKind;
use crate::trace::record::Label;

/// With less, a download keeps too few slots busy.
const BAND_BYTES: usize = 16 << 20;
/// One band each for the workers, the link and the kernel.
const BERTHS: usize = 3;

pub(super) struct Bands<'a> {
    transfer: &'a Transfer<'a>,
    copy: RawCopy,
    scratch: Allocation,
    label: Option<Box<Label>>,
}

impl<'a> Bands<'a> {
    pub(super) fn new(transfer: &'a Transfer<'a>, label: Option<Box<Label>>) -> Result<Self> {
        let copy = transfer.copy.in_host_order();
        // Making room would wait for other streams, and staging can do without.
        let scratch =
            transfer.resources.memory.allocate_if_free(copy.bytes().min(BERTHS * BAND_BYTES))?;
        Ok(Self { transfer, copy, scratch, label })
    }

    /// The copy has ended on return, with an error too.
    ///
    /// # Safety
    /// Both sides are valid, and nothing conflicts with the copy during the call.
    pub(super) unsafe fn run(&self) -> Result<Refusals> {
        let mut tickets = VecDeque::new();
        // SAFETY: the caller's promise, and the tickets and the kernels end below, or in the drops of a panic.
        let moved = unsafe {
            match self.copy.direction {
                Direction::Upload => self.upload(&mut tickets),
                _ => self.download(&mut tickets),
            }
        };
        drop(tickets);
        let drained = self.transfer.resources.high_priority.drain();
        moved.and_then(|refused| drained.map(|()| refused))
    }

    /// # Safety
    /// As for `run`, until the tickets and the kernels have ended.
    unsafe fn upload(&self, tickets: &mut VecDeque<Ticket<'a>>) -> Result<Refusals> {
        let mut refused = Refusals::default();
        // SAFETY: the caller's promise. A band's kernel follows its ticket's end, and the berth's
        // next ticket follows that kernel's end.
        unsafe {
            tickets.extend((0..self.count().min(BERTHS)).map(|band| self.post(band)));
            for band in 0..self.count() {
                refused.add(wait_for_oldest(tickets)?);
                let repacked = self.repack(band)?;
                if band + BERTHS < self.count() {
                    repacked.wait()?;
                    tickets.push_back(self.post(band + BERTHS));
                }
            }
        }
        Ok(refused)
    }

    /// # Safety
    /// As for `upload`.
    unsafe fn download(&self, tickets: &mut VecDeque<Ticket<'a>>) -> Result<Refusals> {
        let mut refused = Refusals::default();
        for band in 0..self.count() + BERTHS {
            if band >= BERTHS {
                refused.add(wait_for_oldest(tickets)?);
            }
            if band < self.count() {
                // SAFETY: the caller's promise. The berth's last ticket has ended, and the next one
                // follows the kernel's end.
                unsafe {
                    self.repack(band)?.wait()?;
                    tickets.push_back(self.post(band));
                }
            }
        }
        Ok(refused)
    }

    fn count(&self) -> usize {
        self.copy.bytes().div_ceil(BAND_BYTES)
    }

    /// A band's bytes in the copy, and its berth in the scratch buffer.
    fn place(&self, band: usize) -> (Range<usize>, Region<'_>) {
        let range = band * BAND_BYTES..self.copy.bytes().min((band + 1) * BAND_BYTES);
        let berth = self.scratch.region().part(band % BERTHS * BAND_BYTES, range.len());
        (range, berth)
    }

    /// # Safety
    /// As for `upload`, and the band's berth is idle.
    unsafe fn post(&self, band: usize) -> Ticket<'a> {
        let (Transfer { resources, workload, urgency, .. }, (range, berth)) =
            (self.transfer, self.place(band));
        let workload = match *workload {
            Workload::Single if self.count() > 1 => Workload::Pipelined {
                before: range.start,
                after: self.copy.bytes() - range.end,
                both_ways: false,
            },
            other => other,
        };
        // SAFETY: the caller's promise.
        unsafe {
            resources.stager.post(
                self.copy.host_stage(range, berth.address),
                workload,
                *urgency,
                self.label.clone(),
            )
        }
    }

    /// # Safety
    /// As for `post`.
    unsafe fn repack(&self, band: usize) -> Result<Fence> {
        let (range, berth) = self.place(band);
        let mut leg = self.copy.device_stage(range, berth.address);
        leg.direction = Direction::OnDevice;
        let queue = self.transfer.resources.high_priority;
        let label = self.label.as_ref().map(|label| label.part(SpanKind::DeviceCopy, leg.bytes()));
        queue.submit(&[berth.used(Access::Write)], |_, stream| {
            let _timer = label.map(|label| label.time_stream(stream));
            // SAFETY: the caller's promise.
            unsafe { enqueue(queue, &leg, Route::Repacked, self.transfer.urgency) }
        })
    }
}

impl Drop for Bands<'_> {
    fn drop(&mut self) {
        // Nothing tracks the kernels' use of the user's buffer.
        if std::thread::panicking() {
            let _ = self.transfer.resources.high_priority.drain();
        }
    }
}

fn wait_for_oldest(tickets: &mut VecDeque<Ticket<'_>>) -> Result<Refusals> {
    tickets.pop_front().map_or(Ok(Refusals::default()), |ticket| ticket.wait())
}
