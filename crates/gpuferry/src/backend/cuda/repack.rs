//! The kernel that copies between any two layouts. The caller makes the context current.

use bytemuck::{Pod, Zeroable};

use super::code;
use super::context::Context;
use super::table::{Driver, Handle};
use crate::backend::{Argument, Code, Direction, Invocation};
use crate::error::{Error, Result};
use crate::layout::{Block, MOST_AXES};

const PTX: &str = concat!(include_str!("repack.ptx"), "\0");
const WIDEST_WORD: usize = 16;
const THREADS: usize = 256;
/// Enough to fill any GPU; the kernel loops over the rest.
const MOST_BLOCKS: usize = 1 << 14;
/// Enough to fill the link, which leaves most of the GPU to other kernels.
const MOST_BLOCKS_OVER_THE_LINK: usize = 256;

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

/// The kernel stays loaded as long as the process.
pub(super) fn load(context: &Context) -> Result<Handle> {
    // SAFETY: it is text that ends in a NUL.
    let module = unsafe { code::load(context.driver, PTX.as_bytes()) }?;
    match code::function(context, module, c"repack")?.map(|function| function.code) {
        Some(Code::Gpu(kernel)) => Ok(kernel),
        _ => Err(Error::NoSuchKernel { name: "repack".into(), available: Vec::new() }),
    }
}

/// # Safety
/// As for [`Backend::repack`](crate::backend::Backend::repack), with addresses as the GPU sees them.
pub(super) unsafe fn launch(
    driver: &Driver,
    kernel: Handle,
    direction: Direction,
    block: &Block,
    stream: Handle,
) -> Result<()> {
    let strides = block.axes.iter().flat_map(|axis| axis.strides).map(isize::unsigned_abs);
    let bits = strides.chain(block.addresses).fold(block.run | WIDEST_WORD, |all, bits| all | bits);
    let word_bytes = 1 << bits.trailing_zeros();
    let mut description = Description {
        addresses: block.addresses,
        word_bytes,
        words: block.bytes() / word_bytes,
        ..Zeroable::zeroed()
    };
    let run = (block.run / word_bytes, [word_bytes as isize; 2]);
    let axes = [run].into_iter().chain(block.axes.iter().map(|axis| (axis.extent, axis.strides)));
    for (extent, [source, destination]) in axes.filter(|&(extent, _)| extent > 1) {
        description.axes[description.rank] = [extent as isize, source, destination];
        description.rank += 1;
    }

    let most =
        if direction == Direction::OnDevice { MOST_BLOCKS } else { MOST_BLOCKS_OVER_THE_LINK };
    let invocation = Invocation {
        grid: [description.words.div_ceil(THREADS).min(most) as u32, 1, 1],
        block: [THREADS as u32, 1, 1],
        shared_bytes: 0,
        arguments: vec![Argument::Value(bytemuck::bytes_of(&description).to_vec())],
    };
    // SAFETY: the caller's promise. The word divides every address, and the kernel moves just `block`.
    unsafe { code::launch(driver, kernel, &invocation, stream) }
}
