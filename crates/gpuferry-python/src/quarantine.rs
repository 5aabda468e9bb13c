//! Holds dropped memory that another library may still use, on a stream that we don't know.
//!
//! Only an event of the whole device proves that such work has ended. Recording one spoils a graph
//! capture, so a drop only files the memory, and the package calls `mark` where it sees no capture.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use gpuferry::{Device, Event, Result};
use parking_lot::Mutex;

/// Less than this is left to wait, which keeps marks rare.
const LEAST_MARKED_BYTES: usize = 16 << 20;
const LEAST_MARKED_BLOCKS: usize = 256;
/// An idle GPU passes a mark well within this time.
const PATIENCE: Duration = Duration::from_micros(100);

type Blocks = Vec<Box<dyn Send>>;

#[derive(Default)]
pub(crate) struct Quarantine(Mutex<State>);

#[derive(Default)]
struct State {
    unmarked: Blocks,
    unmarked_bytes: usize,
    /// The oldest first.
    marked: VecDeque<(Event, Blocks)>,
}

impl Quarantine {
    /// It calls neither the driver nor Python, so any thread may call it at any time.
    pub(crate) fn hold(&self, block: impl Send + 'static, bytes: usize) {
        let mut state = self.0.lock();
        state.unmarked.push(Box::new(block));
        state.unmarked_bytes += bytes;
    }

    pub(crate) fn wants_mark(&self) -> bool {
        let state = self.0.lock();
        state.unmarked_bytes >= LEAST_MARKED_BYTES || state.unmarked.len() >= LEAST_MARKED_BLOCKS
    }

    /// Marks the work that the blocks so far have to outlast. With `wait`, it releases them too.
    pub(crate) fn mark(&self, device: &Device, wait: bool) -> Result<()> {
        let blocks = {
            let mut state = self.0.lock();
            state.unmarked_bytes = 0;
            std::mem::take(&mut state.unmarked)
        };
        let event = match device.record() {
            Ok(event) => event,
            Err(error) => {
                self.0.lock().unmarked.extend(blocks);
                return Err(error);
            }
        };
        let started = Instant::now();
        while matches!(event.is_complete(), Ok(false)) && started.elapsed() < PATIENCE {}
        let waited = if wait { event.synchronize() } else { Ok(()) };
        self.0.lock().marked.push_back((event, blocks));
        self.release();
        waited
    }

    /// Drops the blocks whose mark has been passed. It doesn't wait.
    pub(crate) fn release(&self) {
        // The driver is asked under no lock, as a drop must never wait for it.
        let pop = || self.0.lock().marked.pop_front();
        while let Some((event, blocks)) = pop() {
            if !matches!(event.is_complete(), Ok(true)) {
                return self.0.lock().marked.push_front((event, blocks));
            }
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // Nothing is left to prove that their work has ended.
        std::mem::forget((std::mem::take(&mut self.unmarked), std::mem::take(&mut self.marked)));
    }
}
