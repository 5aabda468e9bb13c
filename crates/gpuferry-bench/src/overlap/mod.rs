//! `gpuferry bench overlap`: how close a pipeline comes to the floor of its work.

mod sweep;

use anyhow::Result;
use gpuferry::Device;
use gpuferry::trace::MemoryKind::{self, Ordinary, Pinned};
use gpuferry_report::{Bound, Report, progress};

use super::section::Section;
use super::workload::Workload;
use crate::measure::{Sample, Timing, add_trace, contest, ratio, traced};
use crate::sizes::{GIB, MIB, size_name};

#[derive(Clone, Copy, PartialEq)]
enum Contender {
    Upload,
    Kernel,
    BothWays,
    Serial,
    Pipeline(MemoryKind),
    Traced(MemoryKind),
}

const MEMORIES: [MemoryKind; 2] = [Pinned, Ordinary];
/// The last two are left out beside the long kernel.
const CONTENDERS: [Contender; 8] = [
    Contender::Upload,
    Contender::Kernel,
    Contender::BothWays,
    Contender::Serial,
    Contender::Pipeline(Pinned),
    Contender::Pipeline(Ordinary),
    Contender::Traced(Pinned),
    Contender::Traced(Ordinary),
];

pub fn run(report: &mut Report, device: &Device, quick: bool) -> Result<()> {
    let mut section = Section::new(report, device, "overlap", quick);
    let bytes = match (section.on_gpu(), quick) {
        (true, false) => GIB,
        (true, true) | (false, false) => 64 * MIB,
        (false, true) => 8 * MIB,
    };
    let (bar, mut workload) =
        (progress::steps(3).with_message("overlap"), Workload::new(device, bytes)?);
    let steps = workload.steps_of_an_upload(bytes)?;
    for (uploads, contenders) in [(4, &CONTENDERS[..6]), (1, &CONTENDERS[..])] {
        workload.churn.steps = uploads * steps;
        let timings = contest(contenders, section.rounds(3, 11), |contender| {
            contender.run(&mut workload, device, bytes)
        })?;
        let group = format!("{uploads}x");
        // The aims are for the full size.
        if !quick {
            aim(&mut section, &group, &timings);
        }
        let title = format!("{}, kernel of {uploads} × the upload", size_name(bytes));
        section.tabulate(
            &title,
            &group,
            contenders.iter().map(|contender| contender.name()).zip(timings),
        );
        for contender in
            [Contender::Serial, Contender::Pipeline(Pinned), Contender::Pipeline(Ordinary)]
        {
            let name = format!("overlap/{group}/{}", contender.name());
            add_trace(section.report, device, &name, || {
                contender.run(&mut workload, device, bytes)
            })?;
        }
        bar.inc(1);
    }
    sweep::run(&mut section, &mut workload, bytes)?;
    section.finish();
    Ok(())
}

fn aim(section: &mut Section<'_>, group: &str, timings: &[Timing]) {
    let time = |wanted| {
        timings[CONTENDERS.iter().position(|&each| each == wanted).expect("all are listed")].median
    };
    let (kernel, serial) = (time(Contender::Kernel), time(Contender::Serial));
    for memory in MEMORIES {
        let (ours, name) = (time(Contender::Pipeline(memory)), Contender::Pipeline(memory).name());
        if timings.len() < CONTENDERS.len() {
            section.aim(
                format!("{group}: {name} / kernel, time"),
                ratio(ours, kernel),
                Bound::AtMost(1.05),
            );
            continue;
        }
        if memory == Pinned {
            let floor = kernel.max(time(Contender::BothWays));
            section.aim(
                format!("{group}: {name} / floor, time"),
                ratio(ours, floor),
                Bound::AtMost(1.1),
            );
        }
        section.aim(
            format!("{group}: serial / {name}, time"),
            ratio(serial, ours),
            Bound::AtLeast(1.5),
        );
        let traced = time(Contender::Traced(memory));
        section.aim(
            format!("{group}: {name}, traced / not, time"),
            ratio(traced, ours),
            Bound::AtMost(1.05),
        );
    }
}

impl Contender {
    fn name(self) -> String {
        match self {
            Self::Upload => "upload".into(),
            Self::Kernel => "kernel".into(),
            Self::BothWays => "both-ways".into(),
            Self::Serial => "serial".into(),
            Self::Pipeline(memory) => format!("pipeline-{memory}"),
            Self::Traced(memory) => format!("traced-{memory}"),
        }
    }

    fn run(self, workload: &mut Workload, device: &Device, bytes: usize) -> Result<Sample> {
        match self {
            Self::Upload => workload.sample(Pinned, bytes, |run| run.upload_alone()),
            Self::Kernel => workload.sample(Pinned, bytes, |run| run.kernel_alone()),
            Self::BothWays => workload.sample(Pinned, bytes, |run| run.both_ways()),
            Self::Serial => workload.sample(Pinned, bytes, |run| run.serial()),
            Self::Pipeline(memory) => workload.sample(memory, bytes, |run| run.pipeline()),
            Self::Traced(memory) => {
                Ok(traced(device, "", || Self::Pipeline(memory).run(workload, device, bytes))?.0)
            }
        }
    }
}
