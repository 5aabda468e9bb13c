//! The direction of a timed copy.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Up,
    Down,
    /// Down, into a `Vec` that is allocated within the time.
    DownNew,
}

impl Direction {
    pub fn name(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Down => "down",
            Self::DownNew => "down-new",
        }
    }
}
