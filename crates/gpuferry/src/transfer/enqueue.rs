//! Hands a copy to the device, in as few calls as it can.

use std::convert::Infallible;
use std::ops::Range;

use super::raw_copy::RawCopy;
use crate::backend::{Direction, Run};
use crate::error::{Error, Result};
use crate::layout::Block;
use crate::order::{Queue, Urgency};
use crate::route::Route;

/// It is called within an operation of `queue`.
///
/// # Safety
/// As for [`Backend::copy`](crate::backend::Backend::copy).
#[inline]
pub(crate) unsafe fn enqueue(
    queue: &Queue,
    copy: &RawCopy,
    route: Route,
    urgency: Urgency,
) -> Result<()> {
    // The driver's route has preemption points of its own, and the others don't hold the link's engines.
    let is_preemptible =
        matches!(route, Route::Pinned | Route::Staged) && queue.is_preemptible(urgency);
    // SAFETY: the caller's promise.
    unsafe {
        match copy.as_one_call().filter(|_| !is_preemptible && route != Route::Repacked) {
            _ if copy.bytes() == 0 => Ok(()),
            Some(block) => queue.backend().copy(copy.direction, block, queue.handle()),
            None => enqueue_in_parts(queue, copy, route, is_preemptible),
        }
    }
}

/// # Safety
/// As for [`enqueue`]; the copy is not empty.
#[inline(never)]
unsafe fn enqueue_in_parts(
    queue: &Queue,
    copy: &RawCopy,
    route: Route,
    is_preemptible: bool,
) -> Result<()> {
    let (backend, direction) = (queue.backend(), copy.direction);
    if route == Route::Repacked
        && direction == Direction::OnDevice
        && copy.has_pieces()
        && copy.block().axes.is_empty()
    {
        let mut runs = Vec::new();
        let Ok(()) = copy.for_each_block::<Infallible>(0..copy.bytes(), &mut |block| {
            runs.push(Run { addresses: block.addresses, bytes: block.run });
            Ok(())
        });
        // SAFETY: the caller's promise. Only pieces on the host may have gaps, so each block is a run.
        return unsafe { backend.copy_runs(&runs, queue.handle()) };
    }
    let queue_part = |part: Range<usize>, stream| {
        // SAFETY: the caller's promise, and later work on `queue` comes after every part.
        copy.for_each_block(part, &mut |block: &Block| unsafe {
            if route == Route::Repacked {
                // Neighbouring threads have to share the link's packets; the GPU's memory matters less.
                let ordered = direction.host_side().map_or(*block, |host| block.in_order_of(host));
                // Memory that was unpinned since the choice is left to the driver.
                if backend.repack(direction, &ordered, stream)? {
                    return Ok(());
                }
            }
            if block.conversion.is_some() {
                return Err(Error::Unsupported {
                    what: "converting within the device",
                    remedy: "its kernels did not load, so update the driver or convert on the host",
                });
            }
            block.for_each_inner(block.pitched_axes(), &mut |call| {
                backend.copy(direction, call, stream)
            })
        })
    };
    if is_preemptible {
        queue.queue_preemptible(copy.bytes(), queue_part)
    } else {
        queue_part(0..copy.bytes(), queue.handle())
    }
}
