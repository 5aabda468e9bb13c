//! What an idle process costs.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::measure::ratio;

/// The use of the CPU while this thread sleeps, in percent of one core: by the whole process, the
/// driver's threads included, and by gpuferry's threads.
pub(super) fn idle_load() -> (f64, Option<f64>) {
    let process_time =
        || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
    std::thread::sleep(Duration::from_millis(10));
    let (ours_before, process_before, start) = (our_threads_time(), process_time(), Instant::now());
    std::thread::sleep(Duration::from_millis(500));
    let (elapsed, process) = (start.elapsed(), process_time() - process_before);
    let ours =
        our_threads_time().zip(ours_before).map(|(after, before)| after.saturating_sub(before));
    (100.0 * ratio(process, elapsed), ours.map(|ours| 100.0 * ratio(ours, elapsed)))
}

/// `None` where the system doesn't tell.
fn our_threads_time() -> Option<Duration> {
    let run_time = |task: std::fs::DirEntry| {
        let read = |file| std::fs::read_to_string(task.path().join(file)).ok();
        read("comm").filter(|name| name.starts_with("gpuferry-"))?;
        read("schedstat")?.split(' ').next()?.parse().ok().map(Duration::from_nanos)
    };
    std::fs::read_dir("/proc/self/task")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(run_time)
        .reduce(|sum, time| sum + time)
}
