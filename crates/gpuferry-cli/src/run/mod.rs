//! `gpuferry run`: streams `.npy` files through a kernel.

mod builtin;
mod compute;
mod operation;
mod scalar;
mod smooth;
mod user;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use gpuferry::trace::Recording;
use gpuferry::{Device, PipelineSummary};
use gpuferry_report::{Check, Measurement, Report, gigabytes_per_second, milliseconds, progress};
use serde_json::json;

use self::compute::{Rows, compute};
pub use self::scalar::Scalar;
use crate::arguments::RunArguments;
use crate::npy::{Header, Input, shape_text};
use crate::output::Output;

pub fn run(device: &Device, arguments: &RunArguments, is_traced: bool) -> Result<Report> {
    let name = format!("run {}", arguments.kernel.display());
    let recording = is_traced.then(|| device.start_trace(name)).transpose()?;
    let started = Instant::now();
    let inputs = open_inputs(arguments)?;
    let first = &inputs[0].header;
    let (mut dtype, mut halo) =
        (arguments.out_dtype.unwrap_or(first.dtype), arguments.halo.unwrap_or(0));
    let (operation, elementwise) = match arguments.kernel.to_str() {
        Some("add") => (builtin::add(device, arguments, &inputs)?, true),
        Some("copy") => (builtin::copy(device, arguments, &inputs)?, true),
        Some("smooth") => {
            (dtype, halo) = (smooth::RESULT, halo.max(1));
            (smooth::load(device, arguments, &inputs)?, false)
        }
        _ => (user::load(device, arguments, &inputs)?, false),
    };
    // A kernel that treats all elements alike can take them in any order that the inputs share.
    let fortran_order = elementwise && inputs.iter().all(|input| input.header.is_transposed());
    let header =
        Header::new(dtype, fortran_order, first.shape.clone()).context("can't make the output")?;
    let mut output = Output::create(&arguments.output)?;
    output.append(&header.to_bytes())?;
    let inputs = in_order(inputs, fortran_order, &output)?;

    let rows = Rows::new(arguments, &header, elementwise, halo);
    let summary = compute(device, arguments, &*operation, &inputs, (&header, &mut output), rows)?;
    let check = operation.reference().map_or(Check::Unchecked, |_| Check::Right);
    output.finish()?;
    let total = Measurement::new("run", milliseconds(started.elapsed()), "ms", check);
    let mut report = report(device, arguments, &header, &summary, total);
    report.recorded.traces.extend(recording.map(Recording::finish).transpose()?);
    Ok(report)
}

fn open_inputs(arguments: &RunArguments) -> Result<Vec<Input>> {
    let region = arguments.region.as_ref();
    let open = |path: &PathBuf| region.into_iter().try_fold(Input::open(path)?, Input::select);
    let inputs = arguments.inputs.iter().map(open).collect::<Result<Vec<_>>>()?;
    let described = |input: &Input| {
        let part = if region.is_some() { "the region of " } else { "" };
        format!("{part}{} has shape {}", input.path.display(), shape_text(&input.header.shape))
    };
    for other in &inputs[1..] {
        ensure!(
            other.header.shape == inputs[0].header.shape,
            "{}, but {}; give all inputs one shape",
            described(&inputs[0]),
            described(other)
        );
    }
    Ok(inputs)
}

/// Rewrites the inputs that a pipeline can't read as they are.
fn in_order(inputs: Vec<Input>, fortran_order: bool, output: &Output) -> Result<Vec<Input>> {
    let rewritten = inputs.iter().filter(|input| input.needs_scratch(fortran_order));
    let bar = progress::bytes(rewritten.map(|input| input.header.data_bytes()).sum())
        .with_message("reordering");
    let rewrite = |input: Input| match input.needs_scratch(fortran_order) {
        true => input.into_scratch(fortran_order, output.folder(), |bytes| bar.inc(bytes as u64)),
        false => Ok(input),
    };
    inputs.into_iter().map(rewrite).collect()
}

fn report(
    device: &Device,
    arguments: &RunArguments,
    header: &Header,
    summary: &PipelineSummary,
    total: Measurement,
) -> Report {
    let PipelineSummary { chunks, device_bytes, elapsed, .. } = *summary;
    let moved = summary.bytes_uploaded + summary.bytes_downloaded;

    let mut report = Report::titled(&format!("Ran {}", arguments.kernel.display()), device);
    report.text += &format!(
        "\nWrote {}: {} {}, {}, in {:.0} ms\nThe pipeline took {:.1} ms of that, at {:.1} GB/s, for {chunks} chunk{} in {} of device memory",
        arguments.output.display(),
        shape_text(&header.shape),
        header.dtype,
        if total.verified == Check::Right { "checked on the host" } else { "unchecked" },
        total.value,
        milliseconds(elapsed),
        gigabytes_per_second(moved, elapsed),
        if chunks == 1 { "" } else { "s" },
        ByteSize(device_bytes as u64),
    );
    let pipeline = Measurement::new("pipeline", milliseconds(elapsed), "ms", total.verified);
    report.results = vec![
        total,
        pipeline.with("bytes", moved).with("chunks", chunks).with("device_bytes", device_bytes),
    ];
    let output = json!({
        "path": arguments.output.to_string_lossy(),
        "shape": header.shape,
        "dtype": header.dtype.to_string(),
        "fortran_order": header.fortran_order,
    });
    report.detail("output", output);
    report
}
