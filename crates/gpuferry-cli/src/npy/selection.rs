//! Reads the elements of a region from a file, in the file's order of axes and in bounded memory.
//! Elements that lie close together come with one read, and the rest of the file is left alone.

use std::ops::Range;

use anyhow::Result;

use super::region::Pick;

/// The most that one read takes in only to pick elements from.
const LONGEST_STRETCH: usize = 1 << 20;
/// A read costs about as much as this many more bytes in another.
const READ_COST_BYTES: usize = 4 << 10;

pub struct Selection {
    /// The file's number of the first element.
    first: usize,
    /// The slowest first. There is at least one.
    axes: Vec<Axis>,
    size: usize,
}

#[derive(Clone, Copy)]
struct Axis {
    extent: usize,
    /// In elements of the file.
    stride: isize,
    /// The selected elements for each index.
    inner_len: usize,
}

/// A range of the elements that `axes` select, from the file's element `first` on.
struct Share<'a> {
    first: usize,
    axes: &'a [Axis],
    range: Range<usize>,
}

impl Selection {
    /// `picks` has each of the file's axes with its extent, the fastest first.
    pub fn new(picks: impl Iterator<Item = (Pick, usize)>, size: usize) -> Self {
        let (mut first, mut whole_len) = (0, 1);
        let mut axes = vec![Axis { extent: 1, stride: 1, inner_len: 1 }];
        for (pick, whole_extent) in picks {
            let (inner, stride) = (axes[0], pick.step * whole_len as isize);
            match inner.extent {
                _ if pick.count == 1 => {}
                1 => axes[0] = Axis { extent: pick.count, stride, ..inner },
                extent if inner.stride.checked_mul(extent as isize) == Some(stride) => {
                    axes[0].extent *= pick.count
                }
                extent => axes.insert(
                    0,
                    Axis { extent: pick.count, stride, inner_len: extent * inner.inner_len },
                ),
            }
            first += pick.first * whole_len;
            whole_len *= whole_extent;
        }
        Self { first, axes, size }
    }

    /// The file's number of the first element, and each axis's extent and stride in elements.
    pub fn layout(&self) -> (usize, Vec<(usize, isize)>) {
        (self.first, self.axes.iter().map(|axis| (axis.extent, axis.stride)).collect())
    }

    /// Fills `elements` from the selected element number `first` on. `read` does so for the file's.
    pub fn read(
        &self,
        first: usize,
        elements: &mut [u8],
        read: &impl Fn(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let range = first..first + elements.len() / self.size;
        self.fill(
            Share { first: self.first, axes: &self.axes, range },
            elements,
            &mut Vec::new(),
            read,
        )
    }

    fn fill(
        &self,
        share: Share<'_>,
        elements: &mut [u8],
        stretch: &mut Vec<u8>,
        read: &impl Fn(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        if share.range.is_empty() {
            return Ok(());
        }
        let (span, indices, fastest) =
            (share.span(), share.indices(), self.axes[self.axes.len() - 1]);
        if share.axes.len() == 1 && (fastest.stride == 1 || indices.len() == 1) {
            return read(span.start, elements);
        }
        let runs = share.range.len() / if fastest.stride == 1 { fastest.extent } else { 1 };
        let worthwhile = runs.saturating_mul(READ_COST_BYTES).saturating_add(elements.len());
        if span.len() * self.size <= worthwhile.min(LONGEST_STRETCH) {
            stretch.resize(span.len() * self.size, 0);
            read(span.start, stretch)?;
            self.pick(
                Share { first: share.first.wrapping_sub(span.start), ..share },
                stretch,
                elements,
            );
            return Ok(());
        }
        if indices.len() == 1 {
            return self.fill(share.at(indices.start), elements, stretch, read);
        }
        let (Range { start, end }, middle) =
            (share.range, indices.start.midpoint(indices.end) * share.axes[0].inner_len);
        let (front, back) = elements.split_at_mut((middle - start) * self.size);
        self.fill(Share { range: start..middle, ..share }, front, stretch, read)?;
        self.fill(Share { range: middle..end, ..share }, back, stretch, read)
    }

    /// Like `fill`, from memory.
    fn pick(&self, share: Share<'_>, stretch: &[u8], mut elements: &mut [u8]) {
        #[inline(always)]
        fn one_by_one(share: &Share<'_>, stretch: &[u8], elements: &mut [u8], size: usize) {
            for (index, element) in share.range.clone().zip(elements.chunks_exact_mut(size)) {
                element.copy_from_slice(&stretch[share.position(index) * size..][..size]);
            }
        }
        match (share.axes, self.size) {
            ([Axis { stride: 1, .. }], size) => {
                elements.copy_from_slice(&stretch[share.span().start * size..][..elements.len()])
            }
            // A constant size turns each copy into one move.
            ([_], 1) => one_by_one(&share, stretch, elements, 1),
            ([_], 2) => one_by_one(&share, stretch, elements, 2),
            ([_], 4) => one_by_one(&share, stretch, elements, 4),
            ([_], size) => one_by_one(&share, stretch, elements, size),
            (_, size) => {
                for inner in share.indices().map(|index| share.at(index)) {
                    let (front, rest) = elements.split_at_mut(inner.range.len() * size);
                    self.pick(inner, stretch, front);
                    elements = rest;
                }
            }
        }
    }
}

impl Share<'_> {
    /// Those that it touches along its slowest axis. It is not empty.
    fn indices(&self) -> Range<usize> {
        self.range.start / self.axes[0].inner_len..self.range.end.div_ceil(self.axes[0].inner_len)
    }

    fn position(&self, index: usize) -> usize {
        self.first.wrapping_add_signed(index as isize * self.axes[0].stride)
    }

    /// Its part with one of those indices.
    fn at(&self, index: usize) -> Self {
        let len = self.axes[0].inner_len;
        let [start, end] =
            [self.range.start, self.range.end].map(|at| at.saturating_sub(index * len).min(len));
        Self { first: self.position(index), axes: &self.axes[1..], range: start..end }
    }

    /// The file's elements from the lowest to the highest that those indices select.
    fn span(&self) -> Range<usize> {
        let ends = [self.indices().start, self.indices().end - 1].map(|index| self.position(index));
        let mut span = ends[0].min(ends[1])..ends[0].max(ends[1]) + 1;
        for Axis { extent, stride, .. } in &self.axes[1..] {
            let reach = (extent - 1) * stride.unsigned_abs();
            if *stride < 0 { span.start -= reach } else { span.end += reach }
        }
        span
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::npy::Region;

    /// The elements of a made-up file, in which each holds its own number, and the bytes read.
    fn select(region: &str, shape: &[usize], range: Range<usize>) -> (Vec<u64>, usize) {
        let picks = region.parse::<Region>().unwrap().picks(shape).unwrap();
        let selection = Selection::new(picks.into_iter().zip(shape.iter().copied()).rev(), 8);
        let (mut elements, bytes_read) = (vec![0u64; range.len()], Cell::new(0));
        let read = |first: usize, bytes: &mut [u8]| {
            assert!(first + bytes.len() / 8 <= shape.iter().product());
            bytes_read.set(bytes_read.get() + bytes.len());
            (first as u64..)
                .zip(bytes.as_chunks_mut().0)
                .for_each(|(at, element)| *element = at.to_ne_bytes());
            Ok(())
        };
        selection.read(range.start, bytemuck::cast_slice_mut(&mut elements), &read).unwrap();
        (elements, bytes_read.get())
    }

    #[test]
    fn any_range_of_any_region_has_the_right_elements() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut shape = vec![random.usize(1..5), random.usize(1..30), random.usize(1..5000)];
            random.shuffle(&mut shape);
            let term = |&extent: &usize| match random.usize(..4) {
                0 => random.usize(..extent).to_string(),
                1 => format!("::{}", [1, -1][random.usize(..2)]),
                _ => format!(
                    "{}::{}",
                    random.usize(..extent),
                    [1, 2, -1, -3, 700][random.usize(..5)]
                ),
            };
            let region = shape.iter().map(term).collect::<Vec<_>>().join(",");
            let mut expected = vec![0];
            for (pick, extent) in
                region.parse::<Region>().unwrap().picks(&shape).unwrap().iter().zip(&shape)
            {
                let indices = (0..pick.count as isize)
                    .map(|at| pick.first.wrapping_add_signed(at * pick.step));
                expected = expected
                    .iter()
                    .flat_map(|outer| {
                        indices.clone().map(move |index| outer * *extent as u64 + index as u64)
                    })
                    .collect();
            }
            let start = random.usize(..expected.len());
            let range = start..random.usize(start..=expected.len());
            assert!(
                select(&region, &shape, range.clone()).0 == expected[range],
                "{region} of {shape:?}"
            );
        }
    }

    #[test]
    fn a_small_region_of_a_huge_file_reads_little() {
        let (elements, bytes_read) = select("::-100000,5:9", &[1 << 20, 1 << 20], 0..44);
        assert_eq!((elements[43], bytes_read), ((48575 << 20) + 8, 44 * 8));
    }
}
