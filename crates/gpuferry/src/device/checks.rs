//! The environment's settings for the CPU device's checks.

use crate::backend::cpu::Checks;
use crate::error::{Error, Result};
use crate::host::environment;

const CHECK: &str = "GPUFERRY_CHECK";
const SHUFFLE: &str = "GPUFERRY_SHUFFLE";

/// A variable's value, unless it is unset or blank.
pub(super) fn variable(name: &str) -> Option<String> {
    Some(environment::variable(name)?.to_string_lossy().into_owned())
}

pub(super) fn from_env() -> Result<Checks> {
    parse(variable(CHECK).as_deref(), variable(SHUFFLE).as_deref())
}

fn parse(check: Option<&str>, shuffle: Option<&str>) -> Result<Checks> {
    let switch = |text| {
        environment::switch(text)
            .ok_or_else(|| Error::invalid(CHECK, format!("`{text}` is no switch; use 1 or 0")))
    };
    let races = check.map_or(Ok(false), switch)?;
    // 0 is a seed like any other.
    let shuffle = shuffle.filter(|&text| text == "0" || environment::switch(text) != Some(false));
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
        assert_eq!(parse(None, Some("Off")).unwrap(), Checks::default());
        assert_eq!(parse(None, Some("0")).unwrap().shuffle, Some(0));
        assert!(parse(Some("race"), None).unwrap_err().to_string().contains(CHECK));
        assert!(parse(None, Some("-1")).unwrap_err().to_string().contains(SHUFFLE));
    }
}
