//! Packs and unpacks several narrow rows with each AVX-512 vector. Its masks keep every load and
//! store off the gaps, which may be another thread's to write.

use std::arch::x86_64::*;

use super::lines::{self, LINE};
use super::rows::Rows;

/// It exists only if the processor can run it.
#[derive(Clone, Copy)]
pub(super) struct Shuffle {
    rows_per_vector: usize,
    /// A bit for each byte of a vector that belongs to a row, on each side.
    masks: [u64; 2],
}

impl Shuffle {
    /// `None` unless a vector holds at least two rows of each side.
    pub(super) fn of(rows: &Rows) -> Option<Self> {
        let (width, pitches) = (rows.width, rows.axis.strides.map(|stride| stride as usize));
        let fits = pitches.iter().all(|pitch| (width..=LINE / 2).contains(pitch));
        if !fits
            || !is_x86_feature_detected!("avx512vbmi2")
            || !is_x86_feature_detected!("avx512bw")
        {
            return None;
        }
        let rows_per_vector = LINE / pitches[0].max(pitches[1]);
        let mask = |pitch| {
            (0..rows_per_vector).fold(0, |mask, row| mask | ((1u64 << width) - 1) << (row * pitch))
        };
        Some(Self { rows_per_vector, masks: pitches.map(mask) })
    }

    /// Returns the last rows, which don't fill a vector.
    ///
    /// # Safety
    /// As for [`block`](super::block). The rows have the width and the strides that made `self`.
    #[target_feature(enable = "avx512bw,avx512vbmi2")]
    pub(super) unsafe fn copy_most(self, mut rows: Rows) -> Rows {
        let (lead, [read, written]) = (rows.lead(), self.masks);
        while rows.axis.extent >= self.rows_per_vector {
            if lead < rows.axis.extent {
                lines::prefetch(rows.from(lead).source);
                lines::prefetch_to_write(rows.from(lead).destination);
            }
            // SAFETY: a masked access touches only the bytes in its mask, which are those of rows.
            unsafe {
                let loaded = _mm512_maskz_loadu_epi8(read, rows.source.cast());
                let spread =
                    _mm512_maskz_expand_epi8(written, _mm512_maskz_compress_epi8(read, loaded));
                _mm512_mask_storeu_epi8(rows.destination.cast(), written, spread);
            }
            rows = rows.from(self.rows_per_vector);
        }
        rows
    }
}
