//! Names what limits a trace's work.
//!
//! Each fault has a function that finds the spans it concerns, and says what they would take once
//! it is mended. The fault with the largest gain wins. If none gains enough, a limit is named.

mod copies;
mod limits;
mod model;
mod overlap;
#[cfg(test)]
mod tests;

use std::fmt;
use std::time::Duration;

use serde::{Serialize, Serializer};

use self::model::{Work, way};
use super::times::Times;
use super::words::percent;
use super::{Machine, MemoryKind, Span, SpanKind, Trace};

/// The link drifts by as much.
const LEAST_GAIN: f64 = 1.1;
/// A gap of up to this many seconds between two pieces of work is the calls' own cost.
const CALL_GAP: f64 = 50e-6;

/// The most of a loss that is put down to the recording rather than to the program.
const MOST_OVERHEAD: f64 = 0.75;

/// What limits the work. It displays as its name in JSON, such as `kernel-bound`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Cause {
    /// The link is the limit.
    TransferBound,
    /// The kernels are the limit.
    KernelBound,
    /// Uploads and downloads are the limit, and the device can't overlap them with each other.
    OneCopyEngine,
    /// Most of the time goes to something that gpuferry doesn't see.
    Elsewhere,
    /// Staging's host copies can't keep up with the link.
    HostBound,
    /// Pageable memory takes the driver's own route.
    DriverRoute,
    /// Calls that wait keep uploads, kernels and downloads apart.
    BlockingCalls,
    /// The legacy default stream takes turns with other streams.
    LegacyStream,
    /// They are queued without waiting, but each comes after the other.
    NoOverlap,
    /// Many copies are too small for their fixed cost.
    SmallCopies,
    /// The padding of pitched buffers crosses the link.
    Padding,
    /// Rows are too narrow for the link's rate.
    NarrowRows,
    /// A pipeline has too few chunks, or too few at once, to overlap them.
    TooFewChunks,
    /// A pipeline's chunks are too small for their fixed cost.
    TooManyChunks,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Where a [`Trace`]'s time went, and the one thing to change first.
///
/// Shares are of `elapsed`, and add up to more than 1 where work overlaps. Later releases may word
/// and estimate better; a program should go by `cause`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// What limits the work.
    pub cause: Cause,
    /// The evidence, in a sentence or two.
    pub finding: String,
    /// What to change, or that nothing can be gained.
    pub advice: String,
    /// How many times faster the traced stretch should get by that; 1 if nothing can be gained.
    pub gain: f64,
    /// As [`Trace::elapsed`].
    #[serde(rename = "elapsed_ms", serialize_with = "milliseconds")]
    pub elapsed: Duration,
    /// The longer of the kernels' time and the link's for the useful bytes, both ways at once.
    #[serde(rename = "floor_ms", serialize_with = "milliseconds")]
    pub floor: Duration,
    /// The share of the time in which bytes went up the link.
    pub upload_share: f64,
    /// The share in which a kernel, a fill or a copy within the device ran.
    pub kernel_share: f64,
    /// The share in which bytes came down the link.
    pub download_share: f64,
    /// The share in which none of these nor a host copy ran, but for the gaps between calls.
    pub idle_share: f64,
    /// From 0 if those three took turns, to 1 if the longest hid the others. `None` with only one.
    pub overlap: Option<f64>,
}

fn milliseconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_secs_f64() * 1e3)
}

/// Whether it is a thread's time in a blocking copy, and too short to be a wait for other work.
fn is_brief_call(span: &Span) -> bool {
    span.kind == SpanKind::HostWait
        && span.blocking
        && span.duration().as_secs_f64() < 10.0 * CALL_GAP
}

/// A trace under examination.
struct Case<'a> {
    machine: &'a Machine,
    all: Work<'a>,
    /// What the device and the workers did.
    work: Work<'a>,
    elapsed: f64,
    /// As `Work::net_kernel_time`.
    kernels: f64,
    /// What recording cost for each span on the device.
    overhead: f64,
}

/// A cause, and what mending it would do.
struct Diagnosis {
    cause: Cause,
    finding: String,
    advice: String,
    /// The part of the trace's time that recording the spans concerned added.
    overhead: f64,
    saving: f64,
}

impl Trace {
    /// Compares the spans with what this machine's link can do.
    pub fn verdict(&self) -> Verdict {
        let case = Case::new(self);
        let faults = [
            copies::driver_route(&case),
            copies::small_copies(&case),
            copies::padding(&case),
            copies::narrow_rows(&case),
            copies::host_bound(&case),
            overlap::serial(&case),
        ];
        let faults = faults.into_iter().flatten().chain(overlap::pipelines(&case));
        let worst = faults.max_by(|a, b| case.gain(a).total_cmp(&case.gain(b)));
        let mut diagnosis = worst.filter(|fault| case.gain(fault) >= LEAST_GAIN);
        if let Some(fault) = diagnosis
            .as_mut()
            .filter(|_| case.share(case.kernels) > 0.5 && case.kernels > case.link_floor())
        {
            fault.finding += &format!(
                " Kernels took {}, and will remain the limit.",
                percent(case.share(case.kernels))
            );
        }
        let diagnosis = diagnosis.unwrap_or_else(|| limits::limit(&case));

        let [up, down] = [SpanKind::Upload, SpanKind::Download]
            .map(|kind| case.work.time(|span| span.kind == kind));
        let (kernels, busy) =
            (case.kernel_time(), case.work.time(|span| !span.kind.is_host_copy()));
        let (sum, longest) = (up + kernels + down, up.max(kernels).max(down));
        Verdict {
            gain: case.gain(&diagnosis),
            cause: diagnosis.cause,
            finding: diagnosis.finding,
            advice: diagnosis.advice,
            elapsed: self.elapsed(),
            floor: Duration::try_from_secs_f64(case.floor()).unwrap_or_default(),
            upload_share: case.share(up),
            kernel_share: case.share(kernels),
            download_share: case.share(down),
            idle_share: case.share(case.idle_time()),
            overlap: (sum > longest).then(|| ((sum - busy) / (sum - longest)).clamp(0.0, 1.0)),
        }
    }
}

impl<'a> Case<'a> {
    fn new(trace: &'a Trace) -> Self {
        let all = Work(trace.spans.iter().collect());
        let work = all.only(|span| span.kind.is_work());
        let on_device = work.only(|span| !span.kind.is_host_copy()).0.len();
        let overhead = trace.overhead.as_secs_f64() / on_device.max(1) as f64;
        Self {
            kernels: work.net_kernel_time(),
            machine: &trace.machine,
            all,
            work,
            elapsed: trace.elapsed().as_secs_f64(),
            overhead,
        }
    }

    /// The first is for users of gpuferry's calls, and the second for a program under `gpuferry exec`.
    fn worded(&self, in_our_terms: &'static str, in_cudas: &'static str) -> &'static str {
        if self.machine.interposed { in_cudas } else { in_our_terms }
    }

    fn share(&self, time: f64) -> f64 {
        if self.elapsed > 0.0 { (time / self.elapsed).clamp(0.0, 1.0) } else { 0.0 }
    }

    fn gain(&self, diagnosis: &Diagnosis) -> f64 {
        let before = self.elapsed - diagnosis.overhead;
        let after = (before - diagnosis.saving).max(self.floor());
        if after > 0.0 { (before / after).max(1.0) } else { 1.0 }
    }

    fn kernel_time(&self) -> f64 {
        self.work.time(|span| span.kind.computes())
    }

    fn idle_time(&self) -> f64 {
        let active = self.all.only(|span| span.kind.is_work() || is_brief_call(span));
        self.elapsed - active.times().bridged(CALL_GAP).length()
    }

    /// The least time for the useful bytes in each direction alone.
    fn link_times(&self) -> [f64; 2] {
        let rate = |span: &Span| self.machine.link.rate(way(span), MemoryKind::Pinned);
        self.work.each_way(|span| span.bytes.saturating_sub(span.padding_bytes) as f64 / rate(span))
    }

    /// The link may have been faster than when it was measured.
    fn link_floor(&self) -> f64 {
        let measured = self.machine.together(self.link_times(), MemoryKind::Pinned);
        measured.min(self.work.time(|span| span.kind.crosses_link()))
    }

    fn floor(&self) -> f64 {
        self.link_floor().max(self.kernels)
    }

    /// What the trace would lose if the `concerned` work, which runs at `times`, took only `mended`.
    /// Time that other work hides is no gain.
    fn saving(&self, concerned: impl Fn(&Span) -> bool, times: &Times, mended: f64) -> f64 {
        let others = self.work.only(|span| !concerned(span)).times();
        times.length_outside(&others).min(times.length() - mended)
    }

    fn overhead_of(&self, work: &Work<'_>) -> f64 {
        let on_device = |span: &&&Span| span.kind.computes() || span.kind.crosses_link();
        self.overhead * work.0.iter().filter(on_device).count() as f64
    }
}
