//! Another library's array, pinned where it is.

use std::fmt;
use std::sync::Arc;

use super::pinned_pool::Registration;

/// Keeps host memory pinned, from [`Device::register_raw`](crate::Device::register_raw).
///
/// Unpinning waits for the whole GPU. So dropping this leaves the memory and its owner with the pinned
/// pool, as dropping a [`Registered`](crate::Registered) does.
#[must_use = "it may be unpinned once this is dropped"]
#[doc(hidden)]
pub struct RawRegistration(pub(crate) Option<Arc<Registration>>);

impl RawRegistration {
    /// Unpins the memory now, unless another registration shares it, and then drops its owner.
    pub fn unregister(mut self) {
        drop(self.0.take());
    }
}

impl Drop for RawRegistration {
    fn drop(&mut self) {
        self.0.take().and_then(Arc::into_inner).into_iter().for_each(Registration::abandon);
    }
}

impl fmt::Debug for RawRegistration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("RawRegistration")
    }
}
