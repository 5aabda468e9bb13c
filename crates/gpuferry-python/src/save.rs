//! Saves arrays in a file. The package has put their owners' work before that of their streams.

use std::collections::BTreeMap;
use std::path::PathBuf;

use gpuferry::Checkpoint;
use pyo3::prelude::*;

use crate::error::{Result, carrying_exceptions};
use crate::job::Job;
use crate::operand::{Operand, elements_of};
use crate::stream::Stream;
use crate::structure;

#[derive(FromPyObject)]
pub(crate) struct Contents<'py> {
    /// Each has its name, the format's name of its type, and a stream unless it is on the host.
    tensors: Vec<(String, String, Operand<'py>, Option<Bound<'py, Stream>>)>,
    metadata: BTreeMap<String, String>,
    /// None for a plain file, and otherwise a list of the root alone.
    structure: Option<[Bound<'py, PyAny>; 1]>,
}

/// A stream, the streams where later work on its arrays is likely to go, and those arrays.
/// Without the arrays, the call waits for their snapshot.
type Source<'py> = (Bound<'py, Stream>, Vec<Bound<'py, Stream>>, Option<Py<PyAny>>);

/// Calls `save` without the interpreter's lock. Ctrl-C ends it.
///
/// # Safety
/// As for `Checkpoint::add_raw`, once this call has returned.
unsafe fn with_checkpoint<R: Send>(
    py: Python<'_>,
    contents: Contents<'_>,
    save: impl FnOnce(Checkpoint<'_>) -> gpuferry::Result<R> + Send,
) -> Result<R> {
    let (Contents { tensors, metadata, structure }, mut arrays) = (contents, Vec::new());
    for (name, dtype, array, stream) in &tensors {
        let stream = stream.as_ref().map(|stream| stream.get().inner()).transpose()?;
        arrays.push((name, dtype, elements_of(array)?, stream));
    }
    let structure = structure.map(|[root]| structure::from_python(&root)).transpose()?;
    py.detach(|| {
        carrying_exceptions(|carry| {
            let mut checkpoint = Checkpoint::new();
            for (name, dtype, array, stream) in arrays {
                // SAFETY: the array is referenced for the call, and then the caller's promise holds.
                unsafe { checkpoint.add_raw(name, dtype, &array, stream) }?;
            }
            metadata.into_iter().for_each(|(key, value)| _ = checkpoint.metadata(key, value));
            structure.into_iter().for_each(|structure| _ = checkpoint.structure(structure));
            checkpoint
                .interruptible(|| Python::attach(|py| py.check_signals()).map_err(&mut *carry));
            save(checkpoint)
        })
    })
}

#[pyfunction]
pub(crate) fn save(py: Python<'_>, path: PathBuf, contents: Contents<'_>) -> Result<()> {
    // SAFETY: nothing is left running.
    unsafe { with_checkpoint(py, contents, |checkpoint| checkpoint.save(path)) }
}

/// Gives the save's job, and jobs that keep the device's arrays until their snapshots are taken.
///
/// It is one call, so that Ctrl-C can't leave a running save unprotected from later work.
#[pyfunction]
pub(crate) fn start_save<'py>(
    py: Python<'py>,
    path: PathBuf,
    contents: Contents<'py>,
    on_host: bool,
    sources: Vec<Source<'py>>,
) -> Result<(Job, Vec<Job>)> {
    // SAFETY: each stream is waited for below, or else later work follows it and a job keeps its arrays.
    let saving = unsafe {
        with_checkpoint(py, contents, |mut checkpoint| {
            checkpoint.snapshot_on_host(on_host);
            checkpoint.save_async(path)
        })
    };
    // A save that has failed may have queued copies too.
    let holders = Vec::from_iter(sources.into_iter().map(|source| protect(py, source)));
    let saving = saving?;
    Ok((
        Job::of_save(saving),
        holders.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?,
    ))
}

/// Keeps later work and the arrays' release behind what is on the stream now.
fn protect(py: Python<'_>, (source, later, arrays): Source<'_>) -> Result<Option<Job>> {
    let (stream, device) = (source.get().inner()?, source.get().device.clone_ref(py));
    let hold = |arrays| {
        let taken = stream.record()?;
        later.iter().try_for_each(|later| Result::Ok(later.get().inner()?.wait_event(&taken)?))?;
        py.detach(|| Job::start(stream.batch(), device, arrays))
    };
    match arrays.map(hold) {
        Some(Ok(holder)) => Ok(Some(holder)),
        _ => Ok(py.detach(|| stream.synchronize()).map(|()| None)?),
    }
}
