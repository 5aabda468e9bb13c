//! Whether the CPU device may go on: its first fault, and the history that reveals a race.
#![forbid(unsafe_code)]

use std::io::Write;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::clock::Clock;
use super::history::{Actor, History};
use crate::backend::Access;
use crate::error::{Error, Result};

#[derive(Default)]
pub(super) struct Monitor {
    fault: OnceLock<Error>,
    /// Whether a call has returned the fault.
    told: AtomicBool,
    history: Mutex<History>,
}

impl Monitor {
    pub(super) fn has_fault(&self) -> bool {
        self.fault.get().is_some()
    }

    pub(super) fn check(&self) -> Result<()> {
        let Some(fault) = self.fault.get() else { return Ok(()) };
        self.told.store(true, Ordering::Relaxed);
        Err(fault.clone())
    }

    pub(super) fn fail(&self, cause: String) {
        let remedy = "mend the kernel, and open a new device";
        let _ = self.fault.set(Error::DeviceLost { cause, remedy });
    }

    /// After an error the access must not take place.
    pub(super) fn admit(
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

impl Drop for Monitor {
    fn drop(&mut self) {
        if let Some(race @ Error::Race(_)) = self.fault.get()
            && !*self.told.get_mut()
        {
            let _ = writeln!(std::io::stderr(), "gpuferry: after the last call, {race}");
        }
    }
}
