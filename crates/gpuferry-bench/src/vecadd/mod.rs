//! `gpuferry vecadd`: the classic experiment, and what it shows.

mod routes;

use anyhow::{Context, Result};
use gpuferry::{Device, DeviceKind};
use gpuferry_report::{Bound, Report, Target, gigabytes_per_second, milliseconds, progress};
use serde_json::json;

use self::routes::{Experiment, Route, Stages};
use crate::measure::{Timing, add_trace, contest, median, ratio};

struct Outcome {
    route: Route,
    timing: Timing,
    stages: Option<Stages>,
}

/// Times c = a + b on `n` floats by each route.
pub fn run(device: &Device, n: usize, is_traced: bool) -> Result<Report> {
    let on_gpu = device.info().kind == DeviceKind::Cuda;
    let rounds = if on_gpu { 21 } else { 5 };
    let mut experiment = Experiment::new(device, n)
        .with_context(|| format!("can't set up arrays of {n} floats (try a smaller --n)"))?;
    let outcomes = measure(&mut experiment, rounds)?;

    let mut report = Report::titled(
        &format!("c = a + b on {n} floats, host to host, median of {rounds},"),
        device,
    );
    report.detail("n", n);
    report.detail("rounds", rounds);
    tabulate(&mut report, &outcomes, n * size_of::<f32>());
    let total = |route: Route| outcomes[route as usize].timing.median;
    if on_gpu {
        let target = |route: Route, rival: Route, most| {
            Target::new(
                format!("{} / {}, time", route.name(), rival.name()),
                ratio(total(route), total(rival)),
                Bound::AtMost(most),
            )
        };
        report.targets(vec![
            target(Route::PipelinePinned, Route::FourStreams, 1.03),
            target(Route::PipelinePageable, Route::SerialPinned, 1.25),
        ]);
    }
    conclude(&mut report, &outcomes);
    report.is_traced = is_traced;
    for route in Route::ALL {
        add_trace(&mut report, device, route.name(), || Ok(experiment.run(route)?.0))?;
    }
    Ok(report)
}

fn measure(experiment: &mut Experiment, rounds: usize) -> Result<Vec<Outcome>> {
    let bar = progress::steps(Route::ALL.len() * (rounds + 1));
    let mut stages: [Vec<Stages>; Route::ALL.len()] = Default::default();
    let timings = contest(&Route::ALL, rounds, |route| {
        bar.set_message(route.name());
        bar.inc(1);
        let (sample, own) = experiment.run(route)?;
        stages[route as usize].extend(own);
        Ok(sample)
    })?;
    let medians =
        |runs: &[Stages]| [0, 1, 2].map(|stage| median(runs.iter().map(|run| run[stage])));
    let outcome = |(route, timing)| Outcome {
        route,
        timing,
        stages: stages[route as usize].get(1..).map(medians),
    };
    Ok(Route::ALL.into_iter().zip(timings).map(outcome).collect())
}

fn tabulate(report: &mut Report, outcomes: &[Outcome], array_bytes: usize) {
    let mut rows = Vec::new();
    for Outcome { route, timing, stages } in outcomes {
        let (total, first) = (milliseconds(timing.median), milliseconds(timing.first));
        let mut result = timing.result(route.name(), total, "ms");
        let mut row = vec![
            route.name().into(),
            timing.show(format!("{total:.2}")),
            format!("{first:.2}"),
            timing.check.to_string(),
        ];
        for (&time, (stage, arrays)) in
            stages.iter().flatten().zip([("upload", 2), ("kernel", 3), ("download", 1)])
        {
            let (ms, rate) = (milliseconds(time), gigabytes_per_second(arrays * array_bytes, time));
            result =
                result.with(&format!("{stage}_ms"), ms).with(&format!("{stage}_gb_per_s"), rate);
            row.push(format!("{ms:.2} ms, {rate:.1} GB/s"));
        }
        report.results.push(result);
        rows.push(row);
    }
    report.table(&["route", "total ms", "first ms", "bytes", "upload", "kernel", "download"], rows);
}

fn conclude(report: &mut Report, outcomes: &[Outcome]) {
    let total = |route: Route| outcomes[route as usize].timing.median;
    let [upload, kernel, download] =
        outcomes[Route::SerialPinned as usize].stages.unwrap_or_default();
    let share = ratio(upload + download, upload + kernel + download);
    let pinning = ratio(total(Route::SerialPageable), total(Route::SerialPinned));
    let overlap = ratio(
        total(Route::SerialPinned),
        total(Route::FourStreams).min(total(Route::PipelinePinned)),
    );
    let staging = ratio(total(Route::SerialPageable), total(Route::PipelinePageable));

    let dominate = share > 0.5;
    let verdict = if dominate { "Transfers dominate" } else { "Transfers don't dominate" };
    let gain = |factor: f64| {
        if factor > 1.0 {
            format!("gained {factor:.2}×")
        } else {
            format!("gained nothing ({factor:.2}×)")
        }
    };
    report.paragraph(format!(
        "{verdict}: they are {:.0}% of serial-pinned.\n\
         Pinning {} over serial-pageable.\n\
         Overlap {} over serial-pinned.\n\
         With no pinned buffers at all, the pipeline {} over serial-pageable.",
        share * 100.0,
        gain(pinning),
        gain(overlap),
        gain(staging),
    ));
    let conclusion = json!({
        "transfers_dominate": dominate,
        "transfer_share": share,
        "pinning_gain": pinning,
        "overlap_gain": overlap,
        "pageable_pipeline_gain": staging,
    });
    report.detail("conclusion", conclusion);
}
