//! NumPy's `.npy` files, read and written in parts.
//!
//! The header is parsed here, since it has to take what Python 2 wrote (`3L`, `u'<f4'`) and refuse
//! hostile input in bounded time. The data is never decoded, so every numeric type passes through.

mod dtype;
mod header;
mod input;
mod region;
mod reorder;
mod selection;

pub use self::dtype::{Dtype, Kind};
pub use self::header::{Header, shape_text};
pub use self::input::Input;
pub use self::region::Region;
