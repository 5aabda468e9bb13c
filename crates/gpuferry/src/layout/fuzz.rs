//! Layouts of any numbers at all. `PROPTEST_CASES` makes the run longer.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use crate::{Device, Layout, Result};

fn number() -> impl Strategy<Value = usize> {
    let edges = &[1 << 31, 1 << 32, 1 << 62, usize::MAX / 3, usize::MAX / 2, 1 << 63, usize::MAX];
    prop_oneof![6 => 0..6usize, 1 => (1..6usize).prop_map(usize::wrapping_neg), 1 => select(&edges[..])]
}

fn numbers() -> impl Strategy<Value = Vec<usize>> {
    prop_oneof![9 => prop::collection::vec(number(), 0..4), 1 => prop::collection::vec(0..3usize, 7..11)]
}

fn build(
    shape: &[usize],
    kind: u8,
    [a, b]: [usize; 2],
    list: &[usize],
    old: Option<Layout<u16>>,
) -> Result<Layout<u16>> {
    let strides = Vec::from_iter(
        list.iter().chain(&[a, b]).cycle().take(shape.len()).map(|&stride| stride as isize),
    );
    match (old, kind) {
        (None, 0 | 1) => Layout::contiguous(shape),
        (None, 2) => Layout::pitched(shape, a),
        (None, 3 | 4) => Layout::with_element_strides(shape, strides),
        (None, _) => Layout::with_byte_strides(shape, strides),
        (Some(old), 0) => old.slice(a % 4, b..list.first().copied().unwrap_or(b)),
        (Some(old), 1) => old.step(a % 4, b as isize),
        (Some(old), 2) => old.select(a, b),
        (Some(old), 3) => old.permute(list),
        (Some(old), 4) => old.reshape(list),
        (Some(old), 5) => old.crop(Vec::from_iter(list.iter().map(|&end| a..end))),
        (Some(old), _) => Ok(old.transpose()),
    }
}

#[test]
fn a_layout_is_refused_or_picks_just_what_it_says() {
    let stream = Device::cpu().unwrap().stream().unwrap();
    let memory = Vec::from_iter(0..500u16);
    let bytes: &[u8] = bytemuck::cast_slice(&memory);
    let steps = prop::collection::vec((0..7u8, [number(), number()], numbers()), 1..5);
    let config =
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    proptest!(config, |(shape in numbers(), steps in steps)| {
        let step = |old, (kind, pair, list): &(_, _, Vec<_>)| build(&shape, *kind, *pair, list, old).ok().or(old);
        // Strides of 0 let a layout within the memory have any length.
        let Some(layout) = steps.iter().fold(None, step).filter(|layout| layout.len() < 100_000) else { return Ok(()) };
        let Ok(buffer) = stream.upload(layout.over(&memory)) else {
            prop_assert!(layout.required_bytes() > bytes.len(), "{:?}", layout);
            return Ok(());
        };
        let element = |mut index: usize| {
            let mut at = layout.byte_offset() as i128;
            for (&extent, &stride) in layout.shape().iter().zip(layout.byte_strides()).rev() {
                (at, index) = (at + (index % extent) as i128 * stride as i128, index / extent);
            }
            u16::from_ne_bytes([bytes[at as usize], bytes[at as usize + 1]])
        };
        prop_assert_eq!(stream.download(&buffer).unwrap(), Vec::from_iter((0..layout.len()).map(element)));
    });
}
