//! Which device to open.

use std::str::FromStr;
use std::sync::Arc;

use super::{Device, checks};
use crate::backend::cpu::Checks;
use crate::error::{Error, Result};

const VARIABLE: &str = "GPUFERRY_DEVICE";

/// Names a device. It parses from `auto`, `cpu`, or an ordinal such as `1` or `cuda:1`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceSelector {
    /// GPU 0, or the CPU device if there is no usable GPU.
    #[default]
    Auto,
    /// The CPU device.
    Cpu,
    /// The GPU with this ordinal.
    Cuda(usize),
}

impl DeviceSelector {
    /// Reads `GPUFERRY_DEVICE`. Unset or empty means [`Auto`](Self::Auto).
    pub fn from_env() -> Result<Self> {
        match checks::variable(VARIABLE).map(|value| Self::parse(VARIABLE, &value)).transpose()? {
            Some(Self::Cuda(ordinal)) if checks::from_env()?.any() => Err(Error::invalid(
                VARIABLE,
                format!(
                    "it names GPU {ordinal}, but GPUFERRY_CHECK or GPUFERRY_SHUFFLE needs the CPU device; unset one of them"
                ),
            )),
            named => Ok(named.unwrap_or_default()),
        }
    }

    fn parse(what: &'static str, text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            other => {
                let number = other.strip_prefix("cuda:").unwrap_or(other);
                number.trim_start().parse().map(Self::Cuda).map_err(|_| {
                    Error::invalid(
                        what,
                        format!(
                            "`{text}` names no device; use auto, cpu, or a GPU's number such as 0"
                        ),
                    )
                })
            }
        }
    }

    pub(super) fn resolve(
        self,
        checks: Checks,
        cuda: impl Fn(usize) -> Result<Device>,
        cpu: impl FnOnce() -> Result<Device>,
    ) -> Result<Device> {
        let first_gpu = || {
            if !checks.any() {
                return cuda(0);
            }
            Err(Error::NoGpu {
                reason: "race checks or a shuffle were asked for, which only the CPU device has"
                    .into(),
            })
        };
        match self {
            Self::Cpu => cpu(),
            Self::Cuda(ordinal) => cuda(ordinal),
            Self::Auto => match first_gpu() {
                Err(reason @ Error::NoGpu { .. }) => {
                    Ok(Device { fallback_reason: Some(Arc::new(reason)), ..cpu()? })
                }
                opened => opened,
            },
        }
    }
}

impl FromStr for DeviceSelector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse("device", text)
    }
}
