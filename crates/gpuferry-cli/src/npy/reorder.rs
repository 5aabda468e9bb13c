//! Turns a Fortran-ordered array of any size into a C-ordered one, a tile at a time. Tiles are long
//! in both orders, so reads and writes come in runs and the time grows with the size alone.

use anyhow::{Context, Result};
use gpuferry::RawArray;

/// The elements in a run. It is no power of two, whose strides would collide in the cache.
const RUN: usize = 2000;

/// `read` and `write` take the number of a run's first element, and the run's bytes.
pub fn fortran_to_c(
    shape: &[usize],
    element_size: usize,
    read: impl FnMut(usize, &mut [u8]) -> Result<()>,
    write: impl FnMut(usize, &[u8]) -> Result<()>,
) -> Result<()> {
    in_tiles(shape, element_size, RUN, read, write)
}

fn in_tiles(
    shape: &[usize],
    size: usize,
    run: usize,
    mut read: impl FnMut(usize, &mut [u8]) -> Result<()>,
    mut write: impl FnMut(usize, &[u8]) -> Result<()>,
) -> Result<()> {
    let (front, back) = (leading_run(shape, run), reversed(&leading_run(&reversed(shape), run)));
    let tile: Vec<_> = front.into_iter().zip(back).map(|(front, back)| front.max(back)).collect();
    let counts: Vec<_> =
        shape.iter().zip(&tile).map(|(whole, tile)| whole.div_ceil(*tile)).collect();
    let tile_bytes = tile.iter().product::<usize>() * size;
    let buffer = || {
        bytemuck::try_zeroed_vec::<u8>(tile_bytes).ok().with_context(|| {
            format!(
                "can't allocate {} bytes to turn an input from Fortran to C order; raise the process's memory limit, or save the input in C order",
                2 * tile_bytes
            )
        })
    };
    let (mut as_read, mut as_written) = (buffer()?, buffer()?);

    for_each_index(&counts, |place| {
        let origin: Vec<_> = place.iter().zip(&tile).map(|(place, tile)| place * tile).collect();
        let extents: Vec<_> =
            (0..shape.len()).map(|axis| tile[axis].min(shape[axis] - origin[axis])).collect();
        let bytes = extents.iter().product::<usize>() * size;
        for_each_run(shape, &origin, &extents, |first, at, len| {
            read(first, &mut as_read[at * size..][..len * size])
        })?;
        transpose(&as_read[..bytes], &mut as_written[..bytes], &extents, size)?;
        let [shape, origin, extents] = [shape, &origin, &extents].map(reversed);
        for_each_run(&shape, &origin, &extents, |first, at, len| {
            write(first, &as_written[at * size..][..len * size])
        })
    })
}

/// The extents of the longest box of at most `run` elements that is contiguous, axis 0 fastest.
fn leading_run(shape: &[usize], mut run: usize) -> Vec<usize> {
    let take = |&whole: &usize| {
        let extent = whole.min(run);
        run /= extent;
        extent
    };
    shape.iter().map(take).collect()
}

/// Visits a box's contiguous runs, axis 0 fastest: where each starts in the whole array and in the
/// box, and its length.
fn for_each_run(
    shape: &[usize],
    origin: &[usize],
    extents: &[usize],
    mut visit: impl FnMut(usize, usize, usize) -> Result<()>,
) -> Result<()> {
    let merged = (shape.iter().zip(extents).take_while(|(whole, extent)| whole == extent).count()
        + 1)
    .min(shape.len());
    let (len, strides) = (extents[..merged].iter().product(), strides(shape));
    let (corner, mut at) = (dot(origin, &strides), 0);
    for_each_index(&extents[merged..], |index| {
        at += len;
        visit(corner + dot(index, &strides[merged..]), at - len, len)
    })
}

/// Reverses the order of a tile's axes.
fn transpose(source: &[u8], destination: &mut [u8], extents: &[usize], size: usize) -> Result<()> {
    let strides: Vec<_> = strides(extents).iter().map(|stride| (stride * size) as isize).collect();
    let tile =
        RawArray::on_host(source.as_ptr().addr(), extents, size).with_byte_strides(&strides)?;
    Ok(tile.pack(source, destination)?)
}

/// Visits every index below `extents`, none of which is zero, axis 0 fastest.
fn for_each_index(extents: &[usize], mut visit: impl FnMut(&[usize]) -> Result<()>) -> Result<()> {
    let mut index = vec![0; extents.len()];
    loop {
        visit(&index)?;
        let Some(axis) = (0..extents.len()).find(|&axis| index[axis] + 1 < extents[axis]) else {
            return Ok(());
        };
        index[..axis].fill(0);
        index[axis] += 1;
    }
}

fn strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[..axis].iter().product()).collect()
}

fn dot(index: &[usize], strides: &[usize]) -> usize {
    index.iter().zip(strides).map(|(index, stride)| index * stride).sum()
}

fn reversed(axes: &[usize]) -> Vec<usize> {
    axes.iter().rev().copied().collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn tiles_of_any_size_agree_with_moving_each_element(shape in prop::collection::vec(1..8usize, 1..5), size in 1..10usize, run in 1..40usize) {
            let mut source = vec![0; shape.iter().product::<usize>() * size];
            fastrand::Rng::with_seed(1).fill(&mut source);
            let mut expected = Vec::<u8>::new();
            for c_position in 0..source.len() / size {
                let (fortran_position, _) = shape.iter().rev().fold((0, c_position), |(position, rest), extent| (position * extent + rest % extent, rest / extent));
                expected.extend(&source[fortran_position * size..][..size]);
            }

            let mut actual = vec![0; source.len()];
            let read = |first: usize, run: &mut [u8]| {
                run.copy_from_slice(&source[first * size..][..run.len()]);
                Ok(())
            };
            let write = |first: usize, run: &[u8]| {
                actual[first * size..][..run.len()].copy_from_slice(run);
                Ok(())
            };
            in_tiles(&shape, size, run, read, write).unwrap();
            prop_assert_eq!(actual, expected);
        }
    }
}
