//! `gpuferry info`.

use anyhow::{Result, anyhow};
use bytesize::ByteSize;
use gpuferry::{Device, DeviceInfo, DeviceKind, DeviceSelector, Error};
use gpuferry_report::{Report, describe};
use serde_json::Value;

const REMEDY: &str = "see with nvidia-smi what uses it, or choose another with --device";

pub fn run(selector: DeviceSelector) -> Result<Report> {
    let (device, refusal) = match Device::builder().open(selector) {
        Ok(device) => (device, None),
        // The CPU device gives the host's figures.
        Err(error) if is_unavailable(&error) => (Device::cpu()?, Some(error)),
        Err(error) => return Err(error.into()),
    };
    let mut report = Report::on(&device);
    let listed = Device::list();
    let no_gpu = listed.as_ref().err().map(ToString::to_string);
    let mut devices = listed.unwrap_or_default();
    let mut chosen = device.info().ordinal;
    if let Some(error) = refusal {
        let ordinal = ordinal_of(selector);
        let Some(info) = devices.get_mut(ordinal) else { return Err(explain(selector, error)) };
        // A full GPU may have room for a context, but not for streams.
        info.unavailable_reason = Some(error.to_string());
        chosen = Some(ordinal);
        report.device(info, &device);
        report.failure = (selector != DeviceSelector::Auto).then(|| explain(selector, error));
    } else if device.info().kind == DeviceKind::Cpu {
        devices.push(device.info().clone());
    }
    no_gpu.iter().for_each(|reason| report.paragraph(reason));
    for info in &devices {
        report.paragraph(portrait(info, info.ordinal == chosen));
    }
    let stats = device.memory_stats();
    report.paragraph(format!(
        "Host: {} workers; pinned budget {}, of which {} is for staging",
        device.workers(),
        ByteSize(stats.pinned_budget as u64),
        ByteSize(stats.staging_reserved as u64)
    ));
    report.detail("devices", devices.iter().map(entry).collect::<Vec<_>>());
    report.detail("no_gpu_reason", no_gpu);
    report.detail("pinned_budget_bytes", stats.pinned_budget);
    Ok(report)
}

/// Adds what to do to the driver's bare refusal of a GPU.
pub fn explain(selector: DeviceSelector, error: Error) -> anyhow::Error {
    if !is_unavailable(&error) {
        return error.into();
    }
    anyhow!("can't open GPU {} ({error}); {REMEDY}", ordinal_of(selector))
}

/// Whether a GPU that exists failed to open.
fn is_unavailable(error: &Error) -> bool {
    matches!(error, Error::Driver { .. } | Error::DeviceLost { .. })
}

fn ordinal_of(selector: DeviceSelector) -> usize {
    if let DeviceSelector::Cuda(ordinal) = selector { ordinal } else { 0 }
}

fn entry(info: &DeviceInfo) -> Value {
    let mut entry = describe(info);
    entry["unavailable_reason"] = info.unavailable_reason.clone().into();
    entry
}

fn portrait(info: &DeviceInfo, chosen: bool) -> String {
    let yes_or_no = |can: bool| if can { "yes" } else { "no" }.to_owned();
    let priorities = info
        .priority_range
        .as_ref()
        .map(|range| format!("{} (most urgent) to {}", range.start(), range.end()));
    let unavailable = info.unavailable_reason.as_ref();
    let facts = [
        ("unavailable", unavailable.map(|reason| format!("{reason}; {REMEDY}"))),
        ("memory", Some(ByteSize(info.total_memory as u64).to_string())),
        ("driver", info.driver_version.map(|version| format!("CUDA {version}"))),
        ("compute capability", info.compute_capability.map(|version| version.to_string())),
        ("NUMA node", info.numa_node.map(|node| node.to_string())),
        ("stream priorities", priorities.or(unavailable.is_none().then(|| "none".into()))),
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
