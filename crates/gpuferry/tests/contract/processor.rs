//! The host's vector loops. Each case shows as ignored on a processor that can't run its loop.

#[allow(dead_code, reason = "other loops use the rest")]
#[path = "../../src/host/copy/lines.rs"]
mod lines;
#[path = "../../src/host/copy/stores.rs"]
mod stores;
#[allow(dead_code, reason = "the library chooses the best")]
#[path = "../../src/host/copy/vectors.rs"]
mod vectors;

use gpuferry::{Device, Layout, RouteChoice};
use libtest_mimic::{Failed, Trial};

use self::stores::StorePolicy;
use self::vectors::InstructionSet;
use crate::rig::{KIB, assert_same, random};

pub fn trials() -> Vec<Trial> {
    let loops = |name, set: InstructionSet| {
        let name = format!("processor::the_{name}_loops_copy_exactly_their_range");
        let is_missing = InstructionSet::supported().all(|supported| supported != set);
        Trial::test(name, move || copy_ranges(set)).with_ignored_flag(is_missing)
    };
    #[cfg(target_arch = "x86_64")]
    let (extensions, can_shuffle) = (
        [loops("avx512", InstructionSet::Avx512), loops("avx2", InstructionSet::Avx2)],
        is_x86_feature_detected!("avx512vbmi2") && is_x86_feature_detected!("avx512bw"),
    );
    #[cfg(not(target_arch = "x86_64"))]
    let (extensions, can_shuffle) = ([], false);
    let shuffle = Trial::test("processor::the_shuffle_copies_exactly_its_rows", copy_narrow_rows);
    let others =
        [loops("baseline", InstructionSet::Baseline), shuffle.with_ignored_flag(!can_shuffle)];
    extensions.into_iter().chain(others).collect()
}

fn copy_ranges(set: InstructionSet) -> Result<(), Failed> {
    let (mut rng, source) = (fastrand::Rng::with_seed(1), random::<u8>(80 * KIB, 1));
    for stores in
        [StorePolicy::Plain, StorePolicy::Cached, StorePolicy::Demoted, StorePolicy::NonTemporal]
    {
        for blocks in (0..400).map(|case| case % 4) {
            let [from, to, rest] = [(); 3].map(|()| rng.usize(..200));
            let (len, mut destination) = (blocks * 16 * KIB + rest, vec![0; source.len()]);
            let mut expected = destination.clone();
            expected[to..][..len].copy_from_slice(&source[from..][..len]);
            // SAFETY: both ranges lie within their vectors, and the case runs only if `set` is supported.
            unsafe {
                set.copy(source[from..].as_ptr(), destination[to..].as_mut_ptr(), len, stores)
            };
            assert_same(&destination, &expected);
        }
    }
    Ok(())
}

/// The shuffle takes every pitch of at most half a vector.
fn copy_narrow_rows() -> Result<(), Failed> {
    let stream = Device::cpu()?.stream_builder().route(RouteChoice::Staged).build()?;
    for (pitch, width) in (2..=32).flat_map(|pitch| (1..pitch).map(move |width| (pitch, width))) {
        let (source, mut back) = (random::<u8>(99 * pitch, 2), vec![0; 99 * pitch]);
        let layout = Layout::pitched([99, width], pitch)?;
        let packed = stream.upload(layout.over(&source))?;
        stream.copy(&packed, layout.over(&mut back))?;
        let expected = (0..back.len()).map(|at| if at % pitch < width { source[at] } else { 0 });
        assert_same(&back, &Vec::from_iter(expected));
    }
    Ok(())
}
