//! A report as one HTML page. `maud` escapes all that goes into it, so names stay text.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::marks::marks;
use super::{MOST_LANES, advice, chart, figures, lanes, legend, link_rates, meaning, subtitle};
use crate::trace::words::{count, plain, time};
use crate::trace::{Report, Trace, Verdict};

/// The page loads nothing, whatever is in it.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

impl Report {
    /// A page that needs no other file and no network: each trace's verdict, its timeline with
    /// details on hover, and bandwidth against size.
    pub fn to_html(&self) -> String {
        let verdicts = Vec::from_iter(self.traces.iter().map(Trace::verdict));
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content=(POLICY);
                    title { "gpuferry report" }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    h1 { "Where the time went" }
                    @match self.traces.len() {
                        0 => p { "No copy or kernel went through gpuferry." },
                        1 => {},
                        _ => (contents(&self.traces, &verdicts)),
                    }
                    @for (index, (trace, verdict)) in self.traces.iter().zip(&verdicts).enumerate() {
                        (section(index, trace, verdict))
                    }
                    (chart::section(self))
                    div #details role="tooltip" hidden {}
                    script { (PreEscaped(include_str!("page.js"))) }
                }
            }
        };
        page.into_string()
    }
}

fn contents(traces: &[Trace], verdicts: &[Verdict]) -> Markup {
    html! {
        table.contents {
            tr { th { "Trace" } th { "Time" } th { "Verdict" } }
            @for (index, (trace, verdict)) in traces.iter().zip(verdicts).enumerate() {
                tr {
                    td { a href={ "#trace-" (index) } { (plain(&trace.name)) } }
                    td { (time(verdict.elapsed.as_secs_f64())) }
                    td { (verdict.cause) }
                }
            }
        }
    }
}

fn section(index: usize, trace: &Trace, verdict: &Verdict) -> Markup {
    html! {
        section.trace id={ "trace-" (index) } {
            h2 { (plain(&trace.name)) }
            p.note { (subtitle(trace)) }
            div.verdict.mendable[verdict.gain > 1.0] {
                p { strong.cause { (verdict.cause) } " " (verdict.finding) }
                p.advice { (advice(verdict)) }
            }
            dl.figures {
                @for (name, value) in figures(verdict) { div { dt { (name) } dd { (value) } } }
            }
            (timeline(trace))
            p.note { "The link: " (link_rates(trace)) ". Staging has " (count(trace.machine.workers, "thread")) "." }
        }
    }
}

fn timeline(trace: &Trace) -> Markup {
    let Some((zero, _)) = trace.extent() else { return html! {} };
    let elapsed = trace.elapsed();
    let whole = elapsed.as_secs_f64().max(1e-9);
    // A mark is never thinner than this, so that it shows.
    let across = |seconds: f64, least: f64| format!("{:.3}%", (100.0 * seconds / whole).max(least));
    let ticks = chart::ticks(whole, 4.0);
    html! {
        div.timeline {
            @for lane in lanes(trace, MOST_LANES) {
                div.name title=(lane.name) { (lane.name) }
                svg.lane role="img" aria-label={ (lane.name) ", " (count(lane.spans.len(), "span")) } {
                    @for &tick in &ticks { line.grid x1=(across(tick, 0.0)) x2=(across(tick, 0.0)) y2="100%" {} }
                    @for mark in marks(&lane, zero, elapsed) {
                        rect class=(mark.kind)
                            x=(across(mark.start.as_secs_f64().min(whole * 0.999), 0.0))
                            width=(across((mark.end - mark.start).as_secs_f64(), 0.1))
                            y="3" height="18"
                            fill-opacity=[(mark.density < 0.9).then(|| format!("{:.2}", mark.density.max(0.3)))]
                            data-details=(mark.details) {}
                    }
                }
            }
            svg.axis aria-hidden="true" {
                @for &tick in &ticks {
                    @let anchor = if tick == 0.0 { "start" } else if tick > 0.9 * whole { "end" } else { "middle" };
                    text x=(across(tick, 0.0)) y="14" text-anchor=(anchor) { (time(tick)) }
                }
            }
        }
        ul.legend {
            @for kind in legend(trace) {
                li { svg aria-hidden="true" { rect class=(kind) width="100%" height="100%" {} } (meaning(kind).3) }
            }
        }
    }
}
