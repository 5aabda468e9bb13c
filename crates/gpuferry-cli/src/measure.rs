//! What the benchmarks share: timing contenders fairly, and their data.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gpuferry::Pod;

use crate::report::Check;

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
    pub first: Duration,
    /// Over every run.
    pub check: Check,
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
        first: samples[0].time,
        check: samples.iter().all(|sample| sample.right).into(),
    };
    Ok(samples.iter().map(summarize).collect())
}

pub fn median(times: impl Iterator<Item = Duration>) -> Duration {
    let mut times: Vec<_> = times.collect();
    times.sort();
    times.get(times.len() / 2).copied().unwrap_or_default()
}

/// Times `work`, once gpuferry's workers have gone to sleep, so that waking them counts.
pub fn timed<T, E>(work: impl FnOnce() -> Result<T, E>) -> Result<(T, Duration), E> {
    let idle_since = Instant::now();
    while idle_since.elapsed() < Duration::from_micros(500) {
        std::hint::spin_loop();
    }
    let start = Instant::now();
    let value = work()?;
    Ok((value, start.elapsed()))
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

pub fn gigabytes_per_second(bytes: usize, time: Duration) -> f64 {
    bytes as f64 / time.as_nanos().max(1) as f64
}

pub fn ratio(time: Duration, other: Duration) -> f64 {
    time.as_nanos() as f64 / other.as_nanos().max(1) as f64
}

/// An ordinary `Vec` of copies of `value`, or an error rather than an abort.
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
    }

    #[test]
    fn one_wrong_byte_in_a_large_array_is_found() {
        let (a, mut b) = (vec![0; (64 << 20) + 9], vec![0; (64 << 20) + 9]);
        assert!(same_bytes(&a, &b));
        b[(64 << 20) + 8] = 1;
        assert!(!same_bytes(&a, &b));
    }
}
