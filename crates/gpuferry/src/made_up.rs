//! Devices with made-up limits, and data, for the unit tests.

use std::sync::Arc;

use crate::backend::cpu::{self, Cpu};
use crate::backend::{Access, Backend, Direction};
use crate::layout::{Axis, Block};
use crate::{Device, DeviceInfo};

pub(crate) const MIB: usize = 1 << 20;

pub(crate) fn device(info: DeviceInfo, pin_limit: usize, workers: usize) -> Device {
    Device::builder()
        .workers(workers)
        .assemble(Arc::new(Cpu::new(info, pin_limit, Default::default())))
        .unwrap()
}

/// A backend that takes these addresses for pinned memory. It is not for copying.
pub(crate) fn with_pinned_range(address: usize, bytes: usize) -> Cpu {
    let backend = Cpu::new(cpu::describe(), usize::MAX, Default::default());
    // SAFETY: the CPU device only notes the range.
    unsafe { backend.register(address, bytes, Access::Write) }.unwrap();
    backend
}

/// Rows of the host's memory from `address` on, which lie packed on the device.
pub(crate) fn rows(
    direction: Direction,
    address: usize,
    width: usize,
    count: usize,
    pitch: usize,
) -> Block {
    let axis = Axis { extent: count, strides: [pitch as isize, width as isize] };
    let axes = (count > 1).then_some(axis).into_iter().collect();
    let upload =
        Block { addresses: [address, 1 << 40], run: width, axes, conversion: None }.merged();
    if direction == Direction::Download { upload.reversed() } else { upload }
}

pub(crate) fn random(len: usize) -> Vec<u8> {
    let mut values = vec![0; len];
    fastrand::Rng::with_seed(1).fill(&mut values);
    values
}
