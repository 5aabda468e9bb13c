//! Text that is nearly right, for each parser of the command. `PROPTEST_CASES` makes the runs longer.

use clap::Parser;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use crate::arguments::Arguments;
use crate::npy::{Header, Region};

const NUMBERS: &[&str] = &[
    "0",
    "1",
    "2",
    "7",
    "-1",
    "-0",
    "+3",
    "3L",
    "1e9",
    "1.5",
    "4294967296",
    "9223372036854775807",
    "-9223372036854775808",
    "18446744073709551615",
    "99999999999999999999999",
    "٣",
    "é",
    " ",
    "",
];

/// Up to `most` of the words and of the odd numbers.
fn text(words: &'static [&'static str], most: usize) -> impl Strategy<Value = String> {
    prop::collection::vec(prop_oneof![select(words), select(NUMBERS)], 0..most)
        .prop_map(|parts| parts.concat())
}

fn header() -> impl Strategy<Value = String> {
    let descr = prop_oneof![
        select(&["<f4", ">c16", "|u1"][..]).prop_map(String::from),
        text(&["<", ">", "|", "=", "f", "i", "c", "b", "U", "\\", "'"], 4)
    ];
    let shape = prop::collection::vec(select(NUMBERS), 0..5).prop_map(|extents| extents.join(","));
    let whole = (descr, shape, text(&[",", "'x':", "(", ")", "[", "\n"], 2)).prop_map(
        |(descr, shape, rest)| {
            format!("{{'descr': '{descr}', 'fortran_order': True, 'shape': ({shape},){rest}}}")
        },
    );
    let words = &[
        "{",
        "}",
        "(",
        ")",
        "[",
        ",",
        ":",
        "'descr'",
        "'shape'",
        "u'fortran_order'",
        "'<f4'",
        "True",
        "\"",
        "\0",
    ];
    prop_oneof![whole, text(words, 24)]
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_region_is_refused_or_stays_within_its_array(
        text in text(&[":", ":", ":", ",", "...", "None"], 9),
        shape in prop::collection::vec(select(&[0, 1, 5, isize::MAX as usize][..]), 0..4),
    ) {
        let picks = text.parse::<Region>().ok().and_then(|region| region.picks(&shape).ok());
        for (pick, extent) in picks.into_iter().flatten().zip(shape).filter(|(pick, _)| pick.count > 0) {
            let last = pick.first as i128 + (pick.count as i128 - 1) * pick.step as i128;
            prop_assert!(pick.first < extent && (0..extent as i128).contains(&last));
        }
    }

    #[test]
    fn a_header_is_refused_briefly_or_has_a_size_that_fits(text in header(), version in 1..4u8) {
        let length = (text.len() as u32).to_le_bytes();
        let file = [b"\x93NUMPY", &[version, 0][..], &length[..if version == 1 { 2 } else { 4 }], text.as_bytes()].concat();
        match Header::read(&file[..]) {
            Ok((header, _)) => {
                let exact = header.shape.iter().try_fold(header.dtype.size, |bytes, &extent| bytes.checked_mul(extent));
                prop_assert_eq!(exact, Some(header.data_bytes()));
                prop_assert_eq!(&Header::read(&header.to_bytes()[..]).unwrap().0.shape, &header.shape);
            }
            Err(error) => prop_assert!(error.to_string().len() < 300),
        }
    }

    #[test]
    fn a_value_is_taken_or_refused_by_its_flags_name(
        flag in select(&["--device-budget", "--arg", "--out-dtype", "--halo", "--chunk-rows", "--device"][..]),
        value in text(&["KiB", "EB", "m", ".", "f", "i", "u", "float", "<", ":", "nan", "cuda"], 5),
    ) {
        if let Err(error) = Arguments::try_parse_from(["gpuferry", "run", "k", "a", "-o", "b", &format!("{flag}={value}")]) {
            prop_assert!(error.to_string().contains(flag) && error.exit_code() == 2);
        }
    }
}
