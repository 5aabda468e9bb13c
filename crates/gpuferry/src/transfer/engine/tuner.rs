//! Chooses the stores of long uploads by trying each kind.
//!
//! Non-temporal stores fill a slot faster, but the device reads it faster from the last-level cache.
//! Cached stores win by up to a fifth while the slots stay in that cache, and lose by half when
//! other work, or another virtual machine, crowds them out. Demoting them gains a little more on
//! some hosts, and loses a tenth on others. Nothing tells that but the clock.
#![forbid(unsafe_code)]

use std::time::Duration;

use crate::host::copy::StorePolicy;

const CHOICES: [StorePolicy; 3] =
    [StorePolicy::Demoted, StorePolicy::Cached, StorePolicy::NonTemporal];
/// Slots take a while to get back into the cache, so a shorter trial would wrong the cached stores.
const TRIAL_BYTES: usize = 256 << 20;
/// One trial in this many goes to the losers in turn, in case the machine has changed.
const RETRY_EVERY: usize = 16;

#[derive(Default)]
pub(super) struct Tuner {
    /// A position in `CHOICES`.
    current: usize,
    trials: usize,
    bytes: usize,
    time: Duration,
    /// The rates of each choice's last two trials. The better counts, as a disturbance only slows.
    rates: [[f64; 2]; CHOICES.len()],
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

        let (rates, count) = (self.rates.map(|[last, before]| last.max(before)), CHOICES.len());
        let winner = (1..count).fold(0, |best, at| if rates[at] > rates[best] { at } else { best });
        let next = match self.trials {
            trials if trials < 2 * count => trials,
            trials if trials.is_multiple_of(RETRY_EVERY) => {
                winner + 1 + trials / RETRY_EVERY % (count - 1)
            }
            _ => winner,
        };
        self.current = next % count;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `trials` each choice gets, if a trial of each takes so many milliseconds.
    fn shares(tuner: &mut Tuner, trials: usize, ms: [u64; 3]) -> [usize; 3] {
        let mut shares = [0; 3];
        for _ in 0..trials {
            let choice = CHOICES.iter().position(|&each| each == tuner.stores()).unwrap();
            tuner.note(tuner.stores(), TRIAL_BYTES, Duration::from_millis(ms[choice]));
            shares[choice] += 1;
        }
        shares
    }

    #[test]
    fn the_fastest_stores_win_and_both_losers_are_tried_again() {
        let shares = |ms| shares(&mut Tuner::default(), 40, ms);
        assert_eq!(
            [[5, 6, 7], [6, 5, 7], [7, 6, 5]].map(shares),
            [[34, 3, 3], [3, 34, 3], [3, 3, 34]]
        );
    }

    #[test]
    fn it_follows_a_change_but_not_one_slow_trial() {
        let (tuner, quiet, crowded) = (&mut Tuner::default(), [8, 6, 7], [12, 12, 7]);
        assert_eq!(shares(tuner, 10, quiet), [2, 6, 2]);
        assert_eq!(shares(tuner, 1, [60; 3]), [0, 1, 0]);
        assert_eq!(shares(tuner, 3, quiet), [0, 3, 0]);
        assert_eq!(shares(tuner, 34, crowded), [1, 3, 30]);
        assert_eq!(shares(tuner, 16, quiet), [0, 16, 0]);
    }
}
