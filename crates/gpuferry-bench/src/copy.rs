//! `gpuferry bench copy`: which copies are timed, and what they are held against.

use anyhow::{Context, Result};
use gpuferry::trace::Curve;
use gpuferry::{Device, DeviceKind, DeviceSelector};
use gpuferry_report::progress::ProgressBar;
use gpuferry_report::{
    Bound, Check, Measurement, Report, Target, gigabytes_per_second, milliseconds, progress,
};

use super::copy_buffers::{Contender, CopyBuffers};
use super::direction::Direction;
use super::driver::DriverPinned;
use super::idle::idle_load;
use crate::measure::{Sample, Timing, add_trace, contest, ratio, timed};
use crate::sizes::{GIB, MIB, size_name};

const CONTENDERS: [Contender; 4] =
    [Contender::Pageable, Contender::Pinned, Contender::Plain, Contender::Link];
const WORKER_COUNTS: [usize; 3] = [2, 4, 8];

struct Bench<'a> {
    report: &'a mut Report,
    device: &'a Device,
    on_gpu: bool,
    quick: bool,
    targets: Vec<Target>,
    bar: ProgressBar,
}

/// The contenders' timings for one copy.
struct Row {
    label: String,
    direction: Direction,
    bytes: usize,
    timings: Vec<(Contender, Timing)>,
}

pub fn run(
    report: &mut Report,
    device: &Device,
    selector: DeviceSelector,
    quick: bool,
) -> Result<()> {
    let on_gpu = device.info().kind == DeviceKind::Cuda;
    let largest: usize = match (on_gpu, quick) {
        (true, false) => GIB,
        (true, true) => 64 * MIB,
        (false, true) => 16 * MIB,
        (false, false) => 256 * MIB,
    };
    let large = largest.min(256 * MIB);
    let sizes: Vec<usize> =
        (12..=largest.ilog2()).step_by(if quick { 2 } else { 1 }).map(|bits| 1 << bits).collect();
    let bar = progress::steps(2 * (sizes.len() + WORKER_COUNTS.len()) + 2);
    let mut bench = Bench { report, device, on_gpu, quick, targets: Vec::new(), bar };
    let mut buffers = CopyBuffers::new(device, largest)
        .context("can't set the benchmark up (--quick needs less memory)")?;

    let mut rows = Vec::new();
    for direction in [Direction::Up, Direction::Down] {
        for &bytes in &sizes {
            rows.push(bench.time(&mut buffers, direction, bytes, "", &CONTENDERS)?);
        }
        let name = format!("copy/{}/{}/ordinary", direction.name(), size_name(large));
        add_trace(bench.report, device, &name, || {
            buffers.run(Contender::Pageable, direction, large)
        })?;
    }
    bench.chart(&rows);
    rows.push(bench.time(
        &mut buffers,
        Direction::DownNew,
        large,
        "",
        &[Contender::Pageable, Contender::Plain],
    )?);
    bench.hold_against_targets(&rows);
    let staging = device.memory_stats().staging_pinned;
    let idle = idle_load();

    for workers in WORKER_COUNTS {
        let capped = Device::builder().workers(workers).open(selector)?;
        if capped.workers() == workers {
            buffers.switch_to(&capped)?;
            for direction in [Direction::Up, Direction::Down] {
                rows.push(bench.time(
                    &mut buffers,
                    direction,
                    large,
                    &format!("/{workers}-workers"),
                    &[Contender::Pageable, Contender::Link],
                )?);
            }
        }
    }
    bench.tabulate(&rows);
    bench.pinning(largest)?;
    bench.costs(staging, idle, rows.iter().all(Row::is_right).into());
    if on_gpu {
        bench.report.targets(bench.targets);
    }
    Ok(())
}

impl Bench<'_> {
    fn time(
        &self,
        buffers: &mut CopyBuffers,
        direction: Direction,
        bytes: usize,
        suffix: &str,
        contenders: &[Contender],
    ) -> Result<Row> {
        let label = format!("{}/{}{suffix}", direction.name(), size_name(bytes));
        self.bar.set_message(label.clone());
        let rounds = match (self.quick || !self.on_gpu, bytes / MIB) {
            (true, 0) => 21,
            (true, _) => 3,
            (false, 0) => 101,
            (false, 1..64) => 31,
            (false, 256) => 21,
            (false, _) => 7,
        };
        let contenders: Vec<_> = contenders
            .iter()
            .copied()
            .filter(|&contender| self.on_gpu || contender != Contender::Link)
            .collect();
        buffers.prepare(direction)?;
        // The first call then has to pin its slots, as a program's first copy does.
        self.device.trim()?;
        let timings =
            contest(&contenders, rounds, |contender| buffers.run(contender, direction, bytes))?;
        self.bar.inc(1);
        Ok(Row { label, direction, bytes, timings: contenders.into_iter().zip(timings).collect() })
    }

    fn chart(&mut self, rows: &[Row]) {
        for (direction, chart) in [(Direction::Up, "Upload"), (Direction::Down, "Download")] {
            for contender in CONTENDERS {
                let point = |row: &Row| {
                    Some((
                        row.bytes,
                        1e9 * gigabytes_per_second(row.bytes, row.timing(contender)?.median),
                    ))
                };
                let points = rows.iter().filter(|row| row.direction == direction).filter_map(point);
                let curve = Curve::new(chart, self.name(contender), points);
                self.report.recorded.curves.push(curve);
            }
        }
    }

    fn hold_against_targets(&mut self, rows: &[Row]) {
        for row in rows {
            let (contender, baseline, least) = match (row.direction, row.bytes / MIB) {
                (Direction::DownNew, _) => (Contender::Pageable, Contender::Plain, 8.0),
                (Direction::Up, 256 | 1024) => (Contender::Pageable, Contender::Link, 0.85),
                (Direction::Down, 256 | 1024) => (Contender::Pageable, Contender::Link, 0.90),
                (_, 16) => (Contender::Pageable, Contender::Link, 0.40),
                _ => continue,
            };
            let pinned =
                (row.bytes == 256 * MIB).then_some((Contender::Pinned, Contender::Link, 0.97));
            for (contender, baseline, least) in
                pinned.into_iter().chain([(contender, baseline, least)])
            {
                let name = format!(
                    "{}: {} / {}, rate",
                    row.label,
                    self.name(contender),
                    self.name(baseline)
                );
                self.targets.extend(
                    row.time_ratio(baseline, contender)
                        .map(|value| Target::new(name, value, Bound::AtLeast(least))),
                );
            }
        }
        for (contender, baseline) in
            [(Contender::Pageable, Contender::Plain), (Contender::Pinned, Contender::Link)]
        {
            let ratios =
                rows.iter().filter_map(|row| Some((row, row.time_ratio(contender, baseline)?)));
            if let Some((row, worst)) = ratios.max_by(|a, b| a.1.total_cmp(&b.1)) {
                let name = format!(
                    "worst size ({}): {} / {}, time",
                    row.label,
                    self.name(contender),
                    self.name(baseline)
                );
                self.targets.push(Target::new(name, worst, Bound::AtMost(1.15)));
            }
        }
    }

    fn tabulate(&mut self, rows: &[Row]) {
        let columns = &CONTENDERS[..3 + usize::from(self.on_gpu)];
        let mut lines = Vec::new();
        for row in rows {
            for &(contender, timing) in &row.timings {
                let name = format!("copy/{}/{}", row.label, self.name(contender));
                let result =
                    timing.result(name, gigabytes_per_second(row.bytes, timing.median), "GB/s");
                self.report
                    .results
                    .push(result.with("bytes", row.bytes).with("ms", milliseconds(timing.median)));
            }
            let rate = |&contender: &Contender| {
                row.timing(contender).map_or(String::new(), |timing| {
                    timing.show(format!("{:.2}", gigabytes_per_second(row.bytes, timing.median)))
                })
            };
            let pageable = row.timings[0].1;
            let times =
                [pageable.median, pageable.first].map(|time| format!("{:.3}", milliseconds(time)));
            let check = Check::from(row.is_right()).to_string();
            lines.push(
                [row.label.clone()]
                    .into_iter()
                    .chain(columns.iter().map(rate))
                    .chain(times)
                    .chain([check])
                    .collect(),
            );
        }
        let names = columns.iter().map(|&contender| self.name(contender));
        let header: Vec<_> = ["copy, in GB/s"]
            .into_iter()
            .chain(names)
            .chain(["ordinary ms", "first call ms", "bytes"])
            .collect();
        self.report.table(&header, lines);
    }

    /// Times a new pinned buffer, beside `cuMemHostAlloc` where there is a GPU.
    fn pinning(&mut self, bytes: usize) -> Result<()> {
        self.bar.set_message("pinning");
        let contenders = &[Contender::Pinned, Contender::Link][..1 + usize::from(self.on_gpu)];
        let stream = self.device.stream()?;
        let mut ones = self.device.zeros::<u8>(bytes)?;
        stream.fill(&mut ones, 1)?;
        let holds_a_copy = |buffer: &mut [u8]| -> Result<bool> {
            let route = stream.copy(&ones, &mut *buffer)?.route;
            Ok(route == gpuferry::Route::Pinned
                && buffer.chunks(MIB).all(|part| part == vec![1; part.len()]))
        };
        let timings = contest(contenders, if self.quick { 1 } else { 3 }, |contender| {
            self.device.trim()?;
            if contender == Contender::Link {
                let (mut buffer, time) = timed(|| DriverPinned::new(bytes))?;
                return Ok(Sample { time, right: holds_a_copy(buffer.bytes())? });
            }
            let (mut buffer, time) = timed(|| self.device.pinned_zeros::<u8>(bytes))?;
            Ok(Sample { time, right: holds_a_copy(&mut buffer)? })
        })?;

        let label = format!("pin/{}", size_name(bytes));
        let mut lines = Vec::new();
        for (name, timing) in ["gpuferry", "cuMemHostAlloc"].into_iter().zip(&timings) {
            let (ms, first) = (milliseconds(timing.median), milliseconds(timing.first));
            self.report.results.push(timing.result(format!("copy/{label}/{name}"), ms, "ms"));
            lines.push(vec![
                name.into(),
                timing.show(format!("{ms:.1}")),
                format!("{first:.1}"),
                timing.check.to_string(),
            ]);
        }
        self.report.table(&[&label, "ms", "first call ms", "bytes"], lines);
        if let [ours, theirs] = timings[..] {
            self.targets.push(Target::new(
                format!("{label}: cuMemHostAlloc / gpuferry, time"),
                ratio(theirs.median, ours.median),
                Bound::AtLeast(5.0),
            ));
        }
        Ok(())
    }

    /// `check` is that of the copies which caused these costs.
    fn costs(&mut self, staging_bytes: usize, (process, ours): (f64, Option<f64>), check: Check) {
        let staging = staging_bytes as f64 / MIB as f64;
        self.report.results.push(Measurement::new("copy/staging-pinned", staging, "MiB", check));
        self.report.results.push(Measurement::new("copy/idle-cpu/process", process, "%", check));
        self.report.paragraph(format!(
            "Staging pinned {staging} MiB. When idle, the process used {process:.2}% of a core"
        ));
        self.targets.push(Target::new("pinned for staging, MiB", staging, Bound::AtMost(128.0)));
        if let Some(ours) = ours {
            self.report.results.push(Measurement::new("copy/idle-cpu/gpuferry", ours, "%", check));
            self.report.text += &format!(", and gpuferry's threads {ours:.2}%");
            self.targets.push(Target::new(
                "gpuferry's threads when idle, % of a core",
                ours,
                Bound::AtMost(0.0),
            ));
        }
        self.report.text += ".";
    }

    fn name(&self, contender: Contender) -> &'static str {
        contender.name(self.on_gpu)
    }
}

impl Row {
    fn timing(&self, wanted: Contender) -> Option<Timing> {
        self.timings.iter().find(|(contender, _)| *contender == wanted).map(|&(_, timing)| timing)
    }

    fn time_ratio(&self, contender: Contender, other: Contender) -> Option<f64> {
        Some(ratio(self.timing(contender)?.median, self.timing(other)?.median))
    }

    fn is_right(&self) -> bool {
        self.timings.iter().all(|(_, timing)| timing.check == Check::Right)
    }
}
