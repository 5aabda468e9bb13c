//! The benchmarks behind `gpuferry bench` and `gpuferry vecadd`.

mod copier;
mod copy;
mod copy_buffers;
mod direction;
mod driver;
mod idle;
mod measure;
mod overlap;
mod section;
mod shape;
mod shaped;
mod sizes;
mod streams;
pub mod vecadd;
mod verdicts;
mod workload;

use anyhow::Result;
use clap::ValueEnum;
use gpuferry::{Device, DeviceSelector};
use gpuferry_report::Report;

/// A group of benchmarks.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Suite {
    /// Plain copies of every size, from pageable and pinned memory
    Copy,
    /// Rows of every width, a crop of a volume, and a transposed matrix
    Pitched,
    /// Thousands of scattered pieces
    Gather,
    /// Priorities, urgent copies, the cost of ordering, and drops beside a long kernel
    Streams,
    /// A pipeline against the floor of its work, its chunk sizes, and the cost of tracing
    Overlap,
    /// Programs with one fault each: their verdicts, and what the advice gains
    Verdicts,
}

/// Runs one suite, or all. `selector` opens the same device again with other settings.
pub fn run(
    device: &Device,
    selector: DeviceSelector,
    suite: Option<Suite>,
    quick: bool,
    is_traced: bool,
) -> Result<Report> {
    let mut report = Report::titled("Benchmarks", device);
    report.paragraph("Figures are medians; ± is half the distance between the quartiles.");
    report.detail("quick", quick);
    report.is_traced = is_traced;
    if matches!(suite, None | Some(Suite::Copy)) {
        copy::run(&mut report, device, selector, quick)?;
    }
    if matches!(suite, None | Some(Suite::Pitched)) {
        shaped::pitched(&mut report, device, quick)?;
    }
    if matches!(suite, None | Some(Suite::Gather)) {
        shaped::gather(&mut report, device, quick)?;
    }
    if matches!(suite, None | Some(Suite::Streams)) {
        streams::run(&mut report, device, quick)?;
    }
    if matches!(suite, None | Some(Suite::Overlap)) {
        overlap::run(&mut report, device, quick)?;
    }
    if matches!(suite, None | Some(Suite::Verdicts)) {
        verdicts::run(&mut report, device, selector, quick)?;
    }
    Ok(report)
}
