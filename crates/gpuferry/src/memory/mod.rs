//! Device memory and pinned host memory, and the pools behind them.

mod buffer;
mod device_pool;
mod pinned;
mod pinned_pool;
mod view;

pub use self::buffer::DeviceBuffer;
pub(crate) use self::device_pool::DevicePool;
pub use self::pinned::PinnedBuffer;
pub(crate) use self::pinned_pool::{PinnedPages, PinnedPool};
pub(crate) use self::view::Elements;
pub use self::view::{DeviceView, DeviceViewMut};
