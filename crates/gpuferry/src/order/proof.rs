//! Waits that must prove that work has ended.

use crate::error::{Error, Result};

/// Waits for work that uses borrowed memory. If no attempt proves that the work has ended, the
/// borrow may not end either, and only aborting prevents that.
pub(super) fn wait_or_abort(mut wait: impl FnMut() -> Result<()>) -> Result<()> {
    const ATTEMPTS: usize = 3;
    let is_proof = |waited: &Result<()>| waited.as_ref().err().is_none_or(Error::is_device_lost);
    let waited =
        (1..ATTEMPTS).fold(wait(), |waited, _| if is_proof(&waited) { waited } else { wait() });
    if let Err(error) = &waited
        && !error.is_device_lost()
    {
        eprintln!(
            "gpuferry: aborting, since a copy of borrowed memory may still be running: {error}"
        );
        std::process::abort();
    }
    waited
}
