//! Recordings and their traces.

use std::path::PathBuf;
use std::time::Duration;

use gpuferry::trace;
use pyo3::prelude::*;

use crate::device::Device;
use crate::error::Result;
use crate::event::wait_in_steps;
use crate::process::Local;

#[pyclass(frozen, module = "gpuferry._native")]
pub(crate) struct Recording(Local<trace::Recording>);

#[pyclass(frozen, module = "gpuferry._native")]
pub(crate) struct Trace(trace::Trace);

#[pymethods]
impl Recording {
    #[new]
    fn new(
        py: Python<'_>,
        device: &Device,
        name: String,
        max_spans: Option<usize>,
    ) -> Result<Self> {
        let device = device.inner()?;
        let recording = py.detach(|| device.start_trace(name))?;
        Ok(Self(Local::new(max_spans.into_iter().fold(recording, trace::Recording::max_spans))))
    }

    fn snapshot(&self, py: Python<'_>) -> Result<Trace> {
        let recording = self.0.get()?;
        Ok(Trace(py.detach(|| recording.snapshot())?))
    }

    fn synchronize(&self, py: Python<'_>) -> Result<()> {
        let recording = self.0.get()?;
        wait_in_steps(py, Duration::MAX, |step| recording.synchronize_timeout(step)).map(drop)
    }
}

#[derive(IntoPyObject)]
struct Verdict {
    cause: String,
    finding: String,
    advice: String,
    gain: f64,
    elapsed: f64,
    floor: f64,
    upload_share: f64,
    kernel_share: f64,
    download_share: f64,
    idle_share: f64,
    overlap: Option<f64>,
}

#[derive(IntoPyObject)]
struct Span<'a> {
    kind: String,
    name: &'a str,
    start: f64,
    end: f64,
    stream: Option<&'a str>,
    thread: Option<&'a str>,
    bytes: usize,
    route: Option<String>,
    memory: Option<String>,
    chunk: Option<usize>,
}

#[pymethods]
impl Trace {
    #[getter]
    fn dropped(&self) -> usize {
        self.0.dropped
    }

    fn verdict(&self) -> Verdict {
        let verdict = self.0.verdict();
        Verdict {
            cause: verdict.cause.to_string(),
            finding: verdict.finding,
            advice: verdict.advice,
            gain: verdict.gain,
            elapsed: verdict.elapsed.as_secs_f64(),
            floor: verdict.floor.as_secs_f64(),
            upload_share: verdict.upload_share,
            kernel_share: verdict.kernel_share,
            download_share: verdict.download_share,
            idle_share: verdict.idle_share,
            overlap: verdict.overlap,
        }
    }

    fn spans(&self) -> Vec<Span<'_>> {
        let spans = self.0.spans.iter().map(|span| Span {
            kind: span.kind.to_string(),
            name: &span.name,
            start: span.start.as_secs_f64(),
            end: span.end.as_secs_f64(),
            stream: span.stream.as_deref(),
            thread: span.thread.as_deref(),
            bytes: span.bytes,
            route: span.route.map(|route| route.to_string()),
            memory: span.memory.map(|memory| memory.to_string()),
            chunk: span.chunk,
        });
        spans.collect()
    }

    fn timeline(&self, width: usize, color: bool) -> String {
        self.0.timeline().width(width).color(color).to_string()
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> Result<()> {
        Ok(py.detach(|| self.0.save(path))?)
    }
}

/// Whether `GPUFERRY_TRACE` names one.
#[pyfunction]
pub(crate) fn has_trace_file() -> Result<bool> {
    Ok(gpuferry::trace::path_from_env()?.is_some())
}
