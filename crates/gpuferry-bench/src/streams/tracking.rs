//! A 4 KiB copy and its wait, with ordering tracked, against the bare driver.

use anyhow::Result;
use gpuferry_report::Bound;

use crate::copy_buffers::{Contender, CopyBuffers};
use crate::direction::Direction;
use crate::measure::{contest, ratio};
use crate::section::Section;

const BYTES: usize = 4 << 10;
/// GpuferryMemory, and then the baselines, which need a GPU.
const CONTENDERS: [Contender; 5] =
    [Contender::Pageable, Contender::Pinned, Contender::Scoped, Contender::Plain, Contender::Link];
/// Positions in `CONTENDERS`.
const RIVALS: [(usize, usize); 3] = [(0, 3), (1, 4), (2, 4)];

pub(super) fn run(section: &mut Section<'_>) -> Result<()> {
    let on_gpu = section.on_gpu();
    let contenders = &CONTENDERS[..if on_gpu { CONTENDERS.len() } else { RIVALS.len() }];
    let (mut buffers, mut rows) = (CopyBuffers::new(section.device, BYTES)?, Vec::new());
    for direction in [Direction::Up, Direction::Down] {
        buffers.prepare(direction)?;
        let timings = contest(contenders, section.rounds(101, 1001), |contender| {
            buffers.run(contender, direction, BYTES)
        })?;
        for (ours, theirs) in RIVALS.into_iter().filter(|&(_, theirs)| theirs < timings.len()) {
            let name = format!(
                "{}/4KiB: {} / {}, time",
                direction.name(),
                CONTENDERS[ours].name(on_gpu),
                CONTENDERS[theirs].name(on_gpu)
            );
            section.aim(
                name,
                ratio(timings[ours].median, timings[theirs].median),
                Bound::AtMost(1.15),
            );
        }
        rows.extend(
            contenders
                .iter()
                .map(|contender| format!("{}/{}", direction.name(), contender.name(on_gpu)))
                .zip(timings),
        );
    }
    section.tabulate("4 KiB copy and wait", "4KiB", rows);
    Ok(())
}
