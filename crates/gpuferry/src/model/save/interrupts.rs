//! Lets the caller end a save that is under way.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use crate::error::Result;
use crate::host::backoff::Backoff;

const INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Interrupts<'a> {
    check_interrupt: Option<Box<dyn FnMut() -> Result<()> + 'a>>,
    checked_at: Option<Instant>,
}

impl<'a> Interrupts<'a> {
    pub(super) fn new(check_interrupt: impl FnMut() -> Result<()> + 'a) -> Self {
        Self { check_interrupt: Some(Box::new(check_interrupt)), checked_at: None }
    }

    /// It may be called at any rate.
    pub(super) fn check(&mut self) -> Result<()> {
        let is_due = self.checked_at.get_or_insert_with(Instant::now).elapsed() >= INTERVAL;
        if is_due { self.check_now() } else { Ok(()) }
    }

    /// For the last point at which nothing has been saved.
    pub(super) fn check_now(&mut self) -> Result<()> {
        self.check_interrupt.as_mut().map_or(Ok(()), |check_interrupt| check_interrupt())?;
        self.checked_at = Some(Instant::now());
        Ok(())
    }

    /// It polls, since the driver's own wait can't be ended, and would keep a core busy.
    pub(super) fn wait_until(&mut self, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        let backoff = Backoff::new();
        while !is_done()? {
            backoff.pause();
            self.check()?;
        }
        Ok(())
    }
}
