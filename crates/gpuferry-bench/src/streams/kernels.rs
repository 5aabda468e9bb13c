//! A small kernel behind a long one that has many more blocks than the GPU holds.

use std::time::Duration;

use anyhow::Result;
use gpuferry::Priority;
use gpuferry_report::Bound;

use super::spin::Spin;
use crate::measure::{Sample, contest, ratio, timed};
use crate::section::Section;

/// An H100 holds 264 of these blocks, so the long kernel takes about 20 ms there.
const BLOCKS: u32 = 100_000;
const BLOCK_TIME: Duration = Duration::from_micros(50);

pub(super) fn run(section: &mut Section<'_>) -> Result<()> {
    let device = section.device;
    if device.info().priority_range.is_none() {
        return Ok(());
    }
    let stream = |priority| device.stream_builder().priority(priority).build();
    let (busy, low, high) =
        (stream(Priority::Low)?, stream(Priority::Low)?, stream(Priority::High)?);
    let (mut long, mut small) =
        (Spin::new(device, BLOCKS, BLOCK_TIME)?, Spin::new(device, 1, Duration::ZERO)?);

    let timings = contest(&[&low, &high], section.rounds(5, 21), |stream| {
        long.launch(&busy)?;
        let ((), time) = timed(|| small.launch(stream).and_then(|()| Ok(stream.synchronize()?)))?;
        Ok(Sample { time, right: small.has_run(stream)? & long.has_run(&busy)? })
    })?;
    section.aim(
        "small kernel: low / high priority, time",
        ratio(timings[0].median, timings[1].median),
        Bound::AtLeast(50.0),
    );
    let names = ["low", "high"].map(String::from);
    section.tabulate("small kernel behind a long one", "kernel", names.into_iter().zip(timings));
    Ok(())
}
