//! `gpuferry bench overlap`: how close a pipeline comes to the floor of its work.

mod sweep;

use anyhow::Result;
use gpuferry::Device;
use gpuferry::trace::MemoryKind::{self, Ordinary, Pinned};

use super::job::Job;
use super::sheet::Sheet;
use super::{GIB, MIB, size_name};
use crate::measure::{Sample, Timing, contest, ratio, traced};
use crate::progress;
use crate::report::{Bound, Report};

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
    let mut sheet = Sheet::new(report, device, "overlap", quick);
    let bytes = match (sheet.on_gpu(), quick) {
        (true, false) => GIB,
        (true, true) | (false, false) => 64 * MIB,
        (false, true) => 8 * MIB,
    };
    let (bar, mut job) = (progress::steps(3).with_message("overlap"), Job::new(device, bytes)?);
    let steps = job.steps_of_an_upload(bytes)?;
    for (uploads, contenders) in [(4, &CONTENDERS[..6]), (1, &CONTENDERS[..])] {
        job.churn.steps = uploads * steps;
        let timings = contest(contenders, sheet.rounds(3, 11), |contender| {
            contender.run(&mut job, device, bytes)
        })?;
        let group = format!("{uploads}x");
        // The aims are for the full size.
        if !quick {
            aim(&mut sheet, &group, &timings);
        }
        let title = format!("{}, kernel of {uploads} × the upload", size_name(bytes));
        sheet.tabulate(
            &title,
            &group,
            contenders.iter().map(|contender| contender.name()).zip(timings),
        );
        for contender in
            [Contender::Serial, Contender::Pipeline(Pinned), Contender::Pipeline(Ordinary)]
        {
            let name = format!("overlap/{group}/{}", contender.name());
            sheet.report.trace(device, &name, || contender.run(&mut job, device, bytes))?;
        }
        bar.inc(1);
    }
    sweep::run(&mut sheet, &mut job, bytes)?;
    sheet.finish();
    Ok(())
}

fn aim(sheet: &mut Sheet<'_>, group: &str, timings: &[Timing]) {
    let time = |wanted| {
        timings[CONTENDERS.iter().position(|&each| each == wanted).expect("all are listed")].median
    };
    let (kernel, serial) = (time(Contender::Kernel), time(Contender::Serial));
    for memory in MEMORIES {
        let (ours, name) = (time(Contender::Pipeline(memory)), Contender::Pipeline(memory).name());
        if timings.len() < CONTENDERS.len() {
            sheet.aim(
                format!("{group}: {name} / kernel, time"),
                ratio(ours, kernel),
                Bound::AtMost(1.05),
            );
            continue;
        }
        if memory == Pinned {
            let floor = kernel.max(time(Contender::BothWays));
            sheet.aim(
                format!("{group}: {name} / floor, time"),
                ratio(ours, floor),
                Bound::AtMost(1.1),
            );
        }
        sheet.aim(
            format!("{group}: serial / {name}, time"),
            ratio(serial, ours),
            Bound::AtLeast(1.5),
        );
        let traced = time(Contender::Traced(memory));
        sheet.aim(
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

    fn run(self, job: &mut Job, device: &Device, bytes: usize) -> Result<Sample> {
        match self {
            Self::Upload => job.sample(Pinned, bytes, |run| run.upload_alone()),
            Self::Kernel => job.sample(Pinned, bytes, |run| run.kernel_alone()),
            Self::BothWays => job.sample(Pinned, bytes, |run| run.both_ways()),
            Self::Serial => job.sample(Pinned, bytes, |run| run.serial()),
            Self::Pipeline(memory) => job.sample(memory, bytes, |run| run.pipeline()),
            Self::Traced(memory) => {
                Ok(traced(device, "", || Self::Pipeline(memory).run(job, device, bytes))?.0)
            }
        }
    }
}
