//! `gpuferry load`.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use bytesize::ByteSize;
use gpuferry::{Device, Error, ModelFiles, StoredTensor};
use gpuferry_report::{Check, Measurement, Report, gigabytes_per_second, milliseconds, progress};

/// The bar moves after about this much. Each step ends with an idle link.
const STEP_BYTES: usize = 256 << 20;
/// From this share of the link's rate on, a faster host would gain little.
const LEAST_LINK_BOUND: f64 = 0.75;
/// Disks are so much slower than memory that this share of the bytes sets the rate.
const LEAST_DISK_BOUND: f64 = 0.05;
/// Up to this much from the disk may be the program's own code.
const PROGRAM_BYTES: usize = 16 << 20;

pub fn run(device: &Device, path: &Path, is_traced: bool) -> Result<Report> {
    let (stream, read_before) = (device.stream()?, bytes_read_from_disks());
    let recording = is_traced.then(|| device.start_trace("load")).transpose()?;
    let start = Instant::now();
    let model = ModelFiles::open(path)?;
    let (tensors, mut loaded) = (model.tensors(), Vec::new());
    let bytes: usize = tensors.iter().map(StoredTensor::bytes).sum();
    let (bar, mut in_step) = (progress::bytes(bytes), 0);
    let ends_step = |tensor: &StoredTensor| {
        in_step = if in_step < STEP_BYTES { in_step } else { 0 } + tensor.bytes();
        in_step >= STEP_BYTES
    };
    for step in tensors.split_inclusive(ends_step) {
        loaded.push(stream.load(step).map_err(|error| explain(error, bytes))?);
        bar.inc(step.iter().map(StoredTensor::bytes).sum::<usize>() as u64);
    }
    let (time, from_disk) = (start.elapsed(), bytes_read_from_disks() - read_before);
    drop((bar, loaded));

    // Any trace measures the link.
    let trace = recording.map_or_else(|| device.start_trace("link"), Ok)?.finish()?;
    let (rate, link) = (gigabytes_per_second(bytes, time), trace.machine.link.upload_rate() / 1e9);
    let (limit, reason) = limit(bytes, from_disk, rate / link);
    let mut report = Report::titled("Loading", device);
    report.paragraph(format!(
        "{} tensors, {}, in {:.1} ms: {rate:.1} GB/s, where the link carries {link:.1}\nLimit: {limit}. {reason}",
        tensors.len(),
        ByteSize(bytes as u64).display().si(),
        milliseconds(time),
    ));
    let measured = Measurement::new("load", rate, "GB/s", Check::Unchecked)
        .with("tensors", tensors.len())
        .with("bytes", bytes)
        .with("bytes_from_disk", from_disk)
        .with("link_rate", link)
        .with("limit", limit);
    report.results.push(measured);
    report.recorded.traces.extend(is_traced.then_some(trace));
    Ok(report)
}

fn limit(bytes: usize, from_disk: usize, share_of_link: f64) -> (&'static str, &'static str) {
    if share_of_link >= LEAST_LINK_BOUND {
        ("link", "Only a narrower type would load faster.")
    } else if from_disk > PROGRAM_BYTES && from_disk as f64 >= LEAST_DISK_BOUND * bytes as f64 {
        ("disk", "The files were not in the page cache. A second load is faster if they fit there.")
    } else {
        (
            "host",
            "The cores, or a network file system, didn't keep up. A small model also pays for the start.",
        )
    }
}

/// By this process, past the page cache.
fn bytes_read_from_disks() -> usize {
    let counts = std::fs::read_to_string("/proc/self/io").unwrap_or_default();
    counts.lines().find_map(|line| line.strip_prefix("read_bytes: ")?.parse().ok()).unwrap_or(0)
}

fn explain(error: Error, bytes: usize) -> anyhow::Error {
    match error {
        Error::OutOfDeviceMemory { .. } => anyhow::anyhow!(
            "the model's {} don't fit the device's free memory; load one shard, or choose another device",
            ByteSize(bytes as u64).display().si()
        ),
        other => other.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::limit;

    #[test]
    fn the_limit_follows_the_rate_and_the_disks_share() {
        let cases = [
            (1 << 30, 1 << 30, 0.9),
            (1 << 30, 1 << 29, 0.1),
            (1 << 30, 1 << 25, 0.4),
            (320, 1 << 20, 0.0),
        ];
        assert_eq!(
            cases.map(|(bytes, disk, link)| limit(bytes, disk, link).0),
            ["link", "disk", "host", "host"]
        );
    }
}
