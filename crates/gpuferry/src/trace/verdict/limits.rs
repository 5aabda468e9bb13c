//! What limits work that has no fault worth mending.

use super::{Case, Cause, Diagnosis, LEAST_GAIN};
use crate::trace::SpanKind;
use crate::trace::link::{DOWN, UP};
use crate::trace::words::{percent, rate, size, time};

pub(super) fn limit(case: &Case<'_>) -> Diagnosis {
    let (kernels, link) = (case.kernels, case.link_floor());
    let [up, down] = case.link_times();
    let (cause, finding, remedy) = if case.work.0.is_empty() {
        (
            Cause::Elsewhere,
            "No copy or kernel went through gpuferry.".into(),
            "record while some do",
        )
    } else if case.share(case.idle_time()) > 0.5 {
        (
            Cause::Elsewhere,
            elsewhere(case),
            "look at what the program does between gpuferry's calls",
        )
    } else if kernels > link {
        (Cause::KernelBound, kernel_bound(case), "make the kernels faster")
    } else if case.machine.copy_engines < 2 && link >= LEAST_GAIN * up.max(down).max(kernels) {
        let finding = format!(
            "The device has one copy engine, so uploads ({}) and downloads ({}) take turns.",
            time(up),
            time(down)
        );
        (Cause::OneCopyEngine, finding, "move fewer bytes, or use a device with two copy engines")
    } else {
        (
            Cause::TransferBound,
            transfer_bound(case),
            "move fewer bytes, or keep them on the device for more work",
        )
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

fn elsewhere(case: &Case<'_>) -> String {
    let idle = percent(case.share(case.idle_time()));
    let mut finding = format!("For {idle} of the time, no copy or kernel of gpuferry's ran.");
    for (kind, what) in
        [(SpanKind::Pinning, "Pinning memory"), (SpanKind::HostWait, "Waiting for other work")]
    {
        let share = case.share(
            case.all.only(|span| span.kind == kind).times().length_outside(&case.work.times()),
        );
        if share >= 0.1 {
            finding += &format!(" {what} took {}.", percent(share));
        }
    }
    finding
}

fn kernel_bound(case: &Case<'_>) -> String {
    let kernels = case.kernel_time();
    let mut finding = format!(
        "Kernels ran for {} of the time, and the link needs only {} for the copies.",
        percent(case.share(kernels)),
        time(case.link_floor())
    );
    // Another library's work is timed from the closure's start, so the closure's own time counts too.
    if case.all.time(|span| span.kind == SpanKind::Closure) > kernels / 2.0 {
        finding += " A pipeline's closure held its thread for most of that, so the time may be the host's.";
    }
    finding
}

fn transfer_bound(case: &Case<'_>) -> String {
    let bytes = case.work.each_way(|span| span.bytes as f64);
    let moving = case.work.time(|span| !span.kind.computes()).max(1e-9);
    format!(
        "{} went up and {} came down at {} in all, which is {} of what the link allows.",
        size(bytes[UP]),
        size(bytes[DOWN]),
        rate(case.work.bytes() / moving),
        percent(case.link_floor() / moving)
    )
}
