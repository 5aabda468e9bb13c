//! Queuing many copies into parts of one buffer, while none of them can run.

use std::time::Duration;

use anyhow::Result;
use gpuferry_report::Bound;

use super::spin::Spin;
use crate::measure::{Sample, contest, ratio, timed};
use crate::section::Section;

/// A GPU's stream holds about a thousand operations, and after that the host waits.
const MOST: usize = 400;

pub(super) fn run(section: &mut Section<'_>) -> Result<()> {
    let (device, counts) = (section.device, [MOST / 10, MOST]);
    let (stream, mut spin) = (device.stream()?, Spin::new(device, 1, Duration::from_millis(20))?);
    let mut rng = fastrand::Rng::with_seed(0);
    let timings = contest(&counts, section.rounds(1, 21), |count| {
        let values: Vec<u32> = (0..count).map(|_| rng.u32(..)).collect();
        let (source, mut destination) = (stream.upload(&values)?, device.zeros::<u32>(count)?);
        spin.launch(&stream)?;
        let ((), time) = timed(|| {
            for at in 0..count {
                stream.queue_copy(source.slice(at..=at)?, destination.slice_mut(at..=at)?)?;
            }
            anyhow::Ok(())
        })?;
        Ok(Sample { time, right: stream.download(&destination)? == values })
    })?;
    let growth = ratio(timings[1].median, timings[0].median);
    section.aim("ten times the pending copies, time", growth, Bound::AtMost(12.0));
    let names = counts.map(|count| count.to_string());
    section.tabulate("queuing copies of one buffer", "pending", names.into_iter().zip(timings));
    Ok(())
}
