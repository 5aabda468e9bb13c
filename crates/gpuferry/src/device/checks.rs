//! The environment's settings for the CPU device's checks.

use crate::backend::cpu::Checks;
use crate::error::{Error, Result};

const CHECK: &str = "GPUFERRY_CHECK";
const SHUFFLE: &str = "GPUFERRY_SHUFFLE";

/// A variable's value, unless it is unset or blank.
pub(super) fn variable(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().trim().to_owned())
        .filter(|text| !text.is_empty())
}

pub(super) fn from_env() -> Result<Checks> {
    parse(variable(CHECK).as_deref(), variable(SHUFFLE).as_deref())
}

fn parse(check: Option<&str>, shuffle: Option<&str>) -> Result<Checks> {
    let races = match check.map(str::to_ascii_lowercase).as_deref() {
        None | Some("0" | "false" | "off" | "no") => false,
        Some("1" | "true" | "on" | "yes") => true,
        Some(other) => {
            return Err(Error::invalid(CHECK, format!("`{other}` is no switch; use 1 or 0")));
        }
    };
    let seed = |text: &str| {
        text.parse().map_err(|_| {
            Error::invalid(SHUFFLE, format!("`{text}` is no seed; use a whole number such as 1"))
        })
    };
    Ok(Checks { races, shuffle: shuffle.map(seed).transpose()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_setting_is_refused_rather_than_ignored() {
        assert_eq!(parse(Some("ON"), Some("7")).unwrap(), Checks { races: true, shuffle: Some(7) });
        assert_eq!(parse(Some("0"), None).unwrap(), Checks::default());
        assert!(parse(Some("race"), None).unwrap_err().to_string().contains(CHECK));
        assert!(parse(None, Some("-1")).unwrap_err().to_string().contains(SHUFFLE));
    }
}
