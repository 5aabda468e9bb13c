//! What a device is and can do.
#![forbid(unsafe_code)]

use std::fmt;
use std::ops::RangeInclusive;

/// A real GPU, or the stand-in that runs on threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum DeviceKind {
    /// An NVIDIA GPU.
    Cuda,
    /// The CPU device. Its timings say nothing about a GPU.
    Cpu,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cuda => "cuda",
            Self::Cpu => "cpu",
        })
    }
}

/// A version in two parts, such as CUDA 12.4 or compute capability 9.0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    /// The part before the dot.
    pub major: u32,
    /// The part after the dot.
    pub minor: u32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// The fixed facts about a device.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// GPU or CPU.
    pub kind: DeviceKind,
    /// The number that [`Device::cuda`](crate::Device::cuda) takes; `None` on the CPU device.
    pub ordinal: Option<usize>,
    /// The product name.
    pub name: String,
    /// Device memory in bytes. On the CPU device, the RAM that the process may use.
    pub total_memory: usize,
    /// The pitch of a [`PitchedBuffer`](crate::PitchedBuffer) is a multiple of this many bytes.
    pub pitch_alignment: usize,
    /// With one engine, copies overlap kernels; with two or more, also each other.
    pub copy_engines: usize,
    /// Whether kernels of different streams can run at once.
    pub concurrent_kernels: bool,
    /// Stream priorities, from the most urgent (the lowest number) to the least.
    /// `None` where the device has no priorities.
    pub priority_range: Option<RangeInclusive<i32>>,
    /// The newest CUDA version that the driver supports; `None` on the CPU device.
    pub driver_version: Option<Version>,
    /// The GPU's architecture; `None` on the CPU device.
    pub compute_capability: Option<Version>,
    /// The NUMA node that the GPU is attached to, where the system tells.
    pub numa_node: Option<usize>,
    /// Why [`Device::list`](crate::Device::list) could not open this GPU, as when another process
    /// has it to itself or has filled its memory. Its `priority_range` is then unknown.
    pub unavailable_reason: Option<String>,
}
