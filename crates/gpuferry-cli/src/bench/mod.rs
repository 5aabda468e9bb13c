//! `gpuferry bench`.

mod bare;
mod copy;
mod course;
mod idle;
mod job;
mod overlap;
mod remote;
mod shape;
mod shaped;
mod sheet;
mod streams;
mod verdicts;

use anyhow::Result;
use gpuferry::{Device, DeviceSelector};

use crate::arguments::Suite;
use crate::report::Report;

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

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

fn size_name(bytes: usize) -> String {
    match bytes {
        GIB.. => format!("{}GiB", bytes / GIB),
        MIB.. => format!("{}MiB", bytes / MIB),
        1024.. => format!("{}KiB", bytes >> 10),
        _ => format!("{bytes}B"),
    }
}
