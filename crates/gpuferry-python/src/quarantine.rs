//! Holds dropped memory that another library may still use, on a stream that we don't know.
//!
//! Only an event of the whole device proves that such work has ended. Recording one spoils a graph
//! capture, so a drop only files the memory, and the package calls `mark` where it sees no capture.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpuferry::{Device, Event, Result};
use parking_lot::Mutex;

/// Less than this is left to wait, which keeps marks rare.
const LEAST_MARKED_BYTES: usize = 16 << 20;
const LEAST_MARKED_BLOCKS: usize = 256;
/// An idle GPU passes a mark well within this time.
const PATIENCE: Duration = Duration::from_micros(100);

/// Its lock is never held across a driver call, as a drop must not wait for one.
#[derive(Default)]
pub(crate) struct Quarantine(Mutex<State>);

#[derive(Default)]
struct State {
    unmarked: Batch,
    /// The oldest first.
    marked: VecDeque<(Arc<Event>, Batch)>,
}

#[derive(Default)]
struct Batch {
    blocks: Vec<Box<dyn Send>>,
    bytes: usize,
}

impl Quarantine {
    /// It calls neither the driver nor Python, so any thread may call it at any time.
    pub(crate) fn hold(&self, block: impl Send + 'static, bytes: usize) {
        let unmarked = &mut self.0.lock().unmarked;
        unmarked.blocks.push(Box::new(block));
        unmarked.bytes += bytes;
    }

    pub(crate) fn wants_mark(&self) -> bool {
        let Batch { blocks, bytes } = &self.0.lock().unmarked;
        *bytes >= LEAST_MARKED_BYTES || blocks.len() >= LEAST_MARKED_BLOCKS
    }

    /// Marks the work that the blocks so far have to outlast.
    pub(crate) fn mark(&self, device: &Device) -> Result<()> {
        let batch = std::mem::take(&mut self.0.lock().unmarked);
        let event = match device.record() {
            Ok(event) => event,
            Err(error) => {
                self.hold(batch.blocks, batch.bytes);
                return Err(error);
            }
        };
        let started = Instant::now();
        while matches!(event.is_complete(), Ok(false)) && started.elapsed() < PATIENCE {}
        self.0.lock().marked.push_back((Arc::new(event), batch));
        Ok(())
    }

    /// Drops the blocks whose mark has been passed. It doesn't wait, but gives the oldest mark that
    /// is left if `most_bytes` or more are marked.
    pub(crate) fn release(&self, most_bytes: usize) -> Option<Arc<Event>> {
        let pop = || self.0.lock().marked.pop_front();
        while let Some((event, batch)) = pop() {
            if !matches!(event.is_complete(), Ok(true)) {
                let marked = &mut self.0.lock().marked;
                marked.push_front((event.clone(), batch));
                let bytes: usize = marked.iter().map(|(_, batch)| batch.bytes).sum();
                return (bytes >= most_bytes).then_some(event);
            }
        }
        None
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // Nothing is left to prove that their work has ended.
        std::mem::forget((std::mem::take(&mut self.unmarked), std::mem::take(&mut self.marked)));
    }
}
