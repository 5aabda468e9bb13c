//! `gpuferry info`.

use bytesize::ByteSize;
use gpuferry::{Device, DeviceInfo, DeviceKind};

use crate::report::{Report, describe};

pub fn run(device: &Device) -> Report {
    let mut report = Report::on(device);
    let listed = Device::list();
    let no_gpu = listed.as_ref().err().map(ToString::to_string);
    let mut devices = listed.unwrap_or_default();
    if device.info().kind == DeviceKind::Cpu {
        devices.push(device.info().clone());
    }
    no_gpu.iter().for_each(|reason| report.paragraph(reason));
    for info in &devices {
        report.paragraph(portrait(info, info == device.info()));
    }
    let stats = device.memory_stats();
    report.paragraph(format!(
        "Host: {} workers; pinned budget {}, of which {} is for staging",
        device.workers(),
        ByteSize(stats.pinned_budget as u64),
        ByteSize(stats.staging_reserved as u64)
    ));
    report.detail("devices", devices.iter().map(describe).collect::<Vec<_>>());
    report.detail("no_gpu_reason", no_gpu);
    report.detail("pinned_budget_bytes", stats.pinned_budget);
    report
}

fn portrait(info: &DeviceInfo, chosen: bool) -> String {
    let yes_or_no = |can: bool| if can { "yes" } else { "no" }.to_owned();
    let priorities = info
        .priority_range
        .as_ref()
        .map(|range| format!("{} (most urgent) to {}", range.start(), range.end()));
    let facts = [
        ("memory", Some(ByteSize(info.total_memory as u64).to_string())),
        ("driver", info.driver_version.map(|version| format!("CUDA {version}"))),
        ("compute capability", info.compute_capability.map(|version| version.to_string())),
        ("NUMA node", info.numa_node.map(|node| node.to_string())),
        ("stream priorities", Some(priorities.unwrap_or("none".into()))),
        ("copy engines", Some(info.copy_engines.to_string())),
        ("copy overlaps kernel", Some(yes_or_no(info.copy_engines >= 1))),
        ("upload overlaps download", Some(yes_or_no(info.copy_engines >= 2))),
        ("kernel overlaps kernel", Some(yes_or_no(info.concurrent_kernels))),
    ];
    let selector = info.ordinal.map_or("cpu".into(), |ordinal| ordinal.to_string());
    let title =
        format!("Device {selector}: {}{}", info.name, if chosen { " (chosen)" } else { "" });
    facts
        .into_iter()
        .filter_map(|(name, value)| Some(format!("\n  {name:26}{}", value?)))
        .fold(title, |text, line| text + &line)
}
