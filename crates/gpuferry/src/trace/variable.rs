//! The value of `GPUFERRY_TRACE`.

use std::path::PathBuf;

use crate::error::{Error, Result};
use crate::host::environment;

pub(crate) const VARIABLE: &str = "GPUFERRY_TRACE";

/// The file that `GPUFERRY_TRACE` names for this process, with its id in place of `%p`. A program
/// that opens a device writes it at its exit, so it should be none of the program's own files.
#[doc(hidden)]
pub fn path_from_env() -> Result<Option<PathBuf>> {
    let Some(name) = environment::variable(VARIABLE) else { return Ok(None) };
    let Some(text) = name.to_str() else { return Ok(Some(name.into())) };
    match environment::switch(text) {
        Some(false) => Ok(None),
        Some(true) => {
            Err(Error::invalid(VARIABLE, "it is no switch; name a file, such as trace.json"))
        }
        None => Ok(Some(text.replace("%p", &std::process::id().to_string()).into())),
    }
}
