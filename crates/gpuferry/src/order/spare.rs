//! Idle queues, for calls that need one to themselves.

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;

use super::queue::{Queue, Urgency};
use crate::backend::{SharedBackend, StreamTraits, callback};
use crate::error::Result;

pub(crate) struct SpareQueues {
    backend: SharedBackend,
    idle: Mutex<Vec<Arc<Queue>>>,
}

/// A queue on loan. Dropping the lease waits for the queue's work.
pub(crate) struct Lease<'a> {
    queue: Arc<Queue>,
    lender: &'a SpareQueues,
}

impl SpareQueues {
    pub(crate) fn new(backend: SharedBackend) -> Self {
        Self { backend, idle: Mutex::default() }
    }

    pub(crate) fn lease(&self) -> Result<Lease<'_>> {
        callback::forbid()?;
        let idle = self.idle.lock().pop();
        let queue =
            idle.map_or_else(|| Queue::internal(&self.backend, "pipeline").map(Arc::new), Ok)?;
        Ok(Lease { queue, lender: self })
    }

    /// Only queues of the default priority are kept, as an urgent one slows the other copies.
    pub(crate) fn lease_with_priority(&self, priority: i32) -> Result<Lease<'_>> {
        if priority == 0 {
            return self.lease();
        }
        let traits = StreamTraits { blocking: false, priority };
        let queue = Queue::new(&self.backend, "pipeline", traits, Urgency::of(traits))?;
        Ok(Lease { queue: Arc::new(queue), lender: self })
    }
}

impl Deref for Lease<'_> {
    type Target = Arc<Queue>;

    fn deref(&self) -> &Arc<Queue> {
        &self.queue
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        if self.queue.drain().is_ok() && self.queue.traits().priority == 0 {
            self.lender.idle.lock().push(self.queue.clone());
        }
    }
}
