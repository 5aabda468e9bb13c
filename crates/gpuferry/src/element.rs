//! The types of element that a copy can convert between.
#![forbid(unsafe_code)]

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

/// A type of element that a copy can convert from and to. See [`Converted`](crate::Converted).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named after its Rust type")]
pub enum ElementType {
    // The kernel in `repack.cu` knows them by their positions.
    Bool,
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F16,
    Bf16,
    F32,
    F64,
}

impl ElementType {
    /// The size of one element.
    #[inline]
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }
}

/// A boolean as a GPU keeps it: a byte that is true unless it is 0. Rust's `bool` can't be copied
/// into, since not every byte is a valid one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bool(pub u8);

/// The Rust types that have an [`ElementType`]: the integers of 8 to 64 bits, the floats, `f16` and
/// `bf16` of the crate `half`, and [`Bool`]. The trait is sealed.
pub trait Convertible: Pod + sealed::Sealed {
    /// Which of them it is.
    const TYPE: ElementType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! convertible {
    ($($element:ty: $name:ident),*) => {$(
        impl sealed::Sealed for $element {}

        impl Convertible for $element {
            const TYPE: ElementType = ElementType::$name;
        }
    )*};
}
convertible!(Bool: Bool, u8: U8, u16: U16, u32: U32, u64: U64, i8: I8, i16: I16, i32: I32, i64: I64);
convertible!(f16: F16, bf16: Bf16, f32: F32, f64: F64);
