//! `gpuferry run`: streams `.npy` files through a kernel.

mod builtin;
mod scalar;
mod smooth;
mod user;
mod windows;

use std::ops::Range;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use gpuferry::trace::Recording;
use gpuferry::{Chunk, Device, Pipeline, PipelineSummary};
use serde_json::json;

pub use self::scalar::Scalar;
use self::windows::{Cut, Rows};
use crate::arguments::RunArguments;
use crate::measure::{gigabytes_per_second, milliseconds};
use crate::npy::{Header, Input, shape_text};
use crate::output::Output;
use crate::progress;
use crate::report::{Check, Measurement, Report};

/// A kernel, over operands that are plain bytes.
trait Operation {
    /// `first_row` is where the chunk's window starts in the whole array.
    fn launch(&self, chunk: &Chunk<'_>, first_row: usize) -> gpuferry::Result<()>;
    /// Checks these rows of a window. Any others are its halo.
    fn check(&self, inputs: &[&[u8]], output: &[u8], rows: Range<usize>) -> Check;
}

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
    let inputs = if fortran_order { inputs } else { into_c_order(inputs, &output)? };

    let (summaries, check) = compute(
        device,
        arguments,
        operation.as_ref(),
        &inputs,
        &mut output,
        cut(arguments, &header, elementwise, halo),
    )?;
    output.finish()?;
    let total = Measurement::new("run", milliseconds(started.elapsed()), "ms", check);
    let mut report = report(device, arguments, &header, &summaries, total);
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

fn into_c_order(inputs: Vec<Input>, output: &Output) -> Result<Vec<Input>> {
    let transposed = inputs.iter().filter(|input| input.header.is_transposed());
    let bar = progress::bytes(transposed.map(|input| input.header.data_bytes()).sum())
        .with_message("reordering");
    inputs
        .into_iter()
        .map(|input| input.into_c_order(output.folder(), |bytes| bar.inc(bytes as u64)))
        .collect()
}

/// Elementwise kernels may be cut anywhere, so that no row is too long for them.
fn cut(arguments: &RunArguments, header: &Header, elementwise: bool, halo: usize) -> Cut {
    let by_rows = !elementwise || arguments.chunk_rows.is_some();
    let row_len = if by_rows { header.shape.iter().skip(1).product::<usize>().max(1) } else { 1 };
    let rows = header.len() / row_len;
    Cut {
        rows,
        row_len,
        halo: halo.min(rows),
        granule: arguments.chunk_rows.unwrap_or(1),
        output_size: header.dtype.size,
    }
}

fn compute(
    device: &Device,
    arguments: &RunArguments,
    operation: &dyn Operation,
    inputs: &[Input],
    output: &mut Output,
    cut: Cut,
) -> Result<(Vec<PipelineSummary>, Check)> {
    let bar = progress::bytes(cut.rows * cut.row_len * cut.output_size);
    // An empty array has no wrong bytes.
    let (mut summaries, mut check) = (Vec::new(), Check::Right);
    windows::stream(device, inputs, output, cut, |Rows { held, own }, inputs, output| {
        let mut pipeline = inputs
            .iter()
            .fold(Pipeline::new(device), |pipeline, &input| pipeline.input(input))
            .output(&mut *output)
            .rows(held.len())
            .only_rows(own.clone())
            .halo(cut.halo);
        if let Some(ByteSize(bytes)) = arguments.device_budget {
            pipeline = pipeline.device_budget(bytes as usize);
        }
        if let Some(rows) = arguments.chunk_rows {
            pipeline = pipeline.chunk_rows(rows);
        }
        summaries.push(pipeline.run(|chunk| operation.launch(chunk, held.start))?);
        check = device.trace_call("checking", || operation.check(inputs, output, own.clone()));
        ensure!(
            check != Check::Wrong,
            "the device gave wrong bytes in rows {held:?}, so nothing was written; please report this"
        );
        bar.inc((own.len() * cut.row_len * cut.output_size) as u64);
        Ok(())
    })?;
    Ok((summaries, check))
}

fn report(
    device: &Device,
    arguments: &RunArguments,
    header: &Header,
    summaries: &[PipelineSummary],
    total: Measurement,
) -> Report {
    let chunks: usize = summaries.iter().map(|summary| summary.chunks).sum();
    let moved: usize =
        summaries.iter().map(|summary| summary.bytes_uploaded + summary.bytes_downloaded).sum();
    let device_bytes = summaries.iter().map(|summary| summary.device_bytes).max().unwrap_or(0);
    let on_device = summaries.iter().map(|summary| summary.elapsed).sum();

    let mut report = Report::titled(&format!("Ran {}", arguments.kernel.display()), device);
    report.text += &format!(
        "\nWrote {}: {} {}, {}, in {:.0} ms\nThe pipeline took {:.1} ms of that, at {:.1} GB/s, for {chunks} chunk{} in {} of device memory",
        arguments.output.display(),
        shape_text(&header.shape),
        header.dtype,
        if total.verified == Check::Right { "checked on the host" } else { "unchecked" },
        total.value,
        milliseconds(on_device),
        gigabytes_per_second(moved, on_device),
        if chunks == 1 { "" } else { "s" },
        ByteSize(device_bytes as u64),
    );
    let pipeline = Measurement::new("pipeline", milliseconds(on_device), "ms", total.verified);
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
