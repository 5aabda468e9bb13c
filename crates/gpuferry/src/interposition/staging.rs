//! Decides whether a program's copy is staged, and stages it.

use std::sync::LazyLock;
use std::sync::atomic::Ordering;

use super::contexts;
use super::tally::Reason;
use super::worth::{LEAST_FLAT, is_worth_staging, may_stage, possible_directions};
use crate::backend::cuda::{Memcpy, Memory, MemoryType, ProgramContext};
use crate::backend::{Access, Direction, HostKind, StreamHandle, StreamKind};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::host::pages;
use crate::layout::{Block, Side};
use crate::order::Urgency;
use crate::route::{CopyReport, RouteChoice};
use crate::trace::record::StreamTag;
use crate::transfer::{RawCopy, Transfer};

/// Counting them reads files.
static WORKERS: LazyLock<usize> = LazyLock::new(|| Device::builder().worker_count());

/// Does the copy after the stream's earlier work, and returns once its bytes have arrived, which is
/// more than any of the driver's calls promises for pageable memory. Otherwise the caller has the
/// driver do all of it. The legacy default stream is 1, and the per-thread one 2.
///
/// # Safety
/// As for the driver's call.
pub unsafe fn try_stage(memcpy: &Memcpy, stream: usize) -> Result<(), Reason> {
    // Asking the driver takes microseconds, so the numbers decide first.
    let is_worth = |direction| is_worth_staging(memcpy, direction, *WORKERS);
    if !may_stage(memcpy) {
        return Err(Reason::Small);
    } else if !possible_directions(memcpy).any(is_worth) {
        return Err(Reason::OneCore);
    }
    let (block, stream) =
        (memcpy.block().ok().flatten().ok_or(Reason::Invalid)?, StreamHandle(stream));
    let context = contexts::current().map_err(reason_for)?;
    // SAFETY: the caller's promise.
    unsafe { context.check_stream(stream) }.map_err(reason_for)?;
    let copy = match direction_and_memory(context, memcpy, &block)? {
        (_, HostKind::Pinned) => return Err(Reason::Pinned),
        (_, HostKind::Mixed) => return Err(Reason::PartlyRegistered),
        (direction, _) if !is_worth(direction) => return Err(Reason::Small),
        (direction, HostKind::Pageable) => RawCopy::of_block(direction, block),
    };
    if !pages::are_mapped(&copy.host_span()) {
        return Err(Reason::Invalid);
    }

    let attached = contexts::attach(context);
    let device = attached.device.as_ref().map_err(|error| reason_for(error.clone()))?;
    if attached.was_refused.load(Ordering::Relaxed) {
        return Err(Reason::StagingFailed);
    }
    // SAFETY: the caller's promise.
    let tag = unsafe { contexts::tag(device, stream) }.map_err(reason_for)?;
    // The driver takes a small upload in without waiting for the stream, which the program may rely on.
    let may_not_wait = copy.direction == Direction::Upload && copy.bytes() < LEAST_FLAT;
    let backend = &device.shared.backend;
    let is_idle =
        |stream| !backend.is_captured(stream) && backend.query_stream(stream).unwrap_or(false);
    let follows_legacy = matches!(tag.kind, StreamKind::Blocking | StreamKind::PerThread);
    if may_not_wait && !(is_idle(stream) && (!follows_legacy || is_idle(StreamHandle::LEGACY))) {
        return Err(Reason::Small);
    }
    // SAFETY: the caller's promise, and both sides are what `copy` takes them for.
    let report = unsafe { stage(device, copy, stream, &tag) }.map_err(reason_for)?;
    attached
        .was_refused
        .fetch_or(report.pinning_refused || report.threads_refused, Ordering::Relaxed);
    Ok(())
}

/// The same by either route, so that the bytes have arrived unless it fails. The stream may be null.
///
/// # Safety
/// As for `cuMemcpy3DAsync`.
pub unsafe fn copy(memcpy: &Memcpy, stream: usize) -> Result<()> {
    if memcpy.bytes() == 0 {
        return Ok(());
    }
    for (side, what) in memcpy.sides.iter().zip(["source", "destination"]) {
        if side.address == 0 {
            let problem = format!("it is a null pointer; pass {} bytes of memory", memcpy.bytes());
            return Err(Error::invalid(what, problem));
        }
    }
    memcpy.block()?;
    let (context, stream) =
        (contexts::current()?, StreamHandle(stream.max(StreamHandle::LEGACY.0)));
    // SAFETY: the caller's promise.
    unsafe {
        context.check_stream(stream)?;
        try_stage(memcpy, stream.0).or_else(|_| context.copy(memcpy, stream))
    }
}

/// Asks the driver which way a copy crosses the link, and what its host memory is.
pub(super) fn direction_and_memory(
    context: ProgramContext,
    memcpy: &Memcpy,
    block: &Block,
) -> Result<(Direction, HostKind), Reason> {
    let source = context.memory(block.span(Side::Source), Access::Read);
    let destination = context.memory(block.span(Side::Destination), Access::Write);
    let (direction, kind) = match (source, destination) {
        (Memory::Host(kind), Memory::Device) => (Direction::Upload, kind),
        (Memory::Device, Memory::Host(kind)) => (Direction::Download, kind),
        (Memory::Managed, _) | (_, Memory::Managed) => return Err(Reason::Managed),
        (Memory::OutOfBounds, _) | (_, Memory::OutOfBounds) => return Err(Reason::Invalid),
        (Memory::Host(_), Memory::Foreign) | (Memory::Foreign, Memory::Host(_)) => {
            return Err(Reason::Context);
        }
        _ if memcpy.sides.iter().all(|side| side.memory_type == MemoryType::Unified) => {
            return Err(Reason::NotOverLink);
        }
        _ => return Err(Reason::Invalid),
    };
    let agrees = possible_directions(memcpy).any(|possible| possible == direction);
    if agrees { Ok((direction, kind)) } else { Err(Reason::Invalid) }
}

fn reason_for(error: Error) -> Reason {
    match error {
        Error::Forked {} => Reason::Forked,
        Error::StreamCaptured {} => Reason::Capturing,
        Error::NoGpu { .. }
        | Error::InvalidArgument { .. }
        | Error::Unsupported { .. }
        | Error::WrongDevice { .. } => Reason::Context,
        _ => Reason::StagingFailed,
    }
}

/// # Safety
/// The stream is live, and both sides are valid. Only its earlier work may conflict with the copy.
unsafe fn stage(
    device: &Device,
    copy: RawCopy,
    stream: StreamHandle,
    tag: &StreamTag,
) -> Result<CopyReport> {
    let backend = &device.shared.backend;
    let waiting = tag.time_wait("earlier work");
    // Only real work makes a blocking stream wait for the legacy one, so one byte goes ahead. The
    // stream is the program's, so a failed wait is left for the driver's own call to report.
    if let Some(byte) = copy.one_byte().filter(|_| tag.kind != StreamKind::NonBlocking) {
        // SAFETY: it is a part of the copy. After an error, the same stream gets the whole copy.
        unsafe { backend.copy(copy.direction, &byte, stream) }?;
    }
    backend.synchronize_stream(stream)?;
    drop(waiting);

    let host = copy.host_span();
    let is_fresh = copy.direction == Direction::Download
        && copy.is_flat()
        && pages::is_fresh(host.start + host.len() / 2);
    let transfer =
        Transfer::untracked(copy, RouteChoice::Staged, Urgency::Bulk, device.resources(tag));
    let idle = device.shared.spare_queues.lease()?;
    if is_fresh {
        // Page faults would take most of the time, and every byte of these pages is about to be written.
        let start = std::ptr::with_exposed_provenance_mut::<u8>(host.start);
        // SAFETY: it is the copy's first byte, and earlier work has ended. Linux can rejoin the parts
        // that the advice makes of a mapping, as `mremap` needs, only if it was written to before.
        unsafe { start.write_volatile(0) };
        pages::advise_huge(start, host.len());
        return transfer.into_fresh_pages().run(&idle);
    }
    transfer.run(&idle)
}
