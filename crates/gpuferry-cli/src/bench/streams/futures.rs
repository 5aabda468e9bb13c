//! Copies of pageable memory that nobody waits for, beside the blocking call.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gpuferry::{CopyFuture, DeviceBuffer, PinnedBuffer, Stream};

use super::spin::Spin;
use crate::bench::MIB;
use crate::bench::course::Way;
use crate::bench::idle::idle_load;
use crate::bench::sheet::Sheet;
use crate::measure::{Sample, contest, filled, milliseconds, ratio, same_bytes, timed};
use crate::report::{Bound, Check, Measurement};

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
    echo: PinnedBuffer<u8>,
    /// `None` while a future owns them.
    operands: Option<(Vec<u8>, DeviceBuffer<u8>)>,
    offsets: fastrand::Rng,
}

pub(super) fn run(sheet: &mut Sheet<'_>) -> Result<()> {
    let (device, is_full) = (sheet.device, sheet.on_gpu() && !sheet.quick);
    let bytes = if is_full { 256 * MIB } else { 4 * MIB };
    let mut bench = Bench {
        stream: device.stream()?,
        kernel: Spin::new(device, 1, Duration::from_millis(if is_full { 200 } else { 20 }))?,
        data: device.pinned_zeros(bytes + SLACK)?,
        echo: device.pinned_zeros(bytes)?,
        operands: Some((filled(bytes, 0)?, device.zeros(bytes)?)),
        offsets: fastrand::Rng::with_seed(5),
    };
    bench.offsets.fill(&mut bench.data);
    let mut rows = Vec::new();
    for way in [Way::Up, Way::Down] {
        let timings = contest(&CALLS, sheet.rounds(1, 21), |(call, _)| bench.sample(call, way))?;
        let [blocking, unattended, start] = [0, 1, 2].map(|call| timings[call].median);
        let name = |what| format!("{}: {what}", way.name());
        sheet.aim(name("starting a future, ms"), milliseconds(start), Bound::AtMost(0.3));
        let rate = ratio(blocking, unattended);
        sheet.aim(name("unattended / blocking, rate"), rate, Bound::AtLeast(0.95));
        rows.extend(CALLS.iter().map(|(_, call)| format!("{}/{call}", way.name())).zip(timings));
    }
    let check = Check::from(rows.iter().all(|(_, timing)| timing.check == Check::Right));
    sheet.tabulate(&format!("{} MiB of pageable memory", bytes / MIB), "future", rows);
    if let (_, Some(ours)) = idle_load() {
        sheet.report.results.push(Measurement::new("streams/idle-cpu", ours, "%", check));
        sheet.aim("gpuferry's threads when idle again, % of a core", ours, Bound::AtMost(0.0));
    }
    drop(bench);
    Ok(device.trim()?)
}

impl Bench {
    fn sample(&mut self, call: Call, way: Way) -> Result<Sample> {
        let (mut host, mut remote) = self.operands.take().context("an earlier run failed")?;
        let part = &self.data[self.offsets.usize(..SLACK)..][..host.len()];
        // By DMA alone, which leaves the source out of the caches.
        self.stream.copy(part, &mut remote)?;
        if way == Way::Up {
            self.stream.copy(&remote, &mut host)?;
            self.stream.fill(&mut remote, 0)?;
            self.stream.synchronize()?;
        }
        if call == Call::StartBehindKernel {
            self.kernel.launch(&self.stream)?;
        }
        let (stream, time) = (&self.stream, &mut Duration::default());
        match (call, way) {
            (Call::Blocking, Way::Up) => *time = timed(|| stream.copy(&host, &mut remote))?.1,
            (Call::Blocking, _) => *time = timed(|| stream.copy(&remote, &mut host))?.1,
            (_, Way::Up) => {
                ((host, remote), *time) =
                    time_future(call, || Ok(stream.copy_async(host, remote)?))?
            }
            _ => {
                ((remote, host), *time) =
                    time_future(call, || Ok(stream.copy_async(remote, host)?))?
            }
        }
        if way == Way::Up {
            stream.copy(&remote, &mut self.echo)?;
        }
        let right = same_bytes(if way == Way::Up { &self.echo } else { &host }, part);
        self.operands = Some((host, remote));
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
