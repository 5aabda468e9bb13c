//! Pipelines under limits that only a made-up device can impose.

use crate::backend::cpu;
use crate::made_up::{MIB, device, random};
use crate::{DeviceInfo, Pipeline};

#[test]
fn a_pipeline_fits_what_is_free_of_a_small_device() {
    let device = device(DeviceInfo { total_memory: 8 * MIB, ..cpu::describe() }, usize::MAX, 2);
    let _taken = device.zeros::<u8>(7 * MIB).unwrap();
    let (values, mut copied) = (random(32 * MIB), vec![0u8; 32 * MIB]);
    let copy = crate::CopyKernel::new(&device).unwrap();
    let summary = Pipeline::new(&device)
        .input(&values)
        .output(&mut copied)
        .run(|chunk| copy.launch(chunk))
        .unwrap();
    assert!(summary.device_bytes <= MIB && copied == values);
}
