//! A 4 KiB copy and its wait, with ordering tracked, against the bare driver.

use anyhow::Result;

use crate::bench::course::{Contender, Course, Way};
use crate::bench::sheet::Sheet;
use crate::measure::{contest, ratio};
use crate::report::Bound;

const BYTES: usize = 4 << 10;
/// Ours, and then the baselines, which need a GPU.
const CONTENDERS: [Contender; 5] =
    [Contender::Ordinary, Contender::Pinned, Contender::Scoped, Contender::Plain, Contender::Link];
/// Positions in `CONTENDERS`.
const RIVALS: [(usize, usize); 3] = [(0, 3), (1, 4), (2, 4)];

pub(super) fn run(sheet: &mut Sheet<'_>) -> Result<()> {
    let on_gpu = sheet.on_gpu();
    let contenders = &CONTENDERS[..if on_gpu { CONTENDERS.len() } else { RIVALS.len() }];
    let (mut course, mut rows) = (Course::new(sheet.device, BYTES)?, Vec::new());
    for way in [Way::Up, Way::Down] {
        course.prepare(way)?;
        let timings = contest(contenders, sheet.rounds(101, 1001), |contender| {
            course.run(contender, way, BYTES)
        })?;
        for (ours, theirs) in RIVALS.into_iter().filter(|&(_, theirs)| theirs < timings.len()) {
            let name = format!(
                "{}/4KiB: {} / {}, time",
                way.name(),
                CONTENDERS[ours].name(on_gpu),
                CONTENDERS[theirs].name(on_gpu)
            );
            sheet.aim(
                name,
                ratio(timings[ours].median, timings[theirs].median),
                Bound::AtMost(1.15),
            );
        }
        rows.extend(
            contenders
                .iter()
                .map(|contender| format!("{}/{}", way.name(), contender.name(on_gpu)))
                .zip(timings),
        );
    }
    sheet.tabulate("4 KiB copy and wait", "4KiB", rows);
    Ok(())
}
