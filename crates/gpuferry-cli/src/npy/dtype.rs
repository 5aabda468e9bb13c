//! Element types.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Bool,
    Signed,
    Unsigned,
    Float,
    Complex,
}

/// Each kind's letter, its long name, and its sizes in bytes. The largest are `long double`'s.
const KINDS: [(Kind, &str, &str, &[usize]); 5] = [
    (Kind::Bool, "b", "bool", &[1]),
    (Kind::Signed, "i", "int", &[1, 2, 4, 8]),
    (Kind::Unsigned, "u", "uint", &[1, 2, 4, 8]),
    (Kind::Float, "f", "float", &[2, 4, 8, 12, 16]),
    (Kind::Complex, "c", "complex", &[8, 16, 24, 32]),
];

/// A boolean or numeric type, apart from its byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dtype {
    pub kind: Kind,
    pub size: usize,
}

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is no boolean or numeric type; use one such as b1, u1, i4, f4, c8 or float32")]
pub struct UnknownDtype(String);

impl Dtype {
    /// Turns elements from one byte order to the other.
    pub fn swap_bytes(self, data: &mut [u8]) {
        fn reverse_each<const N: usize>(data: &mut [u8]) {
            data.as_chunks_mut::<N>().0.iter_mut().for_each(|number| number.reverse());
        }
        // A complex number is two floats, each swapped by itself.
        match if self.kind == Kind::Complex { self.size / 2 } else { self.size } {
            1 => {}
            2 => reverse_each::<2>(data),
            4 => reverse_each::<4>(data),
            8 => reverse_each::<8>(data),
            other => data.chunks_exact_mut(other).for_each(<[u8]>::reverse),
        }
    }
}

/// Takes NumPy's codes, such as `f4`, and its names, such as `float32`.
impl FromStr for Dtype {
    type Err = UnknownDtype;

    fn from_str(text: &str) -> Result<Self, UnknownDtype> {
        for (kind, letter, name, sizes) in KINDS {
            for &size in sizes {
                let long =
                    if kind == Kind::Bool { name.into() } else { format!("{name}{}", size * 8) };
                if text == format!("{letter}{size}") || text == long {
                    return Ok(Self { kind, size });
                }
            }
        }
        Err(UnknownDtype(text.into()))
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letter =
            KINDS.iter().find(|(kind, ..)| *kind == self.kind).map_or("", |(_, letter, ..)| letter);
        write!(f, "{letter}{}", self.size)
    }
}
