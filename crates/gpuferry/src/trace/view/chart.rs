//! Bandwidth against size, in SVG that takes its colours from the page.

use maud::{Markup, html};

use crate::trace::link::{DOWN, UP};
use crate::trace::words::{plain, rate, size};
use crate::trace::{Curve, Link, MemoryKind, Report};

/// The plot's edges within a picture of 400 by 250.
const LEFT: f64 = 36.0;
const RIGHT: f64 = 372.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = 226.0;
/// As many as the style sheet has.
const STYLES: usize = 4;

/// Round values from 0 up to `most`, which cut that into at most `parts`, and one more.
pub(super) fn ticks(most: f64, parts: f64) -> Vec<f64> {
    let magnitude = 10f64.powf((most / parts).log10().floor());
    let steps = [1.0, 2.0, 5.0, 10.0].map(|factor| factor * magnitude);
    let step = steps.into_iter().find(|step| most / step < parts + 1.0).unwrap_or(most);
    (0..=(most / step) as usize).map(|index| index as f64 * step).collect()
}

pub(super) fn section(report: &Report) -> Markup {
    // A user or a file may have changed them since `Curve::new`.
    let checked =
        |curve: &Curve| Curve::new(&curve.chart, &curve.name, curve.points.iter().copied());
    let mut curves = Vec::from_iter(report.curves.iter().map(checked));
    if let Some(trace) = report.traces.first().filter(|_| curves.is_empty()) {
        curves = curves_of(&trace.machine.link);
    }
    curves.retain(|curve| !curve.points.is_empty());
    curves.sort_by(|a, b| b.chart.cmp(&a.chart));
    html! {
        @if !curves.is_empty() {
            section.bandwidth {
                h2 { "Bandwidth against size" }
                div.charts { @for together in curves.chunk_by(|a, b| a.chart == b.chart) { (chart(together)) } }
            }
        }
    }
}

fn curves_of(link: &Link) -> Vec<Curve> {
    let curve = |chart, way: usize, memory: MemoryKind| {
        let points =
            link.sizes.iter().map(|size| (size.bytes, size.bytes as f64 / size.of(memory)[way]));
        Curve::new(chart, memory.to_string(), points)
    };
    let both = |(chart, way)| {
        [MemoryKind::Ordinary, MemoryKind::Pinned].map(|memory| curve(chart, way, memory))
    };
    [("Upload", UP), ("Download", DOWN)].into_iter().flat_map(both).collect()
}

fn chart(curves: &[Curve]) -> Markup {
    let points = || curves.iter().flat_map(|curve| &curve.points);
    let (least, most) = points().fold((u32::MAX, 0), |(least, most), point| {
        (least.min(point.0.ilog2()), most.max(point.0.saturating_sub(1).max(1).ilog2() + 1))
    });
    let fastest = points().fold(1e6, |fastest, point| point.1.max(fastest)) / 1e9 * 1.05;
    let x = |bytes: f64| {
        format!(
            "{:.1}",
            LEFT + (RIGHT - LEFT) * (bytes.log2() - f64::from(least))
                / f64::from((most - least).max(1))
        )
    };
    let y = |gigabytes: f64| format!("{:.1}", BOTTOM - (BOTTOM - TOP) * gigabytes / fastest);
    let title = plain(&curves[0].chart);
    html! {
        figure {
            figcaption { (title) ", in GB/s" }
            svg.chart viewBox="0 0 400 250" role="img" aria-label={ (title) ": bandwidth against size" } {
                @for tick in ticks(fastest, 6.0) {
                    line.grid x1=(LEFT) x2=(RIGHT) y1=(y(tick)) y2=(y(tick)) {}
                    text x=(LEFT - 6.0) y=(y(tick)) dy="4" text-anchor="end" { (tick as f32) }
                }
                @for bits in (least..=most).step_by((most - least).div_ceil(5).max(1) as usize) {
                    @let bytes = f64::from(bits).exp2();
                    text x=(x(bytes)) y=(BOTTOM + 18.0) text-anchor="middle" { (size(bytes)) }
                }
                @for (index, curve) in curves.iter().enumerate() {
                    @let places = curve.points.iter().map(|&(bytes, rate)| (x(bytes as f64), y(rate / 1e9)));
                    g class={ "curve-" (index % STYLES) } {
                        polyline points={ @for (x, y) in places.clone() { (x) "," (y) " " } } {}
                        @for ((x, y), &(bytes, speed)) in places.zip(&curve.points) {
                            circle cx=(x) cy=(y) r="3"
                                data-details={ (plain(&curve.name)) "\n" (size(bytes as f64)) " at " (rate(speed)) } {}
                        }
                    }
                }
            }
            ul.legend {
                @for (index, curve) in curves.iter().enumerate() {
                    li {
                        svg.wide aria-hidden="true" { g class={ "curve-" (index % STYLES) } { polyline points="0,6 24,6" {} } }
                        (plain(&curve.name))
                    }
                }
            }
        }
    }
}
