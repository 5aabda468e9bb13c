//! The shaped copies that are timed, and a plain account of their runs to check them by.

use gpuferry::{Layout, Result};

use crate::measure::all_in_parallel;

#[derive(Clone, Debug)]
pub enum Shape {
    Pitched(Pitched),
    /// A square matrix of floats, which is in row order on the device.
    Transposed {
        edge: usize,
    },
    /// Runs of one length at these offsets on the host, in rising order.
    Pieces {
        width: usize,
        offsets: Vec<usize>,
    },
}

/// What one `cuMemcpy2D` or `cuMemcpy3D` takes. Widths and pitches are in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Pitched {
    pub width: usize,
    pub rows: usize,
    pub layers: usize,
    pub host_pitch: usize,
    /// The rows from one layer to the next. The device has none to spare.
    pub host_height: usize,
    pub device_pitch: usize,
}

impl Pitched {
    /// The layouts on the host and on the device.
    pub fn layouts(&self) -> Result<[Layout<u8>; 2]> {
        let Self { width, rows, layers, host_pitch, host_height, device_pitch } = *self;
        let host = [host_pitch * host_height, host_pitch, 1].map(|stride| stride as isize);
        Ok([
            Layout::with_byte_strides([layers, rows, width], host)?,
            Layout::pitched([layers, rows, width], device_pitch)?,
        ])
    }
}

impl Shape {
    pub fn rows(width: usize, rows: usize, host_pitch: usize, device_pitch: usize) -> Self {
        Self::Pitched(Pitched {
            width,
            rows,
            layers: 1,
            host_pitch,
            host_height: rows,
            device_pitch,
        })
    }

    pub fn width(&self) -> usize {
        match *self {
            Self::Pitched(Pitched { width, .. }) | Self::Pieces { width, .. } => width,
            Self::Transposed { .. } => size_of::<f32>(),
        }
    }

    pub fn runs(&self) -> usize {
        match self {
            Self::Pitched(pitched) => pitched.rows * pitched.layers,
            Self::Transposed { edge } => edge * edge,
            Self::Pieces { offsets, .. } => offsets.len(),
        }
    }

    pub fn bytes(&self) -> usize {
        self.runs() * self.width()
    }

    /// A run's offsets on the host and on the device.
    #[inline(always)]
    pub fn place(&self, run: usize) -> [usize; 2] {
        match self {
            Self::Pitched(Pitched {
                rows, layers, host_pitch, host_height, device_pitch, ..
            }) => {
                let layer = if *layers == 1 { 0 } else { run / rows };
                [(run + layer * (host_height - rows)) * host_pitch, run * device_pitch]
            }
            Self::Transposed { edge } => {
                [run % edge * edge + run / edge, run].map(|at| at * self.width())
            }
            Self::Pieces { width, offsets } => [offsets[run], run * width],
        }
    }

    /// The bytes up to the last run's end, on the host and on the device.
    pub fn spans(&self) -> [usize; 2] {
        self.place(self.runs() - 1).map(|offset| offset + self.width())
    }

    /// Whether both sides agree in the first `runs`.
    pub fn agree(&self, runs: usize, host: &[u8], device: &[u8]) -> bool {
        let width = self.width();
        all_in_parallel(runs, width.max(16), |mut part| {
            part.all(|run| {
                let [here, there] = self.place(run);
                let (here, there) = (&host[here..][..width], &device[there..][..width]);
                // A call of `memcmp` for each narrow run would take most of the benchmark's time.
                if width <= 4 { here.iter().eq(there) } else { here == there }
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_compared_and_gaps_are_not() {
        let shape = Shape::rows(2, 2, 3, 2);
        assert!(shape.agree(2, &[1, 2, 9, 3, 4], &[1, 2, 3, 4]));
        assert!(!shape.agree(2, &[1, 2, 9, 3, 4], &[1, 2, 3, 5]));
    }
}
