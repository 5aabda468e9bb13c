//! Copies of pageable memory that nobody waits for, beside the blocking call.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gpuferry::{CopyFuture, DeviceBuffer, PinnedBuffer, Stream};
use gpuferry_report::{Bound, Check, Measurement, milliseconds};

use super::spin::Spin;
use crate::direction::Direction;
use crate::idle::idle_load;
use crate::measure::{Sample, contest, filled, ratio, same_bytes, timed};
use crate::section::Section;
use crate::sizes::MIB;

/// Each run's data starts somewhere within this much of one random array.
const SLACK: usize = 16 * MIB;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Call {
    Blocking,
    /// From the start of a future to its waker's call, while the caller sleeps.
    Unattended,
    /// Only the start of a future, on a stream that a long kernel holds.
    StartBehindKernel,
}

const CALLS: [(Call, &str); 3] = [
    (Call::Blocking, "blocking"),
    (Call::Unattended, "unattended"),
    (Call::StartBehindKernel, "start-behind-kernel"),
];

struct Bench {
    stream: Stream,
    kernel: Spin,
    data: PinnedBuffer<u8>,
    /// Where uploads are read back to.
    read_back: PinnedBuffer<u8>,
    /// `None` while a future owns them.
    operands: Option<(Vec<u8>, DeviceBuffer<u8>)>,
    offsets: fastrand::Rng,
}

pub(super) fn run(section: &mut Section<'_>) -> Result<()> {
    let (device, is_full) = (section.device, section.on_gpu() && !section.quick);
    let bytes = if is_full { 256 * MIB } else { 4 * MIB };
    let mut bench = Bench {
        stream: device.stream()?,
        kernel: Spin::new(device, 1, Duration::from_millis(if is_full { 200 } else { 20 }))?,
        data: device.pinned_zeros(bytes + SLACK)?,
        read_back: device.pinned_zeros(bytes)?,
        operands: Some((filled(bytes, 0)?, device.zeros(bytes)?)),
        offsets: fastrand::Rng::with_seed(5),
    };
    bench.offsets.fill(&mut bench.data);
    let mut rows = Vec::new();
    for direction in [Direction::Up, Direction::Down] {
        let timings =
            contest(&CALLS, section.rounds(1, 21), |(call, _)| bench.sample(call, direction))?;
        let [blocking, unattended, start] = [0, 1, 2].map(|call| timings[call].median);
        let name = |what| format!("{}: {what}", direction.name());
        section.aim(name("starting a future, ms"), milliseconds(start), Bound::AtMost(0.3));
        let rate = ratio(blocking, unattended);
        section.aim(name("unattended / blocking, rate"), rate, Bound::AtLeast(0.95));
        rows.extend(
            CALLS.iter().map(|(_, call)| format!("{}/{call}", direction.name())).zip(timings),
        );
    }
    let check = Check::from(rows.iter().all(|(_, timing)| timing.check == Check::Right));
    section.tabulate(&format!("{} MiB of pageable memory", bytes / MIB), "future", rows);
    if let (_, Some(ours)) = idle_load() {
        section.report.results.push(Measurement::new("streams/idle-cpu", ours, "%", check));
        section.aim("gpuferry's threads when idle again, % of a core", ours, Bound::AtMost(0.0));
    }
    drop(bench);
    Ok(device.trim()?)
}

impl Bench {
    fn sample(&mut self, call: Call, direction: Direction) -> Result<Sample> {
        let (mut host, mut copier) = self.operands.take().context("an earlier run failed")?;
        let part = &self.data[self.offsets.usize(..SLACK)..][..host.len()];
        // By DMA alone, which leaves the source out of the caches.
        self.stream.copy(part, &mut copier)?;
        if direction == Direction::Up {
            self.stream.copy(&copier, &mut host)?;
            self.stream.fill(&mut copier, 0)?;
            self.stream.synchronize()?;
        }
        if call == Call::StartBehindKernel {
            self.kernel.launch(&self.stream)?;
        }
        let (stream, time) = (&self.stream, &mut Duration::default());
        match (call, direction) {
            (Call::Blocking, Direction::Up) => *time = timed(|| stream.copy(&host, &mut copier))?.1,
            (Call::Blocking, _) => *time = timed(|| stream.copy(&copier, &mut host))?.1,
            (_, Direction::Up) => {
                ((host, copier), *time) =
                    time_future(call, || Ok(stream.copy_async(host, copier)?))?
            }
            _ => {
                ((copier, host), *time) =
                    time_future(call, || Ok(stream.copy_async(copier, host)?))?
            }
        }
        if direction == Direction::Up {
            stream.copy(&copier, &mut self.read_back)?;
        }
        let right =
            same_bytes(if direction == Direction::Up { &self.read_back } else { &host }, part);
        self.operands = Some((host, copier));
        Ok(Sample { time: *time, right })
    }
}

/// Sleeps until the copy has ended, so that this thread has no part in it.
fn time_future<B>(
    call: Call,
    start: impl FnOnce() -> Result<CopyFuture<B>>,
) -> Result<(B, Duration)> {
    let (sender, ends) = channel();
    let waker = Waker::from(Arc::new(SendTime(sender)));
    let ((began, future), start_time) = timed(|| anyhow::Ok((Instant::now(), start()?)))?;
    future.wake_at_end(&waker);
    let whole_time = ends.recv()? - began;
    let operands = future.wait().map_err(gpuferry::Error::from)?;
    Ok((operands, if call == Call::Unattended { whole_time } else { start_time }))
}

struct SendTime(Sender<Instant>);

impl Wake for SendTime {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(Instant::now());
    }
}
