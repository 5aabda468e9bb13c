//! Devices with made-up limits, and data, for the unit tests.

use std::sync::Arc;

use crate::backend::cpu::Cpu;
use crate::{Device, DeviceInfo};

pub(crate) const MIB: usize = 1 << 20;

pub(crate) fn device(info: DeviceInfo, pin_limit: usize, workers: usize) -> Device {
    Device::builder()
        .workers(workers)
        .assemble(Arc::new(Cpu::new(info, pin_limit, Default::default())))
        .unwrap()
}

pub(crate) fn random(len: usize) -> Vec<u8> {
    let mut values = vec![0; len];
    fastrand::Rng::with_seed(1).fill(&mut values);
    values
}
