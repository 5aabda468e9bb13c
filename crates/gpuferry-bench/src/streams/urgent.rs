//! A small copy while a bulk copy moves the same way on another stream.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gpuferry::trace::MemoryKind;
use gpuferry::{Device, DeviceBuffer, PinnedBuffer, Priority, Stream};
use gpuferry_report::{Bound, gigabytes_per_second, milliseconds};

use crate::direction::Direction;
use crate::measure::{
    Sample, Timing, add_trace, contest, filled, median, ratio, same_bytes, spread, timed,
};
use crate::section::Section;
use crate::sizes::{GIB, MIB};

/// How far a copy's source can move, so that stale bytes can't pass for fresh ones.
const SLACK: usize = MIB;

/// What happens beside the bulk copy: a small copy at some priority, or nothing.
type Rival = Option<(Priority, MemoryKind)>;

const RIVALS: [Rival; 4] = [
    None,
    Some((Priority::Normal, MemoryKind::Pinned)),
    Some((Priority::High, MemoryKind::Pinned)),
    Some((Priority::High, MemoryKind::Ordinary)),
];

/// The memory for the copies of one size.
struct Cargo {
    bytes: usize,
    data: Vec<u8>,
    /// Both hold `data` for uploads.
    pageable: Vec<u8>,
    pinned: PinnedBuffer<u8>,
    /// It holds `data` for downloads.
    on_device: DeviceBuffer<u8>,
    read_back: PinnedBuffer<u8>,
    offset: usize,
}

pub(super) fn run(section: &mut Section<'_>) -> Result<()> {
    let device = section.device;
    let bytes = match (section.on_gpu(), section.quick) {
        (true, false) => GIB,
        (true, true) => 64 * MIB,
        (false, _) => 32 * MIB,
    };
    let mut bulk = Cargo::new(device, bytes)
        .context("can't set the benchmark up (--quick needs less memory)")?;
    let (mut small, stream) = (Cargo::new(device, MIB)?, device.stream()?);
    let (mut latencies, mut rates) = (Vec::new(), Vec::new());
    for direction in [Direction::Up, Direction::Down] {
        bulk.prepare(&stream, direction)?;
        small.prepare(&stream, direction)?;
        for memory in [MemoryKind::Pinned, MemoryKind::Ordinary] {
            let mut bulk_times = RIVALS.map(|_| Vec::new());
            let timings = contest(&[0, 1, 2, 3], section.rounds(3, 15), |index| {
                // The small copy starts at a random moment in the first half of the bulk one.
                let span = bulk_times[0].last().copied().unwrap_or(Duration::ZERO);
                let delay =
                    span.mul_f64(0.1 + 0.4 * fastrand::Rng::with_seed(bulk.offset as u64).f64());
                let (bulk_time, sample) = compete(
                    &stream,
                    direction,
                    (&mut bulk, memory),
                    &mut small,
                    RIVALS[index],
                    delay,
                )?;
                bulk_times[index].push(bulk_time);
                Ok(sample)
            })?;

            let (name, delay) =
                (format!("streams/urgent/{}/{memory}", direction.name()), bulk_times[0][1] / 4);
            add_trace(section.report, device, &name, || {
                Ok(compete(&stream, direction, (&mut bulk, memory), &mut small, RIVALS[2], delay)?
                    .1)
            })?;

            let (label, alone) = (
                format!("{}/{memory}", direction.name()),
                median(bulk_times[0][1..].iter().copied()),
            );
            for ((rival, timing), times) in RIVALS.into_iter().zip(timings).zip(&bulk_times) {
                let (name, time) =
                    (format!("{label}/{}", rival_name(rival)), median(times[1..].iter().copied()));
                let rate = gigabytes_per_second(bytes, time);
                let of_bulk = Timing {
                    spread: spread(times[1..].iter().copied()),
                    first: times[0],
                    ..timing
                };
                let result = of_bulk.result(format!("streams/bulk/{name}"), rate, "GB/s");
                section.report.results.push(result.with("bytes", bytes));
                rates.push(vec![
                    name.clone(),
                    of_bulk.show(format!("{rate:.2}")),
                    format!("{:.3}", ratio(alone, time)),
                    timing.check.to_string(),
                ]);
                if matches!(rival, Some((Priority::High, _))) {
                    let most = if memory == MemoryKind::Pinned { 0.5 } else { 1.0 };
                    section.aim(
                        format!("{name}: urgent copy, ms"),
                        milliseconds(timing.median),
                        Bound::AtMost(most),
                    );
                    section.aim(
                        format!("{name}: bulk / alone, rate"),
                        ratio(alone, time),
                        Bound::AtLeast(0.9),
                    );
                }
                latencies.extend(rival.map(|_| (name, timing)));
            }
        }
    }
    section.tabulate(
        &format!("1 MiB behind {} MiB (direction/bulk/small)", bytes / MIB),
        "urgent",
        latencies,
    );
    section.report.table(&["the bulk copy meanwhile", "GB/s", "of its rate alone", "bytes"], rates);
    Ok(())
}

/// Returns the bulk copy's time, and the small one's with the check of both.
fn compete(
    stream: &Stream,
    direction: Direction,
    (bulk, bulk_memory): (&mut Cargo, MemoryKind),
    small: &mut Cargo,
    rival: Rival,
    delay: Duration,
) -> Result<(Duration, Sample)> {
    // It exists for this run only, so the baseline's bulk copy is not sliced.
    let build = |(priority, memory)| {
        stream.device().stream_builder().priority(priority).build().map(|made| (made, memory))
    };
    let (rival, ready) = (rival.map(build).transpose()?, Barrier::new(2));
    let race = || {
        std::thread::scope(|scope| {
            let beside = std::thread::Builder::new().spawn_scoped(scope, || {
                ready.wait();
                std::thread::sleep(delay);
                rival.as_ref().map_or(Ok(Duration::ZERO), |(stream, memory)| {
                    small.copy(stream, direction, *memory)
                })
            })?;
            ready.wait();
            let bulk_time = bulk.copy(stream, direction, bulk_memory)?;
            anyhow::Ok((
                bulk_time,
                beside.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?,
            ))
        })
    };
    let ((bulk_time, small_time), _) = timed(race)?;
    let small_is_right =
        rival.map_or(Ok(true), |(_, memory)| small.is_right(stream, direction, memory))?;
    Ok((
        bulk_time,
        Sample {
            time: small_time,
            right: small_is_right & bulk.is_right(stream, direction, bulk_memory)?,
        },
    ))
}

impl Cargo {
    fn new(device: &Device, bytes: usize) -> Result<Self> {
        let mut data = filled(bytes + SLACK, 0)?;
        fastrand::Rng::with_seed(bytes as u64).fill(&mut data);
        Ok(Self {
            bytes,
            pageable: filled(data.len(), 0)?,
            pinned: device.pinned_zeros(data.len())?,
            on_device: device.zeros(data.len())?,
            read_back: device.pinned_zeros(bytes)?,
            offset: 0,
            data,
        })
    }

    fn prepare(&mut self, stream: &Stream, direction: Direction) -> Result<()> {
        self.pageable.copy_from_slice(&self.data);
        self.pinned.copy_from_slice(&self.data);
        if direction == Direction::Down {
            stream.copy(&self.data, &mut self.on_device)?;
        }
        Ok(())
    }

    /// Copies another part of the data to the front of the other side, and gives the time.
    fn copy(
        &mut self,
        stream: &Stream,
        direction: Direction,
        memory: MemoryKind,
    ) -> Result<Duration> {
        self.offset = (self.offset + 256) % SLACK;
        let part = self.offset..self.offset + self.bytes;
        let host = if memory == MemoryKind::Pinned {
            &mut self.pinned[..]
        } else {
            &mut self.pageable[..]
        };
        let start = Instant::now();
        match direction {
            Direction::Up => stream.copy(&host[part], self.on_device.slice_mut(..self.bytes)?),
            _ => stream.copy(self.on_device.slice(part)?, &mut host[..self.bytes]),
        }?;
        Ok(start.elapsed())
    }

    fn is_right(
        &mut self,
        stream: &Stream,
        direction: Direction,
        memory: MemoryKind,
    ) -> Result<bool> {
        let arrived = match (direction, memory) {
            (Direction::Up, _) => stream
                .copy(self.on_device.slice(..self.bytes)?, &mut self.read_back)
                .map(|_| &self.read_back[..])?,
            (_, MemoryKind::Pinned) => &self.pinned[..self.bytes],
            _ => &self.pageable[..self.bytes],
        };
        Ok(same_bytes(arrived, &self.data[self.offset..][..self.bytes]))
    }
}

fn rival_name(rival: Rival) -> String {
    match rival {
        None => "alone".into(),
        Some((Priority::High, memory)) => format!("high-{memory}"),
        Some((_, memory)) => format!("normal-{memory}"),
    }
}
