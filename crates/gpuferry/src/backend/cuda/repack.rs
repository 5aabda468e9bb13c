//! The kernels that copy and convert between any two layouts, and copy many runs at once. The caller
//! makes the context current.

use std::ffi::CStr;

use bytemuck::{Pod, Zeroable};

use super::code;
use super::context::Context;
use super::table::{Driver, Handle};
use crate::backend::{Argument, Code, Direction, Invocation, Run};
use crate::error::{Error, Result};
use crate::layout::{Block, MOST_AXES, Side};

const PTX: &str = concat!(include_str!("repack.ptx"), "\0");
const WIDEST_WORD: usize = 16;
const THREADS: usize = 256;
/// Enough to fill any GPU; the kernel loops over the rest.
const MOST_BLOCKS: usize = 1 << 14;
/// Enough to fill the link, which leaves most of the GPU to other kernels.
const MOST_BLOCKS_OVER_THE_LINK: usize = 256;
/// As in `repack.cu`. They fill most of the 4 KiB that a kernel's arguments may have.
const RUNS_PER_LAUNCH: usize = 160;
/// Each thread of `copy_runs` then moves a few words, or more in a long run.
const BYTES_PER_BLOCK: usize = 16 << 10;
const MOST_BLOCKS_PER_RUN: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Kernels {
    repack: Handle,
    convert: Handle,
    pub(super) copy_runs: Handle,
}

/// As in `repack.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Description {
    addresses: [usize; 2],
    word_bytes: usize,
    words: usize,
    rank: usize,
    /// The extent and both strides.
    axes: [[isize; 3]; MOST_AXES + 1],
}

/// One side of a conversion, as in `repack.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Format {
    element_type: u32,
    bytes: u32,
    is_swapped: u32,
}

/// They stay loaded as long as the process.
pub(super) fn load(context: &Context) -> Result<Kernels> {
    // SAFETY: it is text that ends in a NUL.
    let module = unsafe { code::load(context.driver, PTX.as_bytes()) }?;
    let kernel = |name: &CStr| match code::function(context, module, name)?.map(|found| found.code)
    {
        Some(Code::Gpu(kernel)) => Ok(kernel),
        _ => {
            Err(Error::NoSuchKernel { name: name.to_string_lossy().into(), available: Vec::new() })
        }
    };
    Ok(Kernels {
        repack: kernel(c"repack")?,
        convert: kernel(c"convert")?,
        copy_runs: kernel(c"copy_runs")?,
    })
}

/// # Safety
/// As for [`Backend::copy_runs`](crate::backend::Backend::copy_runs).
pub(super) unsafe fn launch_runs(
    driver: &Driver,
    kernel: Handle,
    runs: &[Run],
    stream: Handle,
) -> Result<()> {
    runs.chunks(RUNS_PER_LAUNCH).try_for_each(|runs| {
        let mut table = bytemuck::cast_slice(runs).to_vec();
        table.resize(RUNS_PER_LAUNCH * size_of::<Run>(), 0);
        let longest = runs.iter().fold(1, |longest, run| run.bytes.max(longest));
        let blocks = longest.div_ceil(BYTES_PER_BLOCK).min(MOST_BLOCKS_PER_RUN);
        let invocation = Invocation {
            grid: [blocks as u32, runs.len() as u32, 1],
            block: [THREADS as u32, 1, 1],
            shared_bytes: 0,
            arguments: vec![Argument::Value(table)],
        };
        // SAFETY: the caller's promise, and the kernel moves just these runs.
        unsafe { code::launch(driver, kernel, &invocation, stream) }
    })
}

/// # Safety
/// As for [`Backend::repack`](crate::backend::Backend::repack), with addresses as the GPU sees them.
pub(super) unsafe fn launch(
    driver: &Driver,
    kernels: Kernels,
    direction: Direction,
    block: &Block,
    stream: Handle,
) -> Result<()> {
    let strides = block.axes.iter().flat_map(|axis| axis.strides).map(isize::unsigned_abs);
    let bits = strides.chain(block.addresses).fold(block.run | WIDEST_WORD, |all, bits| all | bits);
    let word_bytes = match block.conversion {
        Some(conversion) => conversion.counted_element_bytes(),
        None => 1 << bits.trailing_zeros(),
    };
    let mut description = Description {
        addresses: block.addresses,
        word_bytes,
        words: block.bytes() / word_bytes,
        ..Zeroable::zeroed()
    };
    let steps = [Side::Source, Side::Destination].map(|side| block.stored_bytes(side, word_bytes));
    let run = (block.run / word_bytes, steps.map(|step| step as isize));
    let axes = [run].into_iter().chain(block.axes.iter().map(|axis| (axis.extent, axis.strides)));
    for (extent, [source, destination]) in axes.filter(|&(extent, _)| extent > 1) {
        description.axes[description.rank] = [extent as isize, source, destination];
        description.rank += 1;
    }

    let most =
        if direction == Direction::OnDevice { MOST_BLOCKS } else { MOST_BLOCKS_OVER_THE_LINK };
    let mut arguments = vec![Argument::Value(bytemuck::bytes_of(&description).to_vec())];
    for (element, is_swapped) in
        block.conversion.iter().flat_map(|each| each.types.into_iter().zip(each.swapped))
    {
        let (element_type, bytes) = (element as u32, element.bytes() as u32);
        let format = Format { element_type, bytes, is_swapped: is_swapped.into() };
        arguments.push(Argument::Value(bytemuck::bytes_of(&format).to_vec()));
    }
    let kernel = if block.conversion.is_some() { kernels.convert } else { kernels.repack };
    let invocation = Invocation {
        grid: [description.words.div_ceil(THREADS).min(most) as u32, 1, 1],
        block: [THREADS as u32, 1, 1],
        shared_bytes: 0,
        arguments,
    };
    // SAFETY: the caller's promise, and the kernel moves just `block`. The word of `repack` divides
    // every address, and `convert` checks each one.
    unsafe { code::launch(driver, kernel, &invocation, stream) }
}
