//! The values of `--arg`.

use std::str::FromStr;

use crate::npy::{Dtype, Kind};

/// A number as a kernel receives it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scalar(pub Vec<u8>);

impl FromStr for Scalar {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, value) =
            text.split_once(':').ok_or("give the type too, as in f4:2.5 or i8:-3")?;
        let dtype: Dtype = name.parse().map_err(|error| format!("{error}, before the colon"))?;
        let bytes = match (dtype.kind, dtype.size) {
            (Kind::Bool, _) => ["false", "0", "true", "1"]
                .iter()
                .position(|word| value.eq_ignore_ascii_case(word))
                .map(|at| vec![u8::from(at >= 2)]),
            (Kind::Signed, 1) => encode::<i8>(value),
            (Kind::Signed, 2) => encode::<i16>(value),
            (Kind::Signed, 4) => encode::<i32>(value),
            (Kind::Signed, 8) => encode::<i64>(value),
            (Kind::Unsigned, 1) => encode::<u8>(value),
            (Kind::Unsigned, 2) => encode::<u16>(value),
            (Kind::Unsigned, 4) => encode::<u32>(value),
            (Kind::Unsigned, 8) => encode::<u64>(value),
            (Kind::Float, 4) => encode::<f32>(value),
            (Kind::Float, 8) => encode::<f64>(value),
            _ => {
                return Err(format!(
                    "a scalar can't be {dtype}; use b1, an integer type, f4 or f8"
                ));
            }
        };
        bytes.map(Self).ok_or_else(|| {
            format!("`{value}` is no value of type {dtype}; check its form and its range")
        })
    }
}

fn encode<T: FromStr + bytemuck::Pod>(text: &str) -> Option<Vec<u8>> {
    text.parse::<T>().ok().map(|value| bytemuck::bytes_of(&value).to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scalars_have_the_bytes_of_their_type() {
        assert_eq!("f4:2.5".parse(), Ok(Scalar(2.5f32.to_ne_bytes().into())));
        assert_eq!("int64:-3".parse(), Ok(Scalar((-3i64).to_ne_bytes().into())));
        assert_eq!("b1:True".parse(), Ok(Scalar(vec![1])));
    }

    #[test]
    fn unclear_scalars_are_refused() {
        for text in ["2.5", "u1:256", "i4:1.5", "f2:1", "2.5:f4", "f4:", "b1:2"] {
            assert!(text.parse::<Scalar>().is_err(), "{text}");
        }
    }
}
