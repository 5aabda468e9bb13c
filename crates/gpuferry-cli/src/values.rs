//! Reads the values of flags as people type and paste them. What could mean two things is refused.

use std::str::FromStr;

use bytesize::ByteSize;

/// Without the spaces and quotes around it, and with a typographer's minus as a plain one.
pub fn tidy(text: &str) -> String {
    let is_padding = |c: char| c.is_whitespace() || "'\"‘’“”\u{200b}\u{feff}".contains(c);
    text.trim_matches(is_padding).replace('−', "-")
}

pub fn parsed<T: FromStr>(text: &str) -> Result<T, T::Err> {
    tidy(text).parse()
}

/// Such as `-3`, `1_000`, `1,000`, `1 000`, `1e3` or `0xff`. `1.000` is 1 to some and 1000 to others.
pub fn whole_number<T: TryFrom<i128>>(text: &str) -> Option<T> {
    let text = tidy(text).to_ascii_lowercase();
    let (sign, digits) = text.strip_prefix('-').map_or((1, &*text), |digits| (-1, digits));
    let digits = ungrouped(digits)?;
    let magnitude = if let Some(hexadecimal) = digits.strip_prefix("0x") {
        u64::from_str_radix(hexadecimal, 16).ok()?
    } else if digits.contains('e') {
        // Beyond 2^53 a float may have been rounded.
        let is_exact = |value: &f64| value.fract() == 0.0 && (0.0..=2f64.powi(53)).contains(value);
        digits.parse().ok().filter(is_exact)? as u64
    } else {
        digits.parse().ok()?
    };
    (sign * i128::from(magnitude)).try_into().ok()
}

/// Underscores may stand anywhere, but commas and spaces only between thousands.
fn ungrouped(digits: &str) -> Option<String> {
    let groups = Vec::from_iter(digits.split(|c: char| c == ',' || c.is_whitespace()));
    let is_number = |group: &&str| group.bytes().all(|byte| byte.is_ascii_digit());
    let is_thousands = groups.iter().all(is_number)
        && (1..=3).contains(&groups[0].len())
        && groups[1..].iter().all(|group| group.len() == 3);
    (groups.len() == 1 || is_thousands).then(|| groups.concat().replace('_', ""))
}

pub fn count(text: &str) -> Result<usize, &'static str> {
    whole_number(text).ok_or("give a whole number from 0 up, such as 1000 or 1e6")
}

pub fn positive_count(text: &str) -> Result<usize, &'static str> {
    whole_number(text).filter(|&count| count > 0).ok_or("give a whole number from 1 up")
}

/// A number with a unit takes no comma, since `1,500 MB` is 1.5 MB to some.
pub fn size(text: &str) -> Result<ByteSize, &'static str> {
    let text = tidy(text).to_ascii_lowercase().replace('_', "");
    let text = text.strip_suffix("bytes").unwrap_or(&text);
    whole_number(text)
        .map(ByteSize)
        .or_else(|| text.parse().ok())
        .ok_or("give bytes, or a number and a unit with no comma, such as 256MiB or 1.5GB")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_read_as_they_are_written() {
        for text in ["16000", " 16000\r", "+16000", "16_000", "16,000", "16\u{202f}000", "“16000”"]
        {
            assert_eq!(count(text), Ok(16000), "{text}");
        }
        for text in ["1.6e4", "16E3", "0x3e80"] {
            assert_eq!(count(text), Ok(16000), "{text}");
        }
        for text in ["", "1.000", "1,5", "1 2", ",100", "1e-1", "-1", "--1e1", "1e30", "1,000e1"] {
            assert!(count(text).is_err(), "{text}");
        }
        assert_eq!(whole_number("−9223372036854775808"), Some(i64::MIN));
    }

    #[test]
    fn sizes_are_read_as_they_are_written() {
        for text in
            [" 64MB", "64 mb\n", "64\u{a0}MB", "'64M'", "0.064GB", "64e6", "64,000,000 bytes"]
        {
            assert_eq!(size(text), Ok(ByteSize::mb(64)), "{text}");
        }
        assert_eq!(size("64Mi"), Ok(ByteSize::mib(64)));
        for text in ["", "MB", "1,5GB", "1,500 MB", "-1", "50%"] {
            assert!(size(text).is_err(), "{text}");
        }
    }
}
