//! Random layouts, and a naive account of where their elements lie.

use std::ops::DerefMut;

use fastrand::Rng;
use gpuferry::{Layout, Pod, Result, RouteChoice};

use crate::rig::Rig;

pub const CHOICES: [RouteChoice; 4] =
    [RouteChoice::Auto, RouteChoice::Staged, RouteChoice::Driver, RouteChoice::Repacked];

/// An array within memory of `len` elements, of which the first `skipped` are no part of it.
#[derive(Clone, Debug)]
pub struct Placement<T> {
    pub layout: Layout<T>,
    pub skipped: usize,
    pub len: usize,
    shape: Vec<usize>,
    strides: Vec<isize>,
}

impl<T: Pod> Placement<T> {
    pub fn new(shape: &[usize], strides: &[isize], [skipped, spare]: [usize; 2]) -> Self {
        let reaches =
            shape.iter().zip(strides).map(|(n, s)| n.saturating_sub(1) * s.unsigned_abs());
        Self {
            layout: Layout::with_byte_strides(shape, strides).unwrap(),
            skipped,
            len: skipped + reaches.sum::<usize>().div_ceil(size_of::<T>()) + 1 + spare,
            shape: shape.into(),
            strides: strides.into(),
        }
    }

    /// Each oddity is rare enough that plain pitched and contiguous arrays come up too.
    pub fn random(shape: &[usize], may_repeat: bool, random: &mut Rng) -> Self {
        let mut order: Vec<_> = (0..shape.len()).rev().collect();
        if random.usize(..3) == 0 {
            random.shuffle(&mut order);
        }
        let unit = if random.usize(..5) == 0 { 1 } else { size_of::<T>() };
        let (mut strides, mut covered, mut gaps) = (vec![0; shape.len()], size_of::<T>(), 3);
        for axis in order {
            let gap = match random.usize(..6) {
                0 if gaps > 0 => covered * random.usize(1..3),
                1 if gaps > 0 => unit * random.usize(1..5),
                _ => 0,
            };
            gaps -= usize::from(gap > 0);
            strides[axis] = match random.usize(..12) {
                0 if may_repeat => 0,
                1 if may_repeat => (covered / 2) as isize,
                2 | 3 => -((covered + gap) as isize),
                _ => (covered + gap) as isize,
            };
            covered = (covered + gap) * shape[axis].max(1);
        }
        Self::new(shape, &strides, [0; 2].map(|_| random.usize(..2) * random.usize(..70)))
    }

    /// The byte offset of each element in the whole memory, in row-major order.
    fn offsets(&self) -> Vec<usize> {
        let mut offsets = vec![self.skipped * size_of::<T>()];
        for (&extent, &stride) in self.shape.iter().zip(&self.strides) {
            let steps = |index| if stride < 0 { extent - 1 - index } else { index };
            let along = |start| (0..extent).map(move |i| start + steps(i) * stride.unsigned_abs());
            offsets = offsets.into_iter().flat_map(along).collect();
        }
        offsets
    }

    pub fn read(&self, memory: &[T]) -> Vec<T> {
        let bytes = bytemuck::cast_slice::<T, u8>(memory);
        let element = |at: usize| bytemuck::pod_read_unaligned(&bytes[at..][..size_of::<T>()]);
        self.offsets().into_iter().map(element).collect()
    }

    /// What `memory` would be with `values` written to it.
    pub fn written(&self, memory: &[T], values: &[T]) -> Vec<T> {
        let mut memory = memory.to_vec();
        let bytes = bytemuck::cast_slice_mut::<T, u8>(&mut memory);
        for (at, value) in self.offsets().into_iter().zip(values) {
            bytes[at..][..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(value));
        }
        memory
    }
}

/// A shape of `least_axes` to 8 axes, with at most `most` elements.
pub fn random_shape(least_axes: usize, mut most: usize, random: &mut Rng) -> Vec<usize> {
    let rank = if random.bool() { random.usize(2..=3) } else { random.usize(least_axes..=8) };
    let mut extent = |left: usize| {
        let fair = (most as f64).powf(1.0 / left as f64);
        let extent = random.usize(1..=most.min(1 + (2.0 * fair) as usize));
        most /= extent;
        extent
    };
    let mut shape: Vec<_> = (1..=rank).rev().map(&mut extent).collect();
    random.shuffle(&mut shape);
    shape
}

pub fn host<T: Pod>(
    rig: &Rig,
    values: &[T],
    pinned: bool,
) -> Result<Box<dyn DerefMut<Target = [T]>>> {
    Ok(if pinned { Box::new(rig.device.pinned_from(values)?) } else { Box::new(values.to_vec()) })
}
