//! A suite's part of the report, for suites whose figures are times.

use std::time::Duration;

use gpuferry::{Device, DeviceKind};
use gpuferry_report::{Bound, Measurement, Report, Target, milliseconds};

use crate::measure::Timing;

pub(super) struct Section<'a> {
    pub(super) report: &'a mut Report,
    pub(super) device: &'a Device,
    pub(super) quick: bool,
    suite: &'static str,
    targets: Vec<Target>,
}

impl<'a> Section<'a> {
    pub(super) fn new(
        report: &'a mut Report,
        device: &'a Device,
        suite: &'static str,
        quick: bool,
    ) -> Self {
        Self { report, device, quick, suite, targets: Vec::new() }
    }

    pub(super) fn on_gpu(&self) -> bool {
        self.device.info().kind == DeviceKind::Cuda
    }

    pub(super) fn rounds(&self, quick: usize, full: usize) -> usize {
        if self.quick || !self.on_gpu() { quick } else { full }
    }

    pub(super) fn aim(&mut self, name: impl Into<String>, value: f64, bound: Bound) {
        self.targets.push(Target::new(name, value, bound));
    }

    /// A result named `SUITE/NAME`, in ms.
    pub(super) fn result(&self, name: &str, timing: &Timing) -> Measurement {
        let result =
            timing.result(format!("{}/{name}", self.suite), milliseconds(timing.median), "ms");
        result.with("worst_ms", milliseconds(timing.worst))
    }

    /// Reports timings as a table, and as results named `SUITE/GROUP/ROW`.
    pub(super) fn tabulate(
        &mut self,
        title: &str,
        group: &str,
        rows: impl IntoIterator<Item = (String, Timing)>,
    ) {
        let mut lines = Vec::new();
        for (name, timing @ Timing { median, first, worst, check, .. }) in rows {
            self.report.results.push(self.result(&format!("{group}/{name}"), &timing));
            let show = |time: Duration| format!("{:.4}", milliseconds(time));
            lines.push(vec![
                name,
                timing.show(show(median)),
                show(worst),
                show(first),
                check.to_string(),
            ]);
        }
        self.report.table(&[title, "ms", "worst ms", "first call ms", "bytes"], lines);
    }

    /// Adds the aims, which are for a GPU.
    pub(super) fn finish(self) {
        if self.on_gpu() && !self.targets.is_empty() {
            self.report.targets(self.targets);
        }
    }
}
