//! The host's vector loops. Each case shows as ignored on a processor that can't run its loop.

#[allow(dead_code, reason = "other loops use the rest")]
#[path = "../../src/host/copy/lines.rs"]
mod lines;
#[path = "../../src/host/copy/stores.rs"]
mod stores;
#[path = "../../src/host/copy/x86.rs"]
mod x86;

use gpuferry::{Device, Layout, RouteChoice};
use libtest_mimic::{Failed, Trial};

use self::stores::StorePolicy;
use crate::rig::{KIB, assert_same, random};

pub fn trials() -> [Trial; 3] {
    let (avx2, avx512) = (is_x86_feature_detected!("avx2"), is_x86_feature_detected!("avx512f"));
    let can_shuffle =
        is_x86_feature_detected!("avx512vbmi2") && is_x86_feature_detected!("avx512bw");
    let trial = |name, is_possible: bool, run: fn() -> Result<(), Failed>| {
        Trial::test(format!("processor::{name}"), run).with_ignored_flag(!is_possible)
    };
    [
        trial("the_avx512_loops_copy_exactly_their_range", avx512, || copy_ranges(0)),
        trial("the_avx2_loops_copy_exactly_their_range", avx2, || {
            copy_ranges(usize::from(is_x86_feature_detected!("avx512f")))
        }),
        trial("the_shuffle_copies_exactly_its_rows", can_shuffle, copy_narrow_rows),
    ]
}

/// `rank` is the loop's place among those that the processor has.
fn copy_ranges(rank: usize) -> Result<(), Failed> {
    assert!(x86::loops(StorePolicy::Plain).next().is_none());
    let (mut rng, source) = (fastrand::Rng::with_seed(1), random::<u8>(80 * KIB, 1));
    for stores in [StorePolicy::Cached, StorePolicy::NonTemporal] {
        let vector_loop = x86::loops(stores).nth(rank).ok_or("the loop is not offered")?;
        for blocks in (0..400).map(|case| case % 4) {
            let [from, to, rest] = [(); 3].map(|()| rng.usize(..200));
            let (len, mut destination) = (blocks * 16 * KIB + rest, vec![0; source.len()]);
            let mut expected = destination.clone();
            expected[to..][..len].copy_from_slice(&source[from..][..len]);
            // SAFETY: both ranges lie within their vectors.
            unsafe {
                vector_loop.copy(source[from..].as_ptr(), destination[to..].as_mut_ptr(), len)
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
