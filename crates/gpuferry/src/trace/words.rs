//! Quantities and names as the views and the verdict write them.

/// Three digits, where it has so many.
fn digits(value: f64) -> String {
    let decimals = [9.995, 99.95].into_iter().filter(|&limit| value < limit).count();
    format!("{value:.decimals$}")
}

pub(super) fn time(seconds: f64) -> String {
    match seconds {
        0.0 => "0".into(),
        ..0.0009995 => format!("{} µs", digits(seconds * 1e6)),
        ..0.9995 => format!("{} ms", digits(seconds * 1e3)),
        _ => format!("{} s", digits(seconds)),
    }
}

pub(crate) fn size(bytes: f64) -> String {
    let power = (bytes.max(1.0).log2() as usize / 10).min(4);
    let (value, unit) =
        (bytes / (1u64 << (10 * power)) as f64, ["B", "KiB", "MiB", "GiB", "TiB"][power]);
    if value.fract() == 0.0 {
        format!("{value} {unit}")
    } else {
        format!("{} {unit}", digits(value))
    }
}

pub(crate) fn rate(bytes_per_second: f64) -> String {
    let (unit, name) = if bytes_per_second < 0.9995e9 { (1e6, "MB/s") } else { (1e9, "GB/s") };
    format!("{} {name}", digits(bytes_per_second / unit))
}

pub(super) fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A user's name without the characters that steer a terminal or turn the text around.
pub(super) fn plain(name: &str) -> String {
    let steers =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    name.replace(steers, "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_up_moves_on_to_the_next_unit() {
        let times = [0.0, 2.5e-6, 0.00099999, 0.09999, 1234.0].map(time);
        assert_eq!(times, ["0", "2.50 µs", "1.00 ms", "100 ms", "1234 s"]);
        assert_eq!([0.0, 1023.0, 4096.0, 1.5e6].map(size), ["0 B", "1023 B", "4 KiB", "1.43 MiB"]);
    }
}
