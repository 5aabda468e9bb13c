//! Dropping a buffer while a long kernel runs on another stream.

use std::any::Any;
use std::time::Duration;

use anyhow::Result;
use gpuferry_report::{Bound, milliseconds};

use super::spin::Spin;
use crate::driver::{DriverMemory, DriverPinned};
use crate::measure::{Sample, contest, timed};
use crate::section::Section;
use crate::sizes::MIB;

type Maker<'a> = &'a dyn Fn() -> Result<Box<dyn Any>>;

pub(super) fn run(section: &mut Section<'_>) -> Result<()> {
    let device = section.device;
    let bytes = if section.on_gpu() && !section.quick { 256 * MIB } else { 16 * MIB };
    // On a GPU, more than the pool keeps idle.
    let large = (if section.on_gpu() { 16 } else { 4 } * bytes).min(device.free_memory()? / 2);
    let ordinal = device.info().ordinal.unwrap_or_default();
    // It makes the context current for the baselines.
    let _context = section.on_gpu().then(|| DriverMemory::new(ordinal, 1)).transpose()?;
    let makers: [(&str, Maker<'_>); 6] = [
        ("device", &|| Ok(Box::new(device.zeros::<u8>(bytes)?))),
        ("large-device", &|| Ok(Box::new(device.zeros::<u8>(large)?))),
        ("pinned", &|| Ok(Box::new(device.pinned_zeros::<u8>(bytes)?))),
        ("registered", &|| Ok(Box::new(device.register(vec![1u8; 16 * MIB])?))),
        ("cuMemFree", &|| Ok(Box::new(DriverMemory::new(ordinal, bytes)?))),
        ("cuMemFreeHost", &|| Ok(Box::new(DriverPinned::new(bytes)?))),
    ];
    let (ours, all) = (4, if section.on_gpu() { makers.len() } else { 4 });
    let kernel_time = Duration::from_millis(if section.quick { 40 } else { 200 });
    let (busy, mut kernel) = (device.stream()?, Spin::new(device, 1, kernel_time)?);

    let timings = contest(&makers[..all], section.rounds(1, 5), |(_, make)| {
        let buffer = make()?;
        device.synchronize()?;
        kernel.launch(&busy)?;
        let ((), time) = timed(|| {
            drop(buffer);
            anyhow::Ok(())
        })?;
        Ok(Sample { time, right: kernel.has_run(&busy)? })
    })?;
    for ((name, _), timing) in makers[..ours].iter().zip(&timings) {
        section.aim(
            format!("dropping a {name} buffer, ms"),
            milliseconds(timing.median),
            Bound::AtMost(1.0),
        );
    }
    let names = makers.iter().map(|(name, _)| name.to_string());
    section.tabulate(
        &format!("drop beside a {} ms kernel", kernel_time.as_millis()),
        "drop",
        names.zip(timings),
    );
    Ok(device.trim()?)
}
