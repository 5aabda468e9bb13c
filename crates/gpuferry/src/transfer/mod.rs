//! Moves bytes: checks a copy, chooses its route, and takes it.

mod checked;
mod choice;
mod converted;
mod describe;
mod endpoint;
pub(crate) mod engine;
mod enqueue;
mod fill;
mod grouping;
mod indexed_rows;
mod lent;
#[cfg(feature = "ndarray")]
mod ndarray;
mod owned;
mod raw_copy;
mod scattered;
mod strided;
mod submit;
#[cfg(test)]
mod tests;

pub(crate) use self::checked::{Resources, Transfer};
pub(crate) use self::choice::choose_pipelined_route;
pub use self::converted::Converted;
pub(crate) use self::endpoint::Endpoint;
pub use self::endpoint::{Destination, Source};
pub(crate) use self::enqueue::enqueue;
pub(crate) use self::fill::fill;
pub(crate) use self::grouping::{Copies, Pair};
pub use self::indexed_rows::IndexedRows;
pub use self::lent::Lent;
pub use self::owned::{HostMemory, HostSlices, OwnedDestination, OwnedSource};
pub(crate) use self::raw_copy::RawCopy;
pub use self::scattered::{Gather, Scatter};
pub use self::strided::Strided;
pub(crate) use self::submit::{Submitted, submit};
