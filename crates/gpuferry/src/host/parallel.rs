//! Shares one call's work among threads that end with the call.

/// Runs `work` on each part, on as many of `threads` as can be started. This one is among them.
pub(crate) fn share_out<T>(
    parts: impl Iterator<Item = T> + Send,
    threads: usize,
    work: impl Fn(T) + Sync,
) {
    let parts = parking_lot::Mutex::new(parts);
    let next_part = || parts.lock().next();
    let work_through = || std::iter::from_fn(next_part).for_each(&work);
    std::thread::scope(|scope| {
        // The others take over the share of a thread that fails to start.
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, work_through).ok();
        let helpers = Vec::from_iter((1..threads).filter_map(start));
        work_through();
        // The scope alone would let them end later, perhaps during a fork.
        for helper in helpers {
            helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        }
    });
}
