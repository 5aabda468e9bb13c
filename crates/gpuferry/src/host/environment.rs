//! Reads environment variables as people set them.
#![forbid(unsafe_code)]

use std::ffi::OsString;

/// A variable's value, unless it is unset or blank. Files of variables, such as Docker's
/// `--env-file`, pass on their spaces, carriage returns and quotes, so those are taken off.
pub(crate) fn variable(name: &str) -> Option<OsString> {
    let value = std::env::var_os(name)?;
    Some(value.to_str().map_or(value.clone(), |text| unquoted(text).into()))
        .filter(|value| !value.is_empty())
}

fn unquoted(text: &str) -> &str {
    let text = text.trim();
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).map_or(text, str::trim)
}

/// Whether a word means on or off, if it means either.
pub(crate) fn switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "0" | "false" | "off" | "no" => Some(false),
        "1" | "true" | "on" | "yes" => Some(true),
        _ => None,
    }
}
