//! Chooses the stores of long uploads by trying both.
//!
//! Non-temporal stores fill a slot faster, but the device reads it faster from the last-level cache.
//! Cached stores win by up to a fifth while the slots stay in that cache, and lose by half when
//! other work, or another virtual machine, crowds them out. Nothing tells that but the clock.
#![forbid(unsafe_code)]

use std::time::Duration;

use crate::host::copy::StorePolicy;

const CHOICES: [StorePolicy; 2] = [StorePolicy::Cached, StorePolicy::NonTemporal];
/// Slots take a while to get back into the cache, so a shorter trial would wrong the cached stores.
const TRIAL_BYTES: usize = 256 << 20;
/// The loser gets one trial in this many, in case the machine has changed.
const RETRY_EVERY: usize = 16;

#[derive(Default)]
pub(super) struct Tuner {
    /// A position in `CHOICES`.
    current: usize,
    trials: usize,
    bytes: usize,
    time: Duration,
    /// The rates of each choice's last two trials. The better counts, as a disturbance only slows.
    rates: [[f64; 2]; 2],
}

impl Tuner {
    pub(super) fn stores(&self) -> StorePolicy {
        CHOICES[self.current]
    }

    /// Notes how long a slice held its slot. The slots are few, so that time sets the rate.
    pub(super) fn note(&mut self, stores: StorePolicy, bytes: usize, held: Duration) {
        if stores != self.stores() {
            return;
        }
        (self.bytes, self.time) = (self.bytes + bytes, self.time + held);
        if self.bytes < TRIAL_BYTES {
            return;
        }
        let rate =
            std::mem::take(&mut self.bytes) as f64 / std::mem::take(&mut self.time).as_secs_f64();
        self.rates[self.current] = [rate, self.rates[self.current][0]];
        self.trials += 1;

        let [cached, non_temporal] = self.rates.map(|[last, before]| last.max(before));
        let winner = usize::from(non_temporal > cached);
        self.current = match self.trials {
            ..4 => self.trials % 2,
            trials if trials.is_multiple_of(RETRY_EVERY) => 1 - winner,
            _ => winner,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `trials` use cached stores, if those take `cached_ms` and the others 7 ms.
    fn cached_trials(tuner: &mut Tuner, trials: usize, cached_ms: u64) -> usize {
        let trial = |_: &usize| {
            let stores = tuner.stores();
            let ms = if stores == StorePolicy::Cached { cached_ms } else { 7 };
            tuner.note(stores, TRIAL_BYTES, Duration::from_millis(ms));
            stores == StorePolicy::Cached
        };
        (0..trials).filter(trial).count()
    }

    #[test]
    fn it_follows_a_change_but_not_one_slow_trial() {
        let tuner = &mut Tuner::default();
        assert_eq!(cached_trials(tuner, 10, 6), 8);
        assert_eq!(cached_trials(tuner, 1, 60) + cached_trials(tuner, 3, 6), 4);
        assert_eq!(cached_trials(tuner, 34, 12), 4);
        assert_eq!(cached_trials(tuner, 16, 6), 16);
    }
}
