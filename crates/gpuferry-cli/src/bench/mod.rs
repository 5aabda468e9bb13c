//! `gpuferry bench`.

mod bare;
mod copy;
mod course;
mod streams;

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
) -> Result<Report> {
    let mut report = Report::titled("Benchmarks", device);
    report.detail("quick", quick);
    if matches!(suite, None | Some(Suite::Copy)) {
        copy::run(&mut report, device, selector, quick)?;
    }
    if matches!(suite, None | Some(Suite::Streams)) {
        streams::run(&mut report, device, quick)?;
    }
    Ok(report)
}
