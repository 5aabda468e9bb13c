//! The settings of the race checker and the shuffler.
#![forbid(unsafe_code)]

/// How a device tests the program that uses it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Checks {
    pub(crate) races: bool,
    pub(crate) shuffle: Option<u64>,
}

impl Checks {
    pub(crate) fn any(self) -> bool {
        self.races || self.shuffle.is_some()
    }
}
