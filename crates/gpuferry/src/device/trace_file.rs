//! `GPUFERRY_TRACE`: records every device from its opening, and writes the file at the process's exit.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::OnceLock;

use parking_lot::Mutex;

use super::Device;
use crate::backend::callback;
use crate::error::{Error, Result};
use crate::host::process::{ProcessId, at_exit};
use crate::trace::{Recording, Report, Trace};

const VARIABLE: &str = "GPUFERRY_TRACE";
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
    let program = std::env::args_os().next().map(PathBuf::from).unwrap_or_default();
    let recording =
        device.start_trace(program.file_name().unwrap_or_default().to_string_lossy())?;
    // Handlers run in reverse, and each driver's own is in place once its device is open.
    at_exit(write_at_exit);
    let traces = &mut *file.traces.lock();
    traces.opened += 1;
    traces.running.insert(traces.opened, recording);
    Ok(Some(Entry(file, traces.opened)))
}

impl TraceFile {
    fn from_env() -> Result<Option<Self>> {
        let Some(name) = std::env::var_os(VARIABLE).filter(|name| !name.is_empty() && name != "0")
        else {
            return Ok(None);
        };
        if name == "1" {
            return Err(Error::invalid(
                VARIABLE,
                "it is no switch; name a file, such as trace.json",
            ));
        }
        let process = std::process::id();
        let name = name
            .to_str()
            .map_or(name.clone(), |text| text.replace("%p", &process.to_string()).into());
        // The program may change its folder, and should learn of a bad path now rather than at its end.
        let checked = std::path::absolute(&name)
            .and_then(|path| File::options().append(true).create(true).open(&path).map(|_| path));
        let path = checked.map_err(|error| {
            let name = name.display();
            Error::invalid(
                VARIABLE,
                format!("can't write {name} ({error}); name a file in a folder that exists"),
            )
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
