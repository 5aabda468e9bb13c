//! Pipelines under limits that only a made-up device can impose.

use std::sync::Arc;

use crate::backend::cpu::{self, Cpu};
use crate::{Device, DeviceInfo, Pipeline};

const MIB: usize = 1 << 20;

#[test]
fn a_pipeline_fits_what_is_free_of_a_small_device() {
    let small = DeviceInfo { total_memory: 8 * MIB, ..cpu::describe() };
    let device = Device::builder()
        .assemble(Arc::new(Cpu::new(small, usize::MAX, Default::default())))
        .unwrap();
    let _taken = device.zeros::<u8>(7 * MIB).unwrap();
    let mut bytes = fastrand::Rng::with_seed(1);
    let (values, mut copied) = (
        Vec::from_iter(std::iter::repeat_with(|| bytes.u8(..)).take(32 * MIB)),
        vec![0u8; 32 * MIB],
    );
    let copy = crate::CopyKernel::new(&device).unwrap();
    let summary = Pipeline::new(&device)
        .input(&values)
        .output(&mut copied)
        .run(|chunk| copy.launch(chunk))
        .unwrap();
    assert!(summary.device_bytes <= MIB && copied == values);
}
