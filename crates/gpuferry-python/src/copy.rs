//! Copies between arrays that exist. The package has checked that each destination may be written,
//! and has put its owner's work before that of the stream.

use gpuferry::Batch;
use pyo3::prelude::*;

use crate::error::{Result, at_index, bad_argument};
use crate::job::{self, Job};
use crate::operand::{Operand, buffers_of, elements_of};
use crate::stream::Stream;

/// # Safety
/// The arrays' memory stays valid until the batch has ended.
unsafe fn batch_of<'a>(
    stream: &'a Stream,
    sources: &[Operand<'_>],
    destinations: &[Operand<'_>],
    are_fresh: bool,
) -> Result<Batch<'a>> {
    if sources.len() != destinations.len() {
        return Err(bad_argument("each source needs one destination".into()));
    }
    let mut batch = stream.inner()?.batch();
    for (index, (source, array)) in sources.iter().zip(destinations).enumerate() {
        let (source, destination) = (elements_of(source)?, elements_of(array)?);
        // SAFETY: the caller's promise, and the package's checks.
        unsafe { batch.copy(&source, &destination) }
            .map_err(|error| at_index(array.py(), error, index))?;
    }
    Ok(if are_fresh { batch.into_fresh_pages() } else { batch })
}

/// Copies after the stream's earlier work, and returns True when the bytes have arrived. With
/// `if_idle`, it returns False instead of waiting for a busy stream. `is_fresh` says that the
/// destination has just been allocated.
#[pyfunction]
#[pyo3(signature = (stream, source, destination, if_idle = false, is_fresh = false))]
pub(crate) fn copy(
    py: Python<'_>,
    stream: &Stream,
    source: Operand<'_>,
    destination: Operand<'_>,
    if_idle: bool,
    is_fresh: bool,
) -> Result<bool> {
    if !if_idle {
        stream.catch_up(py)?;
    } else if !stream.is_idle()? {
        return Ok(false);
    }
    let (sources, destinations) = ([source], [destination]);
    // SAFETY: both arrays are referenced for the call.
    let batch = unsafe { batch_of(stream, &sources, &destinations, is_fresh) }?;
    py.detach(|| job::run(batch)).map(|()| true)
}

/// The same for many, as one job.
#[pyfunction]
#[pyo3(signature = (stream, sources, destinations, are_fresh = false))]
pub(crate) fn copy_all(
    py: Python<'_>,
    stream: &Stream,
    sources: Vec<Operand<'_>>,
    destinations: Vec<Operand<'_>>,
    are_fresh: bool,
) -> Result<()> {
    stream.catch_up(py)?;
    // SAFETY: the arrays are referenced for the call.
    let batch = unsafe { batch_of(stream, &sources, &destinations, are_fresh) }?;
    py.detach(|| job::run(batch))
}

/// Like `copy_all`, but it returns at once. The job references `keep` too.
#[pyfunction]
#[pyo3(signature = (stream, sources, destinations, are_fresh = false, keep = None))]
pub(crate) fn start_copies<'py>(
    py: Python<'py>,
    stream: &Stream,
    sources: Vec<Operand<'py>>,
    destinations: Vec<Operand<'py>>,
    are_fresh: bool,
    keep: Option<Operand<'py>>,
) -> Result<Job> {
    // SAFETY: the job references the arrays. A view without an owner is the package's to keep valid.
    let batch = unsafe { batch_of(stream, &sources, &destinations, are_fresh) }?;
    let operands = (sources, destinations, keep).into_pyobject(py)?.into_any().unbind();
    let device = stream.device.clone_ref(py);
    py.detach(|| Job::start(batch, device, operands))
}

/// Queues a copy within the device. A `DeviceArray` outlasts it as a source. The caller sees to it
/// that any other array does, or is reused only by later work on this stream.
#[pyfunction]
pub(crate) fn queue_copy(
    py: Python<'_>,
    stream: &Stream,
    source: Operand<'_>,
    destination: Operand<'_>,
) -> Result<()> {
    let (sources, destinations) = ([source], [destination]);
    // SAFETY: the caller's promise.
    let batch = unsafe { batch_of(stream, &sources, &destinations, false) }?;
    let read = buffers_of(&sources)?;
    Ok(py.detach(|| batch.queue(&read))?)
}
