//! Takes the files through the device, and checks and writes each chunk's result.

use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};
use gpuferry::files::FilePipeline;
use gpuferry::{Device, Error, PipelineSummary};
use gpuferry_report::progress;

use super::operation::{Operation, Reference};
use crate::arguments::RunArguments;
use crate::npy::{Header, Input};
use crate::output::Output;

/// A result of this size is worth a thread that writes it during the check.
const LEAST_WRITTEN_BY_THREAD: usize = 1 << 20;

/// How the arrays are cut.
#[derive(Clone, Copy)]
pub struct Rows {
    count: usize,
    /// The elements in a row, at least one.
    len: usize,
    halo: usize,
}

impl Rows {
    /// Elementwise kernels may be cut anywhere, so that no row is too long for them.
    pub fn new(arguments: &RunArguments, header: &Header, elementwise: bool, halo: usize) -> Self {
        let by_rows = !elementwise || arguments.chunk_rows.is_some();
        let len = if by_rows { header.shape.iter().skip(1).product::<usize>().max(1) } else { 1 };
        let count = header.len() / len;
        Self { count, len, halo: halo.min(count) }
    }
}

/// Appends the elements that `header` describes to `output`.
pub fn compute(
    device: &Device,
    arguments: &RunArguments,
    operation: &dyn Operation,
    inputs: &[Input],
    (header, output): (&Header, &mut Output),
    rows: Rows,
) -> Result<PipelineSummary> {
    let pipeline = FilePipeline {
        inputs: inputs.iter().map(Input::array).collect::<Result<_>>()?,
        output_bytes: header.data_bytes(),
        rows: rows.count,
        halo: rows.halo,
        chunk_rows: arguments.chunk_rows,
        device_budget: arguments.device_budget.map(|budget| budget.0 as usize),
    };
    let bar = progress::bytes(header.data_bytes());
    let buffers = vec![Vec::new(); inputs.len()];
    let mut checker =
        operation.reference().map(|reference| Checker { reference, inputs, rows, buffers });
    let mut failure = None;
    let deliver = |own: Range<usize>, result: &[u8]| {
        bar.inc(result.len() as u64);
        check_and_write(device, checker.as_mut(), output, own, result).map_err(|error| {
            failure = Some(error);
            Error::user("the result was not written")
        })
    };
    let summary = pipeline.run(device, |chunk| operation.launch(chunk), deliver);
    inputs.iter().try_for_each(Input::check_is_whole)?;
    summary.map_err(|error| match error {
        Error::OutOfHostMemory { requested, .. } => out_of_memory(requested),
        other => failure.unwrap_or(other.into()),
    })
}

fn check_and_write(
    device: &Device,
    checker: Option<&mut Checker<'_>>,
    output: &mut Output,
    own: Range<usize>,
    result: &[u8],
) -> Result<()> {
    let mut write = || device.trace_call("writing", || output.append(result));
    let Some(checker) = checker else { return write() };
    let check = || device.trace_call("checking", || checker.check(own, result));
    if result.len() < LEAST_WRITTEN_BY_THREAD {
        return check().and_then(|()| write());
    }
    std::thread::scope(|scope| {
        let writer = std::thread::Builder::new().name("writer".into()).spawn_scoped(scope, write);
        let writer = writer.context(
            "can't start a thread to write (raise the process's thread limit or its memory limit)",
        )?;
        check().and(writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// Reads the inputs once more, with code of its own, so that the check covers the workers' reading too.
struct Checker<'a> {
    reference: &'a dyn Reference,
    inputs: &'a [Input],
    rows: Rows,
    /// Of words, so that they are aligned for any element.
    buffers: Vec<Vec<u64>>,
}

impl Checker<'_> {
    fn check(&mut self, own: Range<usize>, result: &[u8]) -> Result<()> {
        let Rows { count, len, halo } = self.rows;
        let with_halo = own.start.saturating_sub(halo)..count.min(own.end + halo);
        let mut inputs = Vec::new();
        for (input, buffer) in self.inputs.iter().zip(&mut self.buffers) {
            let bytes = with_halo.len() * len * input.header.dtype.size;
            if size_of_val(&buffer[..]) < bytes {
                *buffer = bytemuck::try_zeroed_vec(bytes.div_ceil(size_of::<u64>()))
                    .map_err(|()| out_of_memory(bytes))?;
            }
            let elements = &mut bytemuck::cast_slice_mut(buffer)[..bytes];
            input.read(with_halo.start * len, elements)?;
            inputs.push(&*elements);
        }
        ensure!(
            self.reference.agrees(&inputs, (own.start - with_halo.start) * len, result),
            "the device gave wrong bytes in rows {own:?}, so nothing was written; unless an input changed meanwhile, please report this"
        );
        Ok(())
    }
}

fn out_of_memory(bytes: usize) -> anyhow::Error {
    anyhow!(
        "can't allocate {bytes} bytes for a part of the files; raise the process's memory limit, or take less at a time with --region"
    )
}
