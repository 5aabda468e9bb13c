//! Copies into new `DeviceArray`s, in row-major order and native byte order.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpuferry::Batch;
use numpy::PyArrayDescrMethods;
use pyo3::prelude::*;

use crate::array::{DeviceArray, Storage};
use crate::error::Result;
use crate::job::{self, Job};
use crate::operand::{Operand, buffers_of, elements_of, native_dtype_of};
use crate::stream::Stream;

/// The new arrays, and what `launch` makes of the batch that fills them. That runs without the
/// interpreter's lock, which is given up only once, as getting it back may take milliseconds.
///
/// # Safety
/// The sources stay valid until the batch has ended, and nobody reads the new arrays before that.
unsafe fn copy_to_new<R: Send>(
    py: Python<'_>,
    stream: &Stream,
    sources: &[Operand<'_>],
    launch: impl FnOnce(Batch<'_>) -> Result<R> + Send,
) -> Result<(R, Vec<DeviceArray>)> {
    let mut dtypes = sources.iter().map(native_dtype_of).collect::<Result<Vec<_>>>()?;
    let (mut elements, inner) = (Vec::with_capacity(sources.len()), stream.inner()?);
    for source in sources {
        elements.push(elements_of(source)?.into_owned());
    }
    // Those of one type lie together, since PyTorch can't save a storage that holds several.
    let mut order = Vec::new();
    if !dtypes.is_sorted_by_key(PyArrayDescrMethods::num) {
        order.extend(0..sources.len());
        order.sort_by_key(|&index| dtypes[index].num());
        (elements, dtypes) =
            order.iter().map(|&at| (elements[at].clone(), dtypes[at].clone())).unzip();
    }
    let (places, launched) = py.detach(|| {
        let mut batch = inner.batch();
        // SAFETY: the caller's promise.
        let places = unsafe { batch.copy_to_new(&elements) }?;
        launch(batch).map(|launched| (places, launched))
    })?;
    let mut storages = BTreeMap::new();
    let arrays = places.into_iter().zip(elements.iter().zip(dtypes));
    let arrays = arrays.map(|((buffer, offset), (like, dtype))| {
        let storage = storages.entry(Arc::as_ptr(&buffer));
        let storage = storage.or_insert_with(|| Storage::new(inner.device(), buffer));
        DeviceArray::new(&stream.device, storage.clone(), offset, like, dtype)
    });
    if order.is_empty() {
        return Ok((launched, arrays.collect()));
    }
    let mut numbered: Vec<_> = order.into_iter().zip(arrays).collect();
    numbered.sort_by_cached_key(|&(index, _)| index);
    Ok((launched, numbered.into_iter().map(|(_, array)| array).collect()))
}

/// Uploads NumPy arrays, without waiting for the stream. Many small ones share their allocations.
#[pyfunction]
pub(crate) fn upload(
    py: Python<'_>,
    stream: &Stream,
    sources: Vec<Operand<'_>>,
) -> Result<Vec<DeviceArray>> {
    // SAFETY: the sources are referenced for the call, and the arrays are returned once it is over.
    unsafe { copy_to_new(py, stream, &sources, job::run) }.map(|((), arrays)| arrays)
}

/// The same, but it returns at once. The package hands the arrays out only after the job.
#[pyfunction]
pub(crate) fn start_upload<'py>(
    py: Python<'py>,
    stream: &Stream,
    sources: Vec<Operand<'py>>,
) -> Result<(Job, Vec<DeviceArray>)> {
    let (device, operands) = (stream.device.clone_ref(py), (&sources).into_pyobject(py)?.unbind());
    // SAFETY: the job references the sources.
    unsafe { copy_to_new(py, stream, &sources, |batch| Job::start(batch, device, operands)) }
}

/// A copy of a `DeviceArray` or a `View`, after the stream's earlier work.
#[pyfunction]
pub(crate) fn duplicate(stream: &Stream, source: Operand<'_>) -> Result<DeviceArray> {
    stream.catch_up(source.py())?;
    Ok(upload(source.py(), stream, vec![source])?.swap_remove(0))
}

/// Queues such copies, and returns at once. The caller uses them only in the order of the stream, and
/// keeps the sources alive as for `queue_copy`.
#[pyfunction]
pub(crate) fn queue_duplicates(
    py: Python<'_>,
    stream: &Stream,
    sources: Vec<Operand<'_>>,
) -> Result<Vec<DeviceArray>> {
    let read = buffers_of(&sources)?;
    // SAFETY: the caller's promise.
    let queued = unsafe { copy_to_new(py, stream, &sources, |batch| Ok(batch.queue(&read)?)) };
    queued.map(|((), arrays)| arrays)
}
