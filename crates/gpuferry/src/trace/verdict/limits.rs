//! What limits work that has no fault worth mending.

use std::collections::BTreeMap;

use super::{Case, Cause, Diagnosis, LEAST_GAIN};
use crate::trace::link::{DOWN, UP};
use crate::trace::times::Times;
use crate::trace::words::{percent, plain, rate, size, time};
use crate::trace::{Span, SpanKind};

/// The share of the time from which a part of it is named.
const LEAST_NAMED: f64 = 0.1;
/// Below this share of the link, the copies' fixed costs are the limit.
const LEAST_AT_THE_LINK: f64 = 0.5;

pub(super) fn limit(case: &Case<'_>) -> Diagnosis {
    let (kernels, link, [up, down]) = (case.kernels, case.link_floor(), case.link_times());
    if case.work.0.is_empty() {
        let finding = "No copy or kernel went through this device.".into();
        let advice = "Record around gpuferry's calls, on the device that they use.".into();
        return Diagnosis { cause: Cause::Elsewhere, finding, advice, overhead: 0.0, saving: 0.0 };
    }
    let (cause, (finding, remedy)) = if case.share(case.idle_time()) > 0.5 {
        (Cause::Elsewhere, elsewhere(case))
    } else if kernels > link {
        (Cause::KernelBound, kernel_bound(case))
    } else if case.machine.copy_engines < 2 && link >= LEAST_GAIN * up.max(down).max(kernels) {
        let finding = format!(
            "The device has one copy engine, so uploads and downloads take turns. The link needs {} and {} for them.",
            time(up),
            time(down)
        );
        (Cause::OneCopyEngine, (finding, "move fewer bytes, or use a device with two copy engines"))
    } else {
        (Cause::TransferBound, transfer_bound(case))
    };
    let outlook = if cause == Cause::Elsewhere || case.elapsed <= LEAST_GAIN * case.floor() {
        "Nothing can be gained from how the data moves"
    } else {
        "No one change to how the data moves would gain a tenth"
    };
    Diagnosis {
        cause,
        finding,
        advice: format!("{outlook}; {remedy}."),
        overhead: 0.0,
        saving: 0.0,
    }
}

/// Each of these gives a finding and a remedy.
fn elsewhere(case: &Case<'_>) -> (String, &'static str) {
    let mut parts = BTreeMap::<String, Vec<&Span>>::new();
    for &span in &case.all.0 {
        let what = match span.kind {
            SpanKind::Pinning => "Pinning memory".into(),
            SpanKind::HostWait => "Waiting for other work".into(),
            SpanKind::Closure => format!("`{}`", plain(&span.name)),
            _ => continue,
        };
        parts.entry(what).or_default().push(span);
    }
    let (idle, work) = (percent(case.share(case.idle_time())), case.work.times());
    let whose = case.worded("gpuferry's", "this process");
    let mut finding = format!("For {idle} of the time, no copy or kernel of {whose} ran.");
    let parts = parts.into_iter().map(|(what, spans)| (what, Times::of(spans)));
    for (what, times) in parts.filter(|(_, times)| case.share(times.length()) >= LEAST_NAMED) {
        let share = case.share(times.length_outside(&work));
        if share >= LEAST_NAMED {
            finding += &format!(" {what} took {}.", percent(share));
        }
    }
    (finding, "make the rest of the program faster")
}

fn kernel_bound(case: &Case<'_>) -> (String, &'static str) {
    let kernels = case.kernel_time();
    let finding = format!(
        "Kernels ran for {} of the time, and the link needs only {} for the copies.",
        percent(case.share(kernels)),
        time(case.link_floor())
    );
    // Another library's work is timed from the closure's start, so the closure's own time counts too.
    if case.all.time(|span| span.kind == SpanKind::Closure && span.run.is_some()) > kernels / 2.0 {
        let doubt = "Your function for each chunk held its thread for most of that, so the time may be the host's.";
        return (format!("{finding} {doubt}"), "make that function or its kernels faster");
    }
    (finding, "make the kernels faster")
}

fn transfer_bound(case: &Case<'_>) -> (String, &'static str) {
    let bytes = case.work.each_way(|span| span.bytes as f64);
    let moving = case.work.time(|span| !span.kind.computes()).max(1e-9);
    let share = case.link_floor() / moving;
    let finding = format!(
        "{} went up and {} came down at {} in all, which is {} of what the link allows.",
        size(bytes[UP]),
        size(bytes[DOWN]),
        rate(case.work.bytes() / moving),
        percent(share)
    );
    if share < LEAST_AT_THE_LINK {
        return (
            format!("{finding} The copies' fixed costs may be the limit."),
            "use fewer and larger copies",
        );
    }
    (finding, "move fewer bytes, or keep them on the device for more work")
}
