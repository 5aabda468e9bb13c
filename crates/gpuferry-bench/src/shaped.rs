//! `gpuferry bench pitched` and `gather`: which shapes are timed, and what they are held against.

use std::time::Duration;

use anyhow::{Context, Result};
use gpuferry::{Device, DeviceKind, Route};
use gpuferry_report::{Bound, Check, Report, Target, gigabytes_per_second, milliseconds, progress};

use super::copy_buffers::{Contender, CopyBuffers};
use super::direction::Direction;
use super::shape::{Pitched, Shape};
use crate::measure::{Timing, add_trace, contest_within};
use crate::sizes::{MIB, size_name};

const COLUMNS: [Contender; 6] = [
    Contender::Pageable,
    Contender::Plain,
    Contender::Loop,
    Contender::Pinned,
    Contender::PlainPinned,
    Contender::Link,
];
/// Widths and pitches, in bytes.
const WIDTHS: [(usize, usize); 9] = [
    (1, 4),
    (4, 16),
    (16, 64),
    (64, 128),
    (128, 256),
    (200, 256),
    (1000, 1024),
    (4096, 16384),
    (65536, 131072),
];
/// The widths that have aims of their own.
const NARROW: [usize; 2] = [4, 16];
const MIDDLING: [usize; 2] = [200, 1000];
/// The driver takes seconds over narrow rows, so it doesn't run in every round.
const TIME_PER_CONTENDER: Duration = Duration::from_millis(200);

struct Case {
    label: String,
    shape: Shape,
    /// The least rate, up and down, as a multiple of a baseline's.
    aim: Option<(Contender, [Option<f64>; 2])>,
}

struct Row<'a> {
    case: &'a Case,
    direction: Direction,
    /// Each contender's rate, and gpuferry's route.
    results: Vec<(Contender, f64, Timing, Option<Route>)>,
}

pub fn pitched(report: &mut Report, device: &Device, quick: bool) -> Result<()> {
    // How much smaller the large shapes are along each of two axes.
    let shrink = match (device.info().kind, quick) {
        (DeviceKind::Cuda, false) => 1,
        (DeviceKind::Cuda, true) => 8,
        (_, false) => 4,
        (_, true) => 16,
    };
    let large = 128 * MIB / (shrink * shrink);
    let mut cases = Vec::new();
    for (width, pitch) in WIDTHS {
        let aim = if NARROW.contains(&width) {
            Some((Contender::Plain, [Some(6.0); 2]))
        } else {
            MIDDLING.contains(&width).then_some((Contender::Link, [Some(0.5), Some(0.4)]))
        };
        let device_pitches = [("", width), ("/both", pitch)];
        for (suffix, device_pitch) in &device_pitches[..1 + usize::from(aim.is_some())] {
            let mut add = |size: String, rows, aim| {
                let shape = Shape::rows(width, rows, pitch, *device_pitch);
                cases.push(Case { label: format!("{width}in{pitch}/{size}{suffix}"), shape, aim });
            };
            add("64rows".into(), 64, None);
            if !quick {
                add(size_name(MIB), MIB.div_ceil(width), None);
            }
            add(size_name(large), large.div_ceil(width), aim.filter(|_| !quick));
        }
    }
    let up_only = |least| (!quick).then_some((Contender::Link, [Some(least), None]));
    let (edge, host_height) = (800 / shrink, 1024 / shrink);
    let (width, host_pitch) = (edge * size_of::<f32>(), host_height * size_of::<f32>());
    let crop =
        Pitched { width, rows: edge, layers: 200, host_pitch, host_height, device_pitch: width };
    cases.push(Case {
        label: format!("crop/200x{edge}x{edge}"),
        shape: Shape::Pitched(crop),
        aim: up_only(0.5),
    });
    let edge = 8192 / shrink;
    cases.push(Case {
        label: format!("transposed/{edge}x{edge}"),
        shape: Shape::Transposed { edge },
        aim: up_only(0.6),
    });
    run(report, device, "pitched", &cases, quick)
}

pub fn gather(report: &mut Report, device: &Device, quick: bool) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(4);
    let sizes = [(8192, 256), (8192, 4 << 10), (8192, 64 << 10), (128, MIB)];
    let case = |&(count, width): &(usize, usize)| {
        // Aligned as a heap's blocks are, with gaps of any length.
        let offset = |index| (index * (width + width / 2) + random.usize(..width / 2)) / 16 * 16;
        Case {
            label: format!("{count}x{}", size_name(width)),
            shape: Shape::Pieces { width, offsets: (0..count).map(offset).collect() },
            aim: (width == 4 << 10).then_some((Contender::Loop, [Some(10.0); 2])),
        }
    };
    let cases: Vec<_> = sizes[..if quick { 2 } else { 4 }].iter().map(case).collect();
    run(report, device, "gather", &cases, quick)
}

fn run(
    report: &mut Report,
    device: &Device,
    suite: &str,
    cases: &[Case],
    quick: bool,
) -> Result<()> {
    let on_gpu = device.info().kind == DeviceKind::Cuda;
    let largest = cases.iter().flat_map(|case| case.shape.spans()).max().unwrap_or(0);
    let mut buffers = CopyBuffers::for_shapes(device, largest)
        .context("can't set the benchmark up (--quick needs less memory)")?;
    let (bar, mut rows) = (progress::steps(2 * cases.len()), Vec::new());
    for direction in [Direction::Up, Direction::Down] {
        buffers.prepare(direction)?;
        for case in cases {
            bar.set_message(case.label.clone());
            rows.push(time(&mut buffers, case, direction, on_gpu, quick)?);
            bar.inc(1);
        }
        if let Some(Case { label, shape, .. }) = cases.last() {
            let name = format!("{suite}/{}/{label}/ordinary", direction.name());
            add_trace(report, device, &name, || {
                Ok(buffers.run_shaped(Contender::Pageable, direction, shape)?.0)
            })?;
        }
    }
    tabulate(report, suite, &rows, on_gpu);
    if on_gpu {
        report.targets(targets(&rows));
    }
    Ok(())
}

fn time<'a>(
    buffers: &mut CopyBuffers,
    case: &'a Case,
    direction: Direction,
    on_gpu: bool,
    quick: bool,
) -> Result<Row<'a>> {
    let shape = &case.shape;
    let takes_part = |contender: &Contender| match contender {
        Contender::Plain => matches!(shape, Shape::Pitched(_)),
        Contender::PlainPinned => on_gpu && matches!(shape, Shape::Pitched(_)),
        Contender::Loop => on_gpu || !matches!(shape, Shape::Pitched(_)),
        Contender::Link => on_gpu,
        _ => true,
    };
    let contenders: Vec<_> = COLUMNS.into_iter().filter(takes_part).collect();
    let rounds = match (quick || !on_gpu, shape.bytes() / MIB) {
        (true, 0) => 5,
        (true, _) => 3,
        (false, 0) => 101,
        (false, 1) => 31,
        (false, _) => 7,
    };
    let mut routes = vec![None; contenders.len()];
    let positions: Vec<_> = (0..contenders.len()).collect();
    let timings = contest_within(TIME_PER_CONTENDER, &positions, rounds, |position| {
        let (sample, route) = buffers.run_shaped(contenders[position], direction, shape)?;
        routes[position] = route;
        Ok(sample)
    })?;
    let result = |((contender, timing), route): ((Contender, Timing), _)| {
        let bytes = contender.runs_of(shape) * shape.width();
        (contender, gigabytes_per_second(bytes, timing.median), timing, route)
    };
    Ok(Row {
        case,
        direction,
        results: contenders.into_iter().zip(timings).zip(routes).map(result).collect(),
    })
}

fn tabulate(report: &mut Report, suite: &str, rows: &[Row<'_>], on_gpu: bool) {
    let in_use = |&contender: &Contender| rows.iter().any(|row| row.rate(contender).is_some());
    let columns: Vec<_> = COLUMNS.into_iter().filter(in_use).collect();
    let mut lines = Vec::new();
    for row in rows {
        for &(contender, rate, timing, route) in &row.results {
            let name = format!("{suite}/{}/{}", row.label(), contender.name(on_gpu));
            let result = timing
                .result(name, rate, "GB/s")
                .with("bytes", contender.runs_of(&row.case.shape) * row.case.shape.width())
                .with("ms", milliseconds(timing.median))
                .with("route", route.map(|route| route.to_string()));
            report.results.push(result);
        }
        let rate = |&contender: &Contender| {
            let result = row.results.iter().find(|result| result.0 == contender);
            result.map_or(String::new(), |(_, rate, timing, _)| timing.show(format!("{rate:.3}")))
        };
        let routes: Vec<_> =
            row.results.iter().filter_map(|&(.., route)| Some(route?.to_string())).collect();
        let check =
            Check::from(row.results.iter().all(|(_, _, timing, _)| timing.check == Check::Right));
        let figures = columns.iter().map(rate).chain([routes.join(", "), check.to_string()]);
        lines.push([row.label()].into_iter().chain(figures).collect());
    }
    let title = format!("{suite}, in GB/s");
    let names = columns.iter().map(|contender| contender.name(on_gpu));
    let header: Vec<_> = [&*title].into_iter().chain(names).chain(["routes", "bytes"]).collect();
    report.table(&header, lines);
}

fn targets(rows: &[Row<'_>]) -> Vec<Target> {
    let mut targets = Vec::new();
    for row in rows {
        if let Some((baseline, aims)) = row.case.aim
            && let Some(least) = aims[usize::from(row.direction == Direction::Down)]
            && let Some(value) = row.rate_ratio(Contender::Pageable, baseline)
        {
            let name = format!("{}: ordinary / {}, rate", row.label(), baseline.name(true));
            targets.push(Target::new(name, value, Bound::AtLeast(least)));
        }
    }
    for (ours, theirs) in
        [(Contender::Pageable, Contender::Plain), (Contender::Pinned, Contender::PlainPinned)]
    {
        let ratios = rows.iter().filter_map(|row| Some((row, row.rate_ratio(theirs, ours)?)));
        if let Some((row, worst)) = ratios.max_by(|a, b| a.1.total_cmp(&b.1)) {
            let name = format!(
                "worst shape ({}): {} / {}, time",
                row.label(),
                ours.name(true),
                theirs.name(true)
            );
            targets.push(Target::new(name, worst, Bound::AtMost(1.15)));
        }
    }
    targets
}

impl Row<'_> {
    fn label(&self) -> String {
        format!("{}/{}", self.direction.name(), self.case.label)
    }

    fn rate(&self, wanted: Contender) -> Option<f64> {
        self.results.iter().find(|(contender, ..)| *contender == wanted).map(|&(_, rate, ..)| rate)
    }

    fn rate_ratio(&self, contender: Contender, other: Contender) -> Option<f64> {
        Some(self.rate(contender)? / self.rate(other)?)
    }
}
