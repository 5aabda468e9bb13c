//! `GPUFERRY_TRACE`: records every device from its opening, and writes the file at the process's exit.

use std::collections::{BTreeMap, VecDeque};
use std::io::Write;
use std::path::PathBuf;
use std::sync::OnceLock;

use parking_lot::Mutex;

use super::Device;
use crate::backend::callback;
use crate::error::{Error, Result};
use crate::host::output_file::check_writable;
use crate::host::process::{ProcessId, at_exit, program_name};
use crate::trace::{Recording, Report, Trace, VARIABLE, path_from_env};

/// A program may open any number of devices.
const MOST_CLOSED: usize = 8;

static FILE: OnceLock<Result<Option<TraceFile>>> = OnceLock::new();

struct TraceFile {
    path: PathBuf,
    process: ProcessId,
    traces: Mutex<Traces>,
}

#[derive(Default)]
struct Traces {
    opened: usize,
    running: BTreeMap<usize, Recording>,
    closed: VecDeque<Trace>,
}

/// A device's part in the file. Dropping it ends the recording, which would keep the device alive.
pub(super) struct Entry(&'static TraceFile, usize);

/// `None` unless the variable is set.
pub(super) fn add_device(device: &Device) -> Result<Option<Entry>> {
    let file = FILE.get_or_init(TraceFile::from_env).as_ref().map_err(Error::clone)?;
    let Some(file) = file.as_ref().filter(|file| file.process.is_current()) else {
        return Ok(None);
    };
    let recording = device.start_trace(program_name())?;
    // Handlers run in reverse, and each driver's own is in place once its device is open.
    at_exit(write_at_exit);
    let traces = &mut *file.traces.lock();
    traces.opened += 1;
    traces.running.insert(traces.opened, recording);
    Ok(Some(Entry(file, traces.opened)))
}

impl TraceFile {
    fn from_env() -> Result<Option<Self>> {
        let Some(name) = path_from_env()? else { return Ok(None) };
        // The program may change its folder, and should learn of a bad path now rather than at its end.
        let checked = std::path::absolute(&name).and_then(|at| check_writable(&at).map(|()| at));
        let path = checked.map_err(|error| {
            let remedy = if error.raw_os_error().is_some() { "; name another file" } else { "" };
            Error::invalid(VARIABLE, format!("can't write {}: {error}{remedy}", name.display()))
        })?;
        Ok(Some(Self { path, process: ProcessId::default(), traces: Mutex::default() }))
    }

    fn write(&self) -> Result<()> {
        let Traces { opened, running, closed } = std::mem::take(&mut *self.traces.lock());
        if opened == 0 {
            return Ok(());
        }
        let running = running.values().map(Recording::snapshot).collect::<Result<Vec<_>>>()?;
        Report::from_iter(closed.into_iter().chain(running).filter(has_spans)).save(&self.path)
    }
}

fn has_spans(trace: &Trace) -> bool {
    !trace.spans.is_empty()
}

extern "C" fn write_at_exit() {
    if let Some(Ok(Some(file))) = FILE.get()
        && file.process.is_current()
        && let Ok(Err(error)) = callback::contain(|| file.write())
    {
        let _ = writeln!(std::io::stderr(), "gpuferry: no trace was saved: {error}");
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let Self(file, number) = *self;
        callback::release(move || {
            let Some(mut traces) = file.process.is_current().then(|| file.traces.lock()) else {
                return;
            };
            let recording = traces.running.remove(&number);
            let trace = recording.as_ref().and_then(|recording| recording.snapshot().ok());
            traces.closed.extend(trace.filter(has_spans));
            if traces.closed.len() > MOST_CLOSED {
                traces.closed.pop_front();
            }
            // The recording may be the device's last owner, whose drop may wait or panic.
            drop(traces);
        });
    }
}
