//! `gpuferry bench`.

mod bare;
mod copy;
mod course;

use anyhow::Result;
use gpuferry::{Device, DeviceSelector};

use crate::arguments::Suite;
use crate::report::Report;

pub fn run(
    device: &Device,
    selector: DeviceSelector,
    suite: Option<Suite>,
    quick: bool,
) -> Result<Report> {
    let mut report = Report::titled("Benchmarks", device);
    report.detail("quick", quick);
    match suite {
        None | Some(Suite::Copy) => copy::run(&mut report, device, selector, quick)?,
    }
    Ok(report)
}
