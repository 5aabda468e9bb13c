//! The default chunks against every number of chunks that is a power of two.

use anyhow::Result;
use gpuferry_report::{Bound, Check, milliseconds};

use super::MEMORIES;
use crate::measure::{contest, ratio};
use crate::section::Section;
use crate::sizes::{MIB, size_name};
use crate::workload::Workload;

const SIZES: [usize; 4] = [16 * MIB, 64 * MIB, 256 * MIB, 1024 * MIB];
const SMALLEST_CHUNK: usize = 256 << 10;
const MOST_CHUNKS: usize = 512;

pub(super) fn run(
    section: &mut Section<'_>,
    workload: &mut Workload,
    largest: usize,
) -> Result<()> {
    let (device, mut lines) = (section.device, Vec::new());
    let sizes = if section.quick { vec![largest.min(SIZES[0])] } else { SIZES.into() };
    for bytes in sizes.into_iter().filter(|&bytes| bytes <= largest) {
        let counts =
            (1..=MOST_CHUNKS.min(bytes / SMALLEST_CHUNK).ilog2()).map(|bits| Some(1 << bits));
        let contenders = Vec::from_iter([None].into_iter().chain(counts));
        let rounds = section.rounds(3, if bytes < 256 * MIB { 21 } else { 7 });
        for memory in MEMORIES {
            let mut chosen = 0;
            let timings = contest(&contenders, rounds, |count: Option<usize>| {
                workload.sample(memory, bytes, |run| match count {
                    Some(count) => run.in_chunks_of(bytes / count),
                    None => run.pipeline_on(device, |pipeline| pipeline).map(|(chunks, time)| {
                        chosen = chunks;
                        time
                    }),
                })
            })?;
            let label = format!("{}/{memory}", size_name(bytes));
            for (count, timing) in contenders.iter().zip(&timings) {
                let name = count.map_or("default".into(), |count| count.to_string());
                let result = section.result(&format!("chunks/{label}/{name}"), timing);
                section.report.results.push(result.with("chunks", count.unwrap_or(chosen)));
            }
            let swept = contenders.iter().flatten().zip(&timings[1..]);
            let (count, best) =
                swept.min_by_key(|(_, timing)| timing.median).expect("there are some");
            let over_best = ratio(timings[0].median, best.median);
            section.aim(
                format!("{label}: default / best chunks, time"),
                over_best,
                Bound::AtMost(1.1),
            );
            let check = Check::from(timings.iter().all(|timing| timing.check == Check::Right));
            let [default, best] = [&timings[0], best]
                .map(|timing| timing.show(format!("{:.3}", milliseconds(timing.median))));
            lines.push(vec![
                label,
                chosen.to_string(),
                default,
                count.to_string(),
                best,
                check.to_string(),
            ]);
        }
    }
    section.report.table(&["chunks", "default", "ms", "best", "ms", "bytes"], lines);
    Ok(())
}
