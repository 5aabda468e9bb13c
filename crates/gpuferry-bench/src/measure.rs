//! What the benchmarks share: timing contenders fairly, and their data.

use std::cell::Cell;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpuferry::trace::{Recording, Trace};
use gpuferry::{Device, Pod};
use gpuferry_report::{Check, Measurement, Report, milliseconds};

/// One run of one contender.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub time: Duration,
    pub right: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// Without the first run.
    pub median: Duration,
    /// Without the first run.
    pub worst: Duration,
    /// Half the distance between the quartiles, as a share of the median.
    pub spread: f64,
    pub first: Duration,
    /// Over every run.
    pub check: Check,
}

impl Timing {
    /// A figure that comes from the median, with the spread beside it.
    pub fn show(&self, figure: String) -> String {
        format!("{figure} {:>4}", format!("±{:.0}%", 100.0 * self.spread))
    }

    /// The result for such a figure.
    pub fn result(&self, name: impl Into<String>, value: f64, unit: &'static str) -> Measurement {
        let result = Measurement::new(name, value, unit, self.check).with("spread", self.spread);
        result.with("first_call_ms", milliseconds(self.first))
    }
}

/// Runs each contender once to warm up, and then `rounds` times. They take turns in a shuffled
/// order, since the link drifts and each run leaves the caches as it likes them.
pub fn contest<C: Copy>(
    contenders: &[C],
    rounds: usize,
    run: impl FnMut(C) -> Result<Sample>,
) -> Result<Vec<Timing>> {
    contest_within(Duration::MAX, contenders, rounds, run)
}

/// Like [`contest`], but a contender stops once its runs after the first have taken `allowance`.
pub fn contest_within<C: Copy>(
    allowance: Duration,
    contenders: &[C],
    rounds: usize,
    mut run: impl FnMut(C) -> Result<Sample>,
) -> Result<Vec<Timing>> {
    let mut samples = vec![Vec::<Sample>::new(); contenders.len()];
    let mut order: Vec<_> = (0..contenders.len()).collect();
    let mut shuffler = fastrand::Rng::with_seed(0);
    for _ in 0..=rounds {
        for &index in &order {
            if samples[index].iter().skip(1).map(|sample| sample.time).sum::<Duration>() < allowance
            {
                samples[index].push(run(contenders[index])?);
            }
        }
        shuffler.shuffle(&mut order);
    }
    let summarize = |samples: &Vec<Sample>| Timing {
        median: median(samples[1..].iter().map(|sample| sample.time)),
        worst: samples[1..].iter().map(|sample| sample.time).max().unwrap_or_default(),
        spread: spread(samples[1..].iter().map(|sample| sample.time)),
        first: samples[0].time,
        check: samples.iter().all(|sample| sample.right).into(),
    };
    Ok(samples.iter().map(summarize).collect())
}

fn quartiles(times: impl Iterator<Item = Duration>) -> [Duration; 3] {
    let mut times: Vec<_> = times.collect();
    times.sort();
    [1, 2, 3].map(|quarters| times.get(times.len() * quarters / 4).copied().unwrap_or_default())
}

pub fn median(times: impl Iterator<Item = Duration>) -> Duration {
    quartiles(times)[1]
}

pub fn spread(times: impl Iterator<Item = Duration>) -> f64 {
    let [low, middle, high] = quartiles(times);
    ratio(high - low, middle) / 2.0
}

thread_local! {
    /// What `traced` asks of the next `timed`, and its answer.
    static TO_RECORD: Cell<Option<(Device, String)>> = const { Cell::new(None) };
    static RECORDED: Cell<Option<gpuferry::Result<Trace>>> = const { Cell::new(None) };
}

/// Records the part of a run that is `timed`, without its preparation and its check.
pub fn traced<T>(
    device: &Device,
    name: &str,
    run: impl FnOnce() -> Result<T>,
) -> Result<(T, Trace)> {
    TO_RECORD.set(Some((device.clone(), name.into())));
    let value = run().inspect_err(|_| TO_RECORD.set(None))?;
    Ok((value, RECORDED.take().context("the run timed nothing")??))
}

/// Records one more run if the report wants traces, so that recording touches no figure.
pub fn add_trace(
    report: &mut Report,
    device: &Device,
    name: &str,
    run: impl FnOnce() -> Result<Sample>,
) -> Result<()> {
    if report.is_traced {
        let (sample, trace) = traced(device, name, run)?;
        ensure!(sample.right, "wrong bytes in the traced run of {name}; please report this");
        report.recorded.traces.push(trace);
    }
    Ok(())
}

#[cfg(test)]
pub fn is_traced() -> bool {
    let request = TO_RECORD.take();
    TO_RECORD.set(request.clone());
    request.is_some()
}

/// Times `work`, once gpuferry's workers have gone to sleep, so that waking them counts.
pub fn timed<T, E>(work: impl FnOnce() -> Result<T, E>) -> Result<(T, Duration), E> {
    let recording = TO_RECORD.take().map(|(device, name)| device.start_trace(name));
    let idle_since = Instant::now();
    while idle_since.elapsed() < Duration::from_micros(500) {
        std::hint::spin_loop();
    }
    let start = Instant::now();
    let (value, time) = (work()?, start.elapsed());
    if let Some(recording) = recording {
        RECORDED.set(Some(recording.and_then(Recording::finish)));
    }
    Ok((value, time))
}

pub fn ratio(time: Duration, other: Duration) -> f64 {
    time.as_nanos() as f64 / other.as_nanos().max(1) as f64
}

/// A `Vec` of copies of `value`, or an error rather than an abort.
pub fn filled<T: Pod>(len: usize, value: T) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).with_context(|| {
        format!("can't allocate {len} elements of {} bytes; use a smaller size", size_of::<T>())
    })?;
    values.resize(len, value);
    Ok(values)
}

pub fn same_bytes(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && all_in_parallel(a.len(), 1, |part| a[part.clone()] == b[part])
}

/// Whether `holds` for each part of `0..count`. Large checks, by the bytes that an item stands for,
/// go on several threads, as they take longer than the copies.
pub fn all_in_parallel(
    count: usize,
    item_bytes: usize,
    holds: impl Fn(Range<usize>) -> bool + Sync,
) -> bool {
    if count * item_bytes < 64 << 20 {
        return holds(0..count);
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let (part, holds) = (count.div_ceil(threads), &holds);
    std::thread::scope(|scope| {
        let start = |first: usize| {
            let check = move || holds(first..count.min(first + part));
            std::thread::Builder::new().spawn_scoped(scope, check).map_err(|_| check())
        };
        let parts: Vec<_> = (0..count).step_by(part).map(start).collect();
        parts
            .into_iter()
            .all(|part| part.map_or_else(|same| same, |thread| thread.join().unwrap_or(false)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_warm_up_is_checked_but_not_timed() {
        let mut runs = [(900, false), (3, true), (1, true), (2, true)].into_iter();
        let sample = |()| {
            Ok(runs
                .next()
                .map(|(ms, right)| Sample { time: Duration::from_millis(ms), right })
                .unwrap())
        };
        let timing = contest(&[()], 3, sample).unwrap()[0];
        assert_eq!(
            (timing.first.as_millis(), timing.median.as_millis(), timing.check),
            (900, 2, Check::Wrong)
        );
        assert_eq!(timing.show("2".into()), "2 ±50%");
    }

    #[test]
    fn one_wrong_byte_in_a_large_array_is_found() {
        let (a, mut b) = (vec![0; (64 << 20) + 9], vec![0; (64 << 20) + 9]);
        assert!(same_bytes(&a, &b));
        b[(64 << 20) + 8] = 1;
        assert!(!same_bytes(&a, &b));
    }
}
