//! The two sides of a copy.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Source,
    Destination,
}

impl Side {
    pub(crate) fn other(self) -> Self {
        if self == Self::Source { Self::Destination } else { Self::Source }
    }
}
