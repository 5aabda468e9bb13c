//! `gpuferry bench streams`: what one stream's work costs another's.

mod drops;
mod kernels;
mod spin;
mod tracking;
mod urgent;

use std::time::Duration;

use anyhow::Result;
use gpuferry::{Device, DeviceKind};

use crate::measure::{Timing, milliseconds};
use crate::progress;
use crate::report::{Bound, Measurement, Report, Target};

/// What the parts of the suite share.
struct Bench<'a> {
    report: &'a mut Report,
    device: &'a Device,
    quick: bool,
    targets: Vec<Target>,
}

type Part = fn(&mut Bench<'_>) -> Result<()>;

pub fn run(report: &mut Report, device: &Device, quick: bool) -> Result<()> {
    let parts: [(&str, Part); 4] = [
        ("kernels", kernels::run),
        ("urgent copies", urgent::run),
        ("ordering", tracking::run),
        ("drops", drops::run),
    ];
    let (mut bench, bar) =
        (Bench { report, device, quick, targets: Vec::new() }, progress::steps(parts.len()));
    for (name, part) in parts {
        bar.set_message(name);
        part(&mut bench)?;
        bar.inc(1);
    }
    if bench.on_gpu() {
        bench.report.targets(bench.targets);
    }
    Ok(())
}

impl Bench<'_> {
    fn on_gpu(&self) -> bool {
        self.device.info().kind == DeviceKind::Cuda
    }

    fn rounds(&self, quick: usize, full: usize) -> usize {
        if self.quick || !self.on_gpu() { quick } else { full }
    }

    fn aim(&mut self, name: impl Into<String>, value: f64, bound: Bound) {
        self.targets.push(Target::new(name, value, bound));
    }

    /// Reports timings as a table, and as results named `streams/GROUP/ROW`.
    fn tabulate(
        &mut self,
        title: &str,
        group: &str,
        rows: impl IntoIterator<Item = (String, Timing)>,
    ) {
        let mut lines = Vec::new();
        for (name, Timing { median, first, worst, check }) in rows {
            let result = Measurement::new(
                format!("streams/{group}/{name}"),
                milliseconds(median),
                "ms",
                check,
            );
            self.report.results.push(
                result
                    .with("first_call_ms", milliseconds(first))
                    .with("worst_ms", milliseconds(worst)),
            );
            let show = |time: Duration| format!("{:.4}", milliseconds(time));
            lines.push(vec![name, show(median), show(worst), show(first), check.to_string()]);
        }
        self.report.table(&[title, "ms", "worst ms", "first call ms", "bytes"], lines);
    }
}
