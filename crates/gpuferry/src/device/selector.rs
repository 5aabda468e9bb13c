//! Which device to open.

use std::str::FromStr;
use std::sync::Arc;

use super::Device;
use crate::error::{Error, Result};

const VARIABLE: &str = "GPUFERRY_DEVICE";

/// Names a device. It parses from `auto`, `cpu` or an ordinal.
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
        match std::env::var_os(VARIABLE).filter(|value| !value.is_empty()) {
            Some(value) => Self::parse(VARIABLE, &value.to_string_lossy()),
            None => Ok(Self::Auto),
        }
    }

    fn parse(what: &'static str, text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            other => other.parse().map(Self::Cuda).map_err(|_| {
                Error::invalid(
                    what,
                    format!("`{text}` names no device; use auto, cpu, or a GPU's number such as 0"),
                )
            }),
        }
    }

    pub(super) fn resolve(
        self,
        cuda: impl FnOnce(usize) -> Result<Device>,
        cpu: impl FnOnce() -> Result<Device>,
    ) -> Result<Device> {
        match self {
            Self::Cpu => cpu(),
            Self::Cuda(ordinal) => cuda(ordinal),
            Self::Auto => match cuda(0) {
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
