//! A stream of the CPU device: a thread that runs its operations in order.
#![forbid(unsafe_code)]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::backend::callback;
use crate::error::{Error, Result};

/// The moment at which a stream passed some point, once it has.
pub(super) type Mark = Arc<OnceLock<Instant>>;

/// What went wrong on the device, once something has.
pub(super) type Fault = Arc<OnceLock<Error>>;

pub(super) enum Operation {
    /// Skipped after a fault. Marks and waits are not, so every waiter wakes, and only once the
    /// work before its mark can no longer run.
    Work(Box<dyn FnOnce() -> Result<()> + Send>),
    Mark(Mark),
    Wait(Mark),
}

/// Dropping it lets the thread finish what is queued, then end.
pub(super) struct CpuStream {
    operations: Sender<Operation>,
}

impl CpuStream {
    pub(super) fn start(fault: Fault) -> Result<Self> {
        let (operations, queued) = channel();
        let run = move || {
            for operation in queued {
                callback::run(|| perform(operation, &fault));
            }
        };
        match std::thread::Builder::new().name("gpuferry-stream".into()).spawn(run) {
            Ok(_) => Ok(Self { operations }),
            Err(error) => Err(Error::NoThread { reason: error.to_string() }),
        }
    }

    pub(super) fn push(&self, operation: Operation) {
        self.operations.send(operation).expect("a stream's thread outlives its sender");
    }

    pub(super) fn mark(&self) -> Mark {
        let mark = Mark::default();
        self.push(Operation::Mark(mark.clone()));
        mark
    }
}

fn perform(operation: Operation, fault: &Fault) {
    match operation {
        Operation::Mark(mark) => drop(mark.set(Instant::now())),
        Operation::Wait(mark) => drop(mark.wait()),
        Operation::Work(work) => {
            // Showing the user's error and dropping their closure run their code too.
            let run = || {
                if fault.get().is_none() {
                    work().err().map(|error| error.to_string())
                } else {
                    None
                }
            };
            if let Some(cause) = catch_unwind(AssertUnwindSafe(run))
                .unwrap_or_else(|panic| Some(describe_panic(panic)))
            {
                let _ = fault.set(Error::DeviceLost {
                    cause,
                    remedy: "mend the kernel, and open a new device",
                });
            }
        }
    }
}

fn describe_panic(panic: Box<dyn Any + Send>) -> String {
    let message = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied());
    let cause = format!("a kernel panicked ({})", message.unwrap_or("no message"));
    // Its drop could panic again.
    std::mem::forget(panic);
    cause
}
