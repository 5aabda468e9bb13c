//! Whether the CPU device may go on: its first fault, and the history that reveals a race.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use super::clock::Clock;
use super::history::{Actor, History};
use crate::backend::{Access, callback};
use crate::error::{Error, Result};
use crate::host::backoff;
use crate::host::process::ProcessId;

/// A kernel may be waiting for a program that has moved on.
const LONGEST_LAST_WAIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Monitor {
    fault: OnceLock<Error>,
    /// Whether a call has returned the fault.
    told: AtomicBool,
    history: Mutex<History>,
    pub(super) process: ProcessId,
}

impl Monitor {
    pub(super) fn has_fault(&self) -> bool {
        self.fault.get().is_some()
    }

    pub(super) fn check(&self) -> Result<()> {
        self.process.check()?;
        let Some(fault) = self.fault.get() else { return Ok(()) };
        self.told.fetch_or(!callback::is_unheard(), Ordering::Relaxed);
        Err(fault.clone())
    }

    pub(super) fn has_race(&self) -> bool {
        matches!(self.fault.get(), Some(Error::Race(_)))
    }

    /// Once the device `is_idle`, makes a race known that no call has returned: a test that ends too
    /// soon has to fail all the same, and one that is failing needs the cause.
    pub(super) fn raise_untold_race(&self, is_idle: impl Fn() -> bool) {
        backoff::poll(LONGEST_LAST_WAIT, || is_idle() || self.has_fault());
        match self.fault.get().filter(|_| self.has_race() && !self.told.load(Ordering::Relaxed)) {
            Some(race) if std::thread::panicking() => eprintln!("gpuferry found {race}"),
            Some(race) => panic!("{race}"),
            None => {}
        }
    }

    pub(super) fn fail(&self, cause: String) {
        let remedy = "mend the kernel, and open a new device";
        let _ = self.fault.set(Error::DeviceLost { cause, remedy });
    }

    /// After an error the access must not take place.
    pub(super) fn record_access(
        &self,
        actor: &Arc<Actor>,
        clock: &Clock,
        range: Range<usize>,
        access: Access,
    ) -> Result<()> {
        let added = self.history.lock().add(actor, clock, range, access);
        added.map_err(|race| self.fault.get_or_init(|| Error::Race(race)).clone())
    }
}
