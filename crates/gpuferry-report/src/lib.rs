//! What a subcommand found, as text and as JSON.
#![forbid(unsafe_code)]
#![expect(missing_docs, reason = "only the command and its benchmarks use it")]

pub mod progress;

use std::fmt;
use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use gpuferry::{Device, DeviceInfo, DeviceKind, trace};
use serde::Serialize;
use serde_json::{Map, Value, json};

const SCHEMA: u32 = 1;

/// Whether the bytes behind a result were right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    Right,
    Wrong,
    /// There was nothing to compare them with.
    Unchecked,
}

impl From<bool> for Check {
    fn from(right: bool) -> Self {
        if right { Self::Right } else { Self::Wrong }
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Right => "PASS",
            Self::Wrong => "FAIL",
            Self::Unchecked => "unchecked",
        })
    }
}

impl Serialize for Check {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bool(*self == Self::Right)
    }
}

#[derive(Debug, Serialize)]
pub struct Measurement {
    pub name: String,
    pub value: f64,
    pub unit: &'static str,
    pub verified: Check,
    #[serde(flatten)]
    details: Map<String, Value>,
}

impl Measurement {
    pub fn new(name: impl Into<String>, value: f64, unit: &'static str, verified: Check) -> Self {
        Self { name: name.into(), value, unit, verified, details: Map::new() }
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.details.insert(key.into(), value.into());
        self
    }
}

/// A figure that gpuferry aims for on a GPU. Missing it is no error.
#[derive(Debug, Serialize)]
pub struct Target {
    name: String,
    value: f64,
    #[serde(flatten)]
    bound: Bound,
    met: bool,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

impl Target {
    pub fn new(name: impl Into<String>, value: f64, bound: Bound) -> Self {
        let met = match bound {
            Bound::AtLeast(least) => value >= least,
            Bound::AtMost(most) => value <= most,
        };
        Self { name: name.into(), value, bound, met }
    }
}

#[derive(Debug, Default)]
pub struct Report {
    pub text: String,
    pub results: Vec<Measurement>,
    targets: Vec<Target>,
    details: Map<String, Value>,
    /// Whether anybody will look at `recorded`.
    pub is_traced: bool,
    pub recorded: trace::Report,
    /// Why the command fails after printing this.
    pub failure: Option<anyhow::Error>,
}

impl Report {
    pub fn on(device: &Device) -> Self {
        let mut report = Self::default();
        report.device(device.info(), device);
        report
    }

    /// Names the chosen device. `opened` differs from it only if it couldn't be opened.
    pub fn device(&mut self, chosen: &DeviceInfo, opened: &Device) {
        let mut described = describe(chosen);
        described["workers"] = opened.workers().into();
        described["fallback_reason"] = opened.fallback_reason().map(ToString::to_string).into();
        self.detail("device", described);
    }

    /// A report whose text opens by saying where the timings come from.
    pub fn titled(title: &str, device: &Device) -> Self {
        let caveat = if device.info().kind == DeviceKind::Cpu {
            " (these timings are the CPU's, not a GPU's)"
        } else {
            ""
        };
        Self { text: format!("{title} on {}{caveat}", device.info().name), ..Self::on(device) }
    }

    pub fn paragraph(&mut self, text: impl fmt::Display) {
        self.text += &format!("{}{text}", if self.text.is_empty() { "" } else { "\n\n" });
    }

    /// The first column names the rows; the others hold figures.
    pub fn table(&mut self, header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
        let mut table = Table::new();
        table.load_preset(presets::NOTHING).set_header(header).add_rows(rows);
        table
            .column_iter_mut()
            .skip(1)
            .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        self.paragraph(table.trim_fmt());
    }

    pub fn targets(&mut self, targets: Vec<Target>) {
        let row = |Target { name, value, bound, met }: &Target| {
            let bound = match bound {
                Bound::AtLeast(least) => format!("at least {least}"),
                Bound::AtMost(most) => format!("at most {most}"),
            };
            vec![
                name.clone(),
                format!("{value:.3}"),
                bound,
                if *met { "met" } else { "missed" }.into(),
            ]
        };
        self.table(&["target", "measured", "aim", ""], targets.iter().map(row));
        self.targets.extend(targets);
    }

    pub fn detail(&mut self, key: &str, value: impl Into<Value>) {
        self.details.insert(key.into(), value.into());
    }

    pub fn wrong_results(&self) -> Vec<&str> {
        self.results
            .iter()
            .filter(|result| result.verified == Check::Wrong)
            .map(|result| result.name.as_str())
            .collect()
    }

    pub fn to_json(&self) -> Value {
        let mut report = json!({"schema": SCHEMA, "device": null, "results": self.results, "targets": self.targets});
        for (key, value) in &self.details {
            report[key] = value.clone();
        }
        report
    }
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

pub fn gigabytes_per_second(bytes: usize, time: Duration) -> f64 {
    bytes as f64 / time.as_nanos().max(1) as f64
}

pub fn describe(info: &DeviceInfo) -> Value {
    json!({
        "kind": info.kind.to_string(),
        "name": info.name,
        "ordinal": info.ordinal,
        "memory_bytes": info.total_memory,
        "copy_engines": info.copy_engines,
        "concurrent_kernels": info.concurrent_kernels,
        "priority_range": info.priority_range.as_ref().map(|range| [range.start(), range.end()]),
        "driver_version": info.driver_version.map(|version| version.to_string()),
        "compute_capability": info.compute_capability.map(|version| version.to_string()),
        "numa_node": info.numa_node,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_right_bytes_are_verified_and_only_wrong_ones_fail() {
        let mut report = Report::default();
        for (name, check) in [("a", Check::Right), ("b", Check::Wrong), ("c", Check::Unchecked)] {
            report.results.push(Measurement::new(name, 1.0, "ms", check));
        }
        report.targets(vec![Target::new("missed", 0.5, Bound::AtLeast(0.9))]);
        let json = report.to_json();
        assert_eq!(
            [0, 1, 2].map(|index| json["results"][index]["verified"].as_bool().unwrap()),
            [true, false, false]
        );
        assert_eq!(
            json["targets"][0],
            json!({"name": "missed", "value": 0.5, "at_least": 0.9, "met": false})
        );
        assert_eq!(report.wrong_results(), ["b"]);
    }
}
