//! Host copies, by the fastest loop that the processor has.

mod blocks;
mod casts;
mod converter;
mod float_mode;
mod from_file;
mod lines;
mod pack;
mod rows;
mod scattered;
#[cfg(target_arch = "x86_64")]
mod shuffle;
mod stores;
mod vectors;

pub(crate) use self::blocks::block;
pub(crate) use self::from_file::read_block;
pub(crate) use self::lines::{LINE, can_demote};
pub(crate) use self::scattered::runs;
pub(crate) use self::stores::StorePolicy;
