//! Makes one job of any number of copies, whatever their routes.

use super::checked::Transfer;
use super::choice::{Strategy, Waiting};
use super::engine::{Job, JobBuilder};
use super::enqueue::enqueue;
use crate::error::Result;
use crate::order::{Fence, Queue};
use crate::route::{CopyReport, Refusals, Route};

pub(crate) struct Submitted {
    pub(crate) job: Job,
    /// The end of all its copies, if the device has taken them all.
    pub(crate) fence: Option<Fence>,
    /// The route is that of the first copy.
    pub(crate) report: CopyReport,
}

/// Queues the copies that the device can do alone, and leaves the others to the engine. Those come
/// after the queue's earlier work if they `follow_queue`. After an error nothing is running.
///
/// A blocking job ends without the queued copies, since the driver's own wait for them is prompter.
///
/// # Safety
/// Until all copies have ended, the memory of each copy is valid, and nothing conflicts with it but
/// the tracked work that it comes after.
pub(crate) unsafe fn submit(
    transfers: &[Transfer<'_>],
    queue: &Queue,
    follow_queue: bool,
    mut job: JobBuilder<'_>,
) -> Result<Submitted> {
    let is_blocking = !job.is_in_background();
    let waiting = if is_blocking { Waiting::OnlyIfNeeded } else { Waiting::Never };
    let (mut queued, mut first_route, mut bytes) = (Vec::new(), None, 0usize);
    for transfer in transfers {
        let strategy = transfer.strategy(queue, waiting);
        let mut label = transfer.label(strategy.route(), queue);
        label.iter_mut().for_each(|label| label.span.blocking = is_blocking);
        let route = if let Strategy::Queued(route) = strategy {
            queued.push((transfer, route, label));
            route
        } else {
            transfer.stage(strategy, label, &mut job)?
        };
        first_route.get_or_insert(route);
        bytes = bytes.saturating_add(transfer.copy.device_bytes());
    }

    let uses: Vec<_> = transfers.iter().flat_map(Transfer::uses).copied().collect();
    let (is_staged, has_queued) = (job.has_copies(), !queued.is_empty());
    let after = (is_staged && follow_queue).then(|| queue.fence_after(&uses)).transpose()?;
    let queue_all = || {
        queue.submit(&uses, |_, stream| {
            queued.drain(..).try_for_each(|(transfer, route, label)| {
                let _timer = label.map(|label| label.time_stream(stream));
                // SAFETY: the caller's promise.
                unsafe { enqueue(queue, &transfer.copy, route, transfer.urgency) }
            })
        })
    };
    let until = (!is_staged || has_queued).then(queue_all).transpose()?;
    let report = CopyReport::new(first_route.unwrap_or(Route::Pinned), bytes, Refusals::default());
    let fence = until.clone().filter(|_| !is_staged);
    let until = until.filter(|_| !is_blocking);
    // SAFETY: the caller's promise, and `after` follows the tracked work.
    Ok(Submitted { job: unsafe { job.submit(after, until) }, fence, report })
}
