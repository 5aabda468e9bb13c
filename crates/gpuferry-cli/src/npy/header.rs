//! The start of a file: a magic string, a version, and a Python dict that describes the array.

use std::io::{self, Read};

use super::dtype::{Dtype, NATIVE};

const MAGIC: &[u8; 6] = b"\x93NUMPY";
/// A numeric array needs under 2 KiB.
const LONGEST_HEADER: usize = 1 << 20;
/// NumPy's own limit.
const MOST_DIMENSIONS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    pub dtype: Dtype,
    /// The data's byte order is not this machine's.
    pub swapped: bool,
    /// Axis 0 changes fastest.
    pub fortran_order: bool,
    /// Its extents other than zero, times the element size, fit an `isize`.
    pub shape: Vec<usize>,
}

#[derive(Debug, thiserror::Error)]
pub enum HeaderError {
    #[error("it is not a .npy file; write it with numpy.save")]
    NotNpy,
    #[error("it is a zip archive such as .npz; unzip it and pass the .npy files inside")]
    Archive,
    #[error("it is cut short within its header; copy or save it again")]
    CutShort,
    #[error(
        "its format version is {0}.{1}, and only 1.0 to 3.0 are known; save it again with numpy.save"
    )]
    Version(u8, u8),
    #[error(
        "its header claims {0} bytes, and the limit is {LONGEST_HEADER}; save it again with numpy.save"
    )]
    TooLong(usize),
    #[error("its header is malformed: expected {0}; save it again with numpy.save")]
    Malformed(&'static str),
    #[error("it holds {0}, not booleans or numbers; save a plain numeric array instead")]
    NotNumeric(String),
    #[error(
        "it holds the long doubles of a 32-bit machine ({0}), which NumPy can't read here either; convert them there with astype"
    )]
    ForeignLongDouble(String),
    #[error("its shape has more than {MOST_DIMENSIONS} dimensions; reshape the array")]
    TooManyDimensions,
    #[error("its shape is larger than any file can be; it is damaged, so save it again")]
    AbsurdShape,
    #[error(transparent)]
    Io(io::Error),
}

impl Header {
    /// Also returns where the data starts.
    pub fn read(mut file: impl Read) -> Result<(Self, u64), HeaderError> {
        let mut read = |len: usize| {
            let mut bytes = Vec::new();
            file.by_ref()
                .take(len as u64)
                .read_to_end(&mut bytes)
                .map_err(HeaderError::Io)
                .map(|_| bytes)
        };
        let start = read(MAGIC.len() + 2)?;
        let length_bytes = match start.strip_prefix(MAGIC) {
            Some([1, 0]) => 2,
            Some([2 | 3, 0]) => 4,
            Some(&[major, minor]) => return Err(HeaderError::Version(major, minor)),
            Some(_) => return Err(HeaderError::CutShort),
            None if start.starts_with(b"PK") => return Err(HeaderError::Archive),
            None => return Err(HeaderError::NotNpy),
        };
        let mut read_all = |len| {
            read(len).and_then(|bytes| {
                if bytes.len() == len { Ok(bytes) } else { Err(HeaderError::CutShort) }
            })
        };
        let length = read_all(length_bytes)?
            .iter()
            .rev()
            .fold(0, |length, &byte| length << 8 | usize::from(byte));
        if length > LONGEST_HEADER {
            return Err(HeaderError::TooLong(length));
        }
        let header = Parser { rest: &String::from_utf8_lossy(&read_all(length)?) }.dict()?;
        Ok((header, (start.len() + length_bytes + length) as u64))
    }

    /// A header for data in this machine's byte order.
    pub fn new(dtype: Dtype, fortran_order: bool, shape: Vec<usize>) -> Result<Self, HeaderError> {
        let bytes =
            shape.iter().try_fold(dtype.size, |bytes, &extent| bytes.checked_mul(extent.max(1)));
        match bytes {
            Some(bytes) if isize::try_from(bytes).is_ok() => {
                Ok(Self { dtype, swapped: false, fortran_order, shape })
            }
            _ => Err(HeaderError::AbsurdShape),
        }
    }

    /// Format 1.0, padded as NumPy pads it.
    pub fn to_bytes(&self) -> Vec<u8> {
        let order = if self.dtype.size == 1 { '|' } else { NATIVE };
        let fortran_order = if self.fortran_order { "True" } else { "False" };
        let dict = format!(
            "{{'descr': '{order}{}', 'fortran_order': {fortran_order}, 'shape': {}, }}",
            self.dtype,
            shape_text(&self.shape)
        );
        let before = MAGIC.len() + 4;
        let length = (before + dict.len() + 1).next_multiple_of(64) - before;
        [
            &MAGIC[..],
            &[1, 0],
            &(length as u16).to_le_bytes(),
            format!("{dict:0$}\n", length - 1).as_bytes(),
        ]
        .concat()
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn data_bytes(&self) -> usize {
        self.len() * self.dtype.size
    }

    /// Whether the elements lie in another order than C's.
    pub fn is_transposed(&self) -> bool {
        self.fortran_order
            && self.len() > 0
            && self.shape.iter().filter(|&&extent| extent > 1).count() > 1
    }
}

/// As Python prints a tuple.
pub fn shape_text(shape: &[usize]) -> String {
    let extents: Vec<_> = shape.iter().map(usize::to_string).collect();
    format!("({}{})", extents.join(", "), if shape.len() == 1 { "," } else { "" })
}

struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn dict(&mut self) -> Result<Header, HeaderError> {
        let (mut descr, mut fortran_order, mut shape) = (None, None, None);
        self.expect("{")?;
        while !self.eat("}") {
            let key = self.string()?;
            self.expect(":")?;
            match key {
                "descr" => descr = Some(self.descr()?),
                "fortran_order" => fortran_order = Some(self.boolean()?),
                "shape" => shape = Some(self.shape()?),
                _ => {
                    return Err(HeaderError::Malformed(
                        "no keys but descr, fortran_order and shape",
                    ));
                }
            }
            self.separator("}")?;
        }
        let (Some((dtype, swapped)), Some(fortran_order), Some(shape)) =
            (descr, fortran_order, shape)
        else {
            return Err(HeaderError::Malformed("the keys descr, fortran_order and shape"));
        };
        Ok(Header { swapped, ..Header::new(dtype, fortran_order, shape)? })
    }

    fn descr(&mut self) -> Result<(Dtype, bool), HeaderError> {
        if self.eat("[") || self.eat("(") {
            return Err(HeaderError::NotNumeric("structured records".into()));
        }
        let descr = self.string()?;
        let code = descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr);
        let dtype = Dtype::from_numpy(code).ok_or_else(|| {
            if matches!(code, "f12" | "c24") {
                return HeaderError::ForeignLongDouble(code.into());
            }
            let what = match code.chars().next() {
                Some('O') => "pickled Python objects",
                Some('S' | 'U') => "strings",
                Some('M' | 'm') => "dates or times",
                _ => "elements of an unknown type",
            };
            HeaderError::NotNumeric(format!(
                "{what} ({:?})",
                descr.chars().take(40).collect::<String>()
            ))
        })?;
        Ok((dtype, descr.starts_with(['<', '>']) && !descr.starts_with(NATIVE)))
    }

    fn boolean(&mut self) -> Result<bool, HeaderError> {
        [("True", true), ("False", false)]
            .into_iter()
            .find(|(word, _)| self.eat(word))
            .map(|(_, value)| value)
            .ok_or(HeaderError::Malformed("True or False"))
    }

    fn shape(&mut self) -> Result<Vec<usize>, HeaderError> {
        let mut shape = Vec::new();
        self.expect("(")?;
        while !self.eat(")") {
            let digits = self.rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(self.rest.len());
            if digits == 0 {
                return Err(HeaderError::Malformed("a shape of whole numbers from 0 up"));
            } else if shape.len() == MOST_DIMENSIONS {
                return Err(HeaderError::TooManyDimensions);
            }
            shape.push(self.rest[..digits].parse().map_err(|_| HeaderError::AbsurdShape)?);
            self.rest = &self.rest[digits..];
            self.eat("L");
            self.separator(")")?;
        }
        Ok(shape)
    }

    fn string(&mut self) -> Result<&'a str, HeaderError> {
        self.eat("u");
        let quote = ["'", "\""].into_iter().find(|quote| self.eat(quote));
        let (text, rest) = quote
            .and_then(|quote| self.rest.split_once(quote))
            .ok_or(HeaderError::Malformed("a quoted string"))?;
        self.rest = rest;
        Ok(text)
    }

    /// A comma, unless the list ends here.
    fn separator(&mut self, end: &str) -> Result<(), HeaderError> {
        if self.rest.trim_start().starts_with(end) { Ok(()) } else { self.expect(",") }
    }

    fn expect(&mut self, token: &'static str) -> Result<(), HeaderError> {
        if self.eat(token) { Ok(()) } else { Err(HeaderError::Malformed(token)) }
    }

    fn eat(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(2000) })]

        #[test]
        fn a_written_header_reads_back(fortran_order: bool, shape in prop::collection::vec(0..200usize, 0..7)) {
            let header = Header::new("c16".parse().unwrap(), fortran_order, shape).unwrap();
            let bytes = header.to_bytes();
            prop_assert_eq!(bytes.len() % 64, 0);
            prop_assert_eq!(Header::read(&bytes[..]).unwrap(), (header, bytes.len() as u64));
        }

        #[test]
        fn a_damaged_header_is_refused_or_stays_within_its_bytes(damage in prop::collection::vec((0..128usize, any::<u8>()), 1..4), kept in 0..400usize) {
            let mut bytes = Header::new("f4".parse().unwrap(), false, vec![1234567, 89]).unwrap().to_bytes();
            damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            bytes.truncate(kept);
            if let Ok((_, data_start)) = Header::read(&bytes[..]) {
                prop_assert!(data_start <= bytes.len() as u64);
            }
        }
    }
}
