//! Vector clocks: which operations are known to come before which.
#![forbid(unsafe_code)]

/// An operation, by its stream and its number there. The host counts as stream 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Step {
    pub(super) stream: usize,
    /// From 1.
    pub(super) number: u64,
}

pub(super) const HOST: usize = 0;

/// The last known operation of each stream.
#[derive(Clone, Debug, Default)]
pub(super) struct Clock(Vec<u64>);

impl Clock {
    pub(super) fn covers(&self, step: Step) -> bool {
        self.0.get(step.stream).is_some_and(|&known| known >= step.number)
    }

    pub(super) fn include(&mut self, Step { stream, number }: Step) {
        if self.0.len() <= stream {
            self.0.resize(stream + 1, 0);
        }
        self.0[stream] = self.0[stream].max(number);
    }

    pub(super) fn join(&mut self, other: &Self) {
        for (stream, &number) in other.0.iter().enumerate().rev() {
            self.include(Step { stream, number });
        }
    }
}
