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

/// The mark of this machine's byte order.
pub const NATIVE: char = if cfg!(target_endian = "little") { '<' } else { '>' };

/// Each kind's letter, its long name, and its sizes in bytes. The largest are `long double`'s.
const KINDS: [(Kind, &str, &str, &[usize]); 5] = [
    (Kind::Bool, "b", "bool", &[1]),
    (Kind::Signed, "i", "int", &[1, 2, 4, 8]),
    (Kind::Unsigned, "u", "uint", &[1, 2, 4, 8]),
    (Kind::Float, "f", "float", &[2, 4, 8, 16]),
    (Kind::Complex, "c", "complex", &[8, 16, 32]),
];

/// NumPy's other names for each type, on 64-bit Linux.
const ALIASES: [(&str, &[&str]); 16] = [
    ("b1", &["?", "bool_"]),
    ("i1", &["b", "byte"]),
    ("i2", &["h", "short"]),
    ("i4", &["i", "intc"]),
    ("i8", &["l", "q", "n", "p", "int", "int_", "intp", "long", "longlong"]),
    ("u1", &["B", "ubyte"]),
    ("u2", &["H", "ushort"]),
    ("u4", &["I", "uintc"]),
    ("u8", &["L", "Q", "N", "P", "uint", "uintp", "ulong", "ulonglong"]),
    ("f2", &["e", "half"]),
    ("f4", &["f", "single"]),
    ("f8", &["d", "float", "double"]),
    ("f16", &["g", "longdouble"]),
    ("c8", &["F", "csingle"]),
    ("c16", &["D", "complex", "cdouble"]),
    ("c32", &["G", "clongdouble"]),
];

/// A boolean or numeric type, apart from its byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dtype {
    pub kind: Kind,
    pub size: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum DtypeError {
    #[error("`{0}` is no boolean or numeric type; use one such as b1, u1, i4, f4, c8 or float32")]
    Unknown(String),
    #[error("`{0}` has 32 bits in CUDA and 64 in NumPy; write {0}32 or {0}64")]
    Ambiguous(String),
}

impl Dtype {
    /// Takes what NumPy does, without a byte order: `f4`, `float32`, `f` or `single`.
    pub fn from_numpy(text: &str) -> Option<Self> {
        let alias = ALIASES.iter().find(|(_, aliases)| aliases.contains(&text));
        let text = alias.map_or(text, |(code, _)| code);
        KINDS.into_iter().find_map(|(kind, letter, name, sizes)| {
            let in_code = text.strip_prefix(letter).and_then(|size| size.trim_start().parse().ok());
            let long =
                |size| if kind == Kind::Bool { name.into() } else { format!("{name}{}", size * 8) };
            let size = *sizes.iter().find(|&&size| in_code == Some(size) || text == long(size))?;
            Some(Self { kind, size })
        })
    }

    /// Turns elements from one byte order to the other.
    pub fn swap_bytes(self, data: &mut [u8]) {
        fn reverse_each<const N: usize>(data: &mut [u8]) {
            data.as_chunks_mut::<N>().0.iter_mut().for_each(|number| number.reverse());
        }
        match self.number_bytes() {
            1 => {}
            2 => reverse_each::<2>(data),
            4 => reverse_each::<4>(data),
            8 => reverse_each::<8>(data),
            other => data.chunks_exact_mut(other).for_each(<[u8]>::reverse),
        }
    }

    /// A complex element is two numbers, each with a byte order of its own.
    pub fn number_bytes(self) -> usize {
        if self.kind == Kind::Complex { self.size / 2 } else { self.size }
    }
}

/// For the value of a flag, which may be pasted from Python, as `<f4` or `np.float32`.
impl FromStr for Dtype {
    type Err = DtypeError;

    fn from_str(text: &str) -> Result<Self, DtypeError> {
        let name = text.strip_prefix([NATIVE, '|', '=']).unwrap_or(text);
        let modules = ["np.", "numpy.", "cp.", "cupy."];
        let name = modules.iter().find_map(|module| name.strip_prefix(module)).unwrap_or(name);
        // Only a lone letter's case has a meaning.
        let name = if name.len() == 1 { name.into() } else { name.to_ascii_lowercase() };
        if ["int", "uint", "float"].contains(&&*name) {
            return Err(DtypeError::Ambiguous(name));
        }
        Self::from_numpy(&name).ok_or_else(|| DtypeError::Unknown(text.into()))
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letter =
            KINDS.iter().find(|(kind, ..)| *kind == self.kind).map_or("", |(_, letter, ..)| letter);
        write!(f, "{letter}{}", self.size)
    }
}
