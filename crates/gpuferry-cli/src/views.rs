//! `--timeline`, `--trace` and `--report`, and `gpuferry report`.

use std::fs::File;
use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpuferry::trace::{self, Trace};
use gpuferry_report::Report;
use serde_json::{Value, json};

use crate::arguments::ViewArguments;
use crate::output::Output;

/// The files are made before the work, so that a bad path wastes none of it.
pub struct Views {
    wanted: bool,
    trace: Option<Output>,
    page: Option<Output>,
}

impl Views {
    pub fn new(arguments: &ViewArguments) -> Result<Self> {
        let create = |[flag, other_flag, other_ending]: [&str; 3], path: &Option<PathBuf>| {
            let Some(path) = path else { return Ok(None) };
            ensure!(
                path.extension().is_none_or(|ending| !ending.eq_ignore_ascii_case(other_ending)),
                "{flag} doesn't write .{other_ending} files; give {} another ending, or use {other_flag}",
                path.display()
            );
            Output::create(path).map(Some)
        };
        let (trace, page) = (
            create(["--trace", "--report", "html"], &arguments.trace)?,
            create(["--report", "--trace", "json"], &arguments.report)?,
        );
        Ok(Self { wanted: arguments.are_wanted(), trace, page })
    }

    pub fn are_wanted(&self) -> bool {
        self.wanted
    }

    /// Adds the report's traces to its JSON, and to its text as they suit `output`.
    pub fn show(&self, report: &mut Report, output: impl AsFd) {
        if !self.wanted {
            return;
        }
        let color = output.as_fd().is_terminal()
            && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let columns = rustix::termios::tcgetwinsize(output)
            .ok()
            .map(|size| size.ws_col)
            .filter(|&columns| columns > 0);
        let draw = |trace: &Trace| {
            let timeline = trace.timeline().color(color);
            columns.map_or(timeline, |columns| timeline.width(columns.into())).to_string()
        };
        let traces = &report.recorded.traces;
        let (texts, described) = (
            Vec::from_iter(traces.iter().map(draw)),
            Value::from_iter(traces.iter().map(describe)),
        );
        texts.iter().for_each(|text| report.paragraph(text));
        report.detail("traces", described);
    }

    pub fn save(self, recorded: &trace::Report) -> Result<()> {
        let save = |file: Option<Output>, render: fn(&trace::Report) -> String| {
            file.map_or(Ok(()), |mut file| {
                file.append(render(recorded).as_bytes()).and_then(|()| file.finish())
            })
        };
        save(self.trace, trace::Report::to_json).and(save(self.page, trace::Report::to_html))
    }
}

fn describe(trace: &Trace) -> Value {
    let link = &trace.machine.link;
    json!({
        "name": trace.name,
        "span_count": trace.spans.len(),
        "dropped": trace.dropped,
        "link": {
            "upload_gb_per_s": link.upload_rate() / 1e9,
            "download_gb_per_s": link.download_rate() / 1e9,
            "both_ways_gb_per_s": link.both_ways_rate() / 1e9,
        },
        "verdict": trace.verdict(),
    })
}

/// A saved trace as a report, whose device is the one that it was recorded on.
pub fn load(path: &Path) -> Result<Report> {
    let read = || anyhow::Ok(trace::Report::read_json(File::open(path)?)?);
    let mut report = Report::default();
    report.recorded = read().with_context(|| format!("can't show {}", path.display()))?;
    match report.recorded.traces.first().map(|trace| &trace.machine) {
        Some(machine) => {
            let device = json!({"kind": machine.device_kind, "name": machine.device_name, "workers": machine.workers, "copy_engines": machine.copy_engines});
            report.detail("device", device);
        }
        None => report.paragraph("No copy or kernel went through gpuferry."),
    }
    Ok(report)
}
