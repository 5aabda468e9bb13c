//! Draws traces. The terminal and the page share their lanes and their figures.

#[cfg(feature = "html")]
mod chart;
#[cfg(feature = "html")]
mod marks;
#[cfg(feature = "html")]
mod page;
mod terminal;

use std::collections::BTreeMap;

pub use self::terminal::Timeline;
use super::lanes::{Lane, lanes};
use super::words::{count, percent, plain, rate, time};
use super::{Span, SpanKind, Trace, Verdict};
use crate::info::DeviceKind;

/// Further lanes are drawn as one.
const MOST_LANES: usize = 24;

/// Those that occur, in the order of drawing.
fn kinds<'a>(spans: impl IntoIterator<Item = &'a Span>) -> Vec<SpanKind> {
    let kinds = BTreeMap::from_iter(spans.into_iter().map(|span| (span.kind as u8, span.kind)));
    kinds.into_values().collect()
}

/// Each meaning once, the device's work first.
fn legend(trace: &Trace) -> Vec<SpanKind> {
    let mut kinds = kinds(&trace.spans);
    kinds.sort_by_key(|&kind| MEANINGS.iter().position(|meaning| meaning.0.contains(&kind)));
    kinds.dedup_by_key(|kind| meaning(*kind));
    kinds
}

/// The kinds, their letter in a terminal, their colour there, and their word.
type Meaning = (&'static [SpanKind], char, u8, &'static str);

const MEANINGS: [Meaning; 10] = [
    (&[SpanKind::Upload], 'U', 34, "upload"),
    (&[SpanKind::Kernel], 'K', 32, "kernel"),
    (&[SpanKind::Download], 'D', 33, "download"),
    (&[SpanKind::HostCopyUp, SpanKind::HostCopyDown], 'H', 35, "host copy"),
    (&[SpanKind::DeviceCopy], 'C', 36, "device copy"),
    (&[SpanKind::Fill], 'F', 36, "fill"),
    (&[SpanKind::Pinning], 'P', 31, "pinning"),
    (&[SpanKind::Closure], 'Y', 39, "your code"),
    (&[SpanKind::HostWait, SpanKind::StreamWait], '.', 2, "waiting"),
    (&[SpanKind::Pipeline], '-', 2, "in a pipeline"),
];

fn meaning(kind: SpanKind) -> &'static Meaning {
    MEANINGS.iter().find(|meaning| meaning.0.contains(&kind)).expect("each kind has a meaning")
}

/// What follows a trace's name.
fn subtitle(trace: &Trace) -> String {
    let machine = &trace.machine;
    let mut text = format!(
        "{} on {}, {}",
        time(trace.elapsed().as_secs_f64()),
        plain(&machine.device_name),
        count(trace.spans.len(), "span")
    );
    if trace.dropped > 0 {
        text += &format!(" ({} older or unfinished ones left out)", trace.dropped);
    }
    if machine.device_kind == DeviceKind::Cpu {
        text += "; these timings are the CPU's, not a GPU's";
    }
    text
}

fn link_rates(trace: &Trace) -> String {
    let link = &trace.machine.link;
    let rates = [link.upload_rate(), link.download_rate(), link.both_ways_rate()].map(rate);
    format!("{} up, {} down, {} both ways", rates[0], rates[1], rates[2])
}

fn figures(verdict: &Verdict) -> Vec<(&'static str, String)> {
    let shares = [
        ("upload", Some(verdict.upload_share)),
        ("kernel", Some(verdict.kernel_share)),
        ("download", Some(verdict.download_share)),
        ("idle", Some(verdict.idle_share)),
        ("overlap", verdict.overlap),
    ];
    let shares = shares.into_iter().filter_map(|(name, share)| Some((name, percent(share?))));
    shares.chain([("floor", time(verdict.floor.as_secs_f64()))]).collect()
}

/// The advice, with the gain if there is one.
fn advice(verdict: &Verdict) -> String {
    match verdict.gain {
        ..=1.0 => verdict.advice.clone(),
        gain @ ..10.0 => format!("{} Expect about {gain:.1} × the speed.", verdict.advice),
        gain => format!("{} Expect about {gain:.0} × the speed.", verdict.advice),
    }
}
