//! The values of `--arg`.

use std::str::FromStr;

use crate::npy::{Dtype, Kind};
use crate::values::{tidy, whole_number};

/// A number as a kernel receives it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scalar(pub Vec<u8>);

impl FromStr for Scalar {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, value) =
            text.split_once(':').ok_or("give the type too, as in f4:2.5 or i8:-3")?;
        let value = &tidy(value);
        let dtype: Dtype =
            tidy(name).parse().map_err(|error| format!("{error} before the colon"))?;
        let bytes = match (dtype.kind, dtype.size) {
            (Kind::Bool, _) => ["false", "0", "true", "1"]
                .iter()
                .position(|word| value.eq_ignore_ascii_case(word))
                .map(|at| vec![u8::from(at >= 2)]),
            (Kind::Signed, 1) => integer::<i8>(value),
            (Kind::Signed, 2) => integer::<i16>(value),
            (Kind::Signed, 4) => integer::<i32>(value),
            (Kind::Signed, 8) => integer::<i64>(value),
            (Kind::Unsigned, 1) => integer::<u8>(value),
            (Kind::Unsigned, 2) => integer::<u16>(value),
            (Kind::Unsigned, 4) => integer::<u32>(value),
            (Kind::Unsigned, 8) => integer::<u64>(value),
            (Kind::Float, 4) => float::<f32>(value),
            (Kind::Float, 8) => float::<f64>(value),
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

fn integer<T: TryFrom<i128> + bytemuck::Pod>(text: &str) -> Option<Vec<u8>> {
    whole_number::<T>(text).map(|value| bytemuck::bytes_of(&value).to_vec())
}

/// It may end in C's `f`, as in `2.5f`.
fn float<T: FromStr + bytemuck::Pod>(text: &str) -> Option<Vec<u8>> {
    let value = text.parse::<T>().ok().or_else(|| text.strip_suffix(['f', 'F'])?.parse().ok());
    value.map(|value| bytemuck::bytes_of(&value).to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scalars_have_the_bytes_of_their_type() {
        assert_eq!("f4:2.5".parse(), Ok(Scalar(2.5f32.to_ne_bytes().into())));
        assert_eq!("int64:-3".parse(), Ok(Scalar((-3i64).to_ne_bytes().into())));
        assert_eq!("np.float32 : −2.5f".parse(), Ok(Scalar((-2.5f32).to_ne_bytes().into())));
        assert_eq!("<u2:0xff".parse(), Ok(Scalar(255u16.to_ne_bytes().into())));
        assert_eq!("Int32: 1e6".parse(), Ok(Scalar(1_000_000i32.to_ne_bytes().into())));
        assert_eq!("b1:True".parse(), Ok(Scalar(vec![1])));
    }

    #[test]
    fn unclear_scalars_are_refused() {
        for text in [
            "2.5", "u1:256", "i4:1.5", "f2:1", "2.5:f4", "f4:", "b1:2", "f4:2,5", "float:1",
            "int:1", ">f4:1",
        ] {
            assert!(text.parse::<Scalar>().is_err(), "{text}");
        }
    }
}
