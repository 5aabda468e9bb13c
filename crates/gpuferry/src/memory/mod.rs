//! Device memory and pinned host memory, and the pools behind them.

mod buffer;
mod deferred;
mod device_pool;
mod pinned;
mod pinned_budget;
mod pinned_pool;
mod pinned_range;
mod pitched;
mod raw_registration;
mod registered;
mod stable_box;
mod view;

pub use self::buffer::DeviceBuffer;
pub(crate) use self::deferred::Deferred;
pub(crate) use self::device_pool::{Allocation, DevicePool};
pub use self::pinned::PinnedBuffer;
pub(crate) use self::pinned_budget::{PinnedBudget, StagingShare};
pub(crate) use self::pinned_pool::{PinnedPool, Recycled, Registration};
pub(crate) use self::pinned_range::PinnedRange;
pub use self::pitched::PitchedBuffer;
pub use self::raw_registration::RawRegistration;
pub use self::registered::Registered;
pub(crate) use self::registered::bytes_of;
pub(crate) use self::stable_box::{BufferReference, StableBox};
pub(crate) use self::view::Elements;
pub use self::view::{DeviceView, DeviceViewMut};
