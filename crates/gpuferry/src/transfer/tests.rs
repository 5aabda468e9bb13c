//! Routes on devices that lack something.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use crate::backend::cpu::{self, Cpu};
use crate::{Device, DeviceInfo, Layout, Result, Route};

/// A matrix of words that is large enough to be repacked, and its transpose.
fn matrices() -> (Layout<u32>, Vec<u32>, Vec<u32>) {
    let transposed = (0..600 * 500).map(|at| at % 600 * 500 + at / 600);
    let layout = Layout::contiguous([600, 500]).unwrap().transpose();
    (layout, (0..600 * 500).collect(), transposed.collect())
}

#[test]
fn without_room_for_bands_a_copy_is_staged_and_waits_for_no_other_stream() -> Result<()> {
    let info = DeviceInfo { total_memory: 2 << 20, ..cpu::describe() };
    let cpu = Cpu::new(info, usize::MAX, Default::default());
    let device = Device::builder().assemble(Arc::new(cpu))?;
    let (layout, values, expected) = matrices();
    let (stream, stalled) = (device.stream()?, device.stream()?);
    let (mut buffer, mut dropped) = (device.zeros(values.len())?, device.zeros::<u8>(16)?);
    let (open, gate) = mpsc::channel::<()>();
    stalled.callback(move || _ = gate.recv_timeout(Duration::from_secs(20)))?;
    stalled.fill(&mut dropped, 1)?;
    drop(dropped);

    assert_eq!(stream.copy(layout.over(&values), &mut buffer)?.route, Route::Staged);
    assert!(!stalled.is_idle()?);
    drop(open);
    assert!(stream.download(&buffer)? == expected);
    Ok(())
}

#[test]
fn without_the_kernel_other_routes_serve() -> Result<()> {
    let mut cpu = Cpu::new(cpu::describe(), usize::MAX, Default::default());
    cpu.can_repack = false;
    let device = Device::builder().assemble(Arc::new(cpu))?;
    let (stream, (layout, values, expected)) = (device.stream()?, matrices());
    for memory in [&values[..], &device.pinned_from(&values)?] {
        let mut buffer = device.zeros(values.len())?;
        assert_eq!(stream.copy(layout.over(memory), &mut buffer)?.route, Route::Staged);
        assert!(stream.download(&buffer)? == expected);
    }
    let (corner, mut turned) = (layout.crop([0..2, 0..2])?, device.zeros(4)?);
    let report = stream.copy(corner.over(&stream.upload(&values)?), &mut turned)?;
    assert_eq!((report.route, stream.download(&turned)?), (Route::OnDevice, vec![0, 500, 1, 501]));
    Ok(())
}
