//! A file to read. It is read rather than mapped, so a file that shrinks gives an error, not a signal.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use gpuferry::RawArray;
use gpuferry::files::array_in_file;

use super::header::{Header, shape_text};
use super::region::Region;
use super::reorder::fortran_to_c;
use super::selection::Selection;

/// A copy has at most 8 axes, and an element's bytes can take two of them.
const MOST_SELECTED_AXES: usize = 6;
const SCRATCH_COPY_BYTES: usize = 4 << 20;

pub struct Input {
    pub path: PathBuf,
    /// Its shape is the selection's, if there is one.
    pub header: Header,
    file: File,
    data_start: u64,
    data_end: u64,
    selection: Option<Selection>,
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_checked(path).with_context(|| format!("can't read {}", path.display()))
    }

    fn open_checked(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for a writer.
        let metadata = path.metadata().map_err(|error| anyhow!("{error}; check the path"))?;
        ensure!(metadata.is_file(), "it is not a regular file; pass a .npy file");
        let file = File::open(path)?;
        let (header, data_start) = Header::read(&file)?;
        let (needed, present) =
            (header.data_bytes() as u64, metadata.len().saturating_sub(data_start));
        ensure!(
            present >= needed,
            "it is cut short: shape {} of {} needs {needed} bytes of data, and it has {present}; copy or save it again",
            shape_text(&header.shape),
            header.dtype
        );
        Ok(Self {
            path: path.into(),
            header,
            file,
            data_start,
            data_end: data_start + needed,
            selection: None,
        })
    }

    /// Narrows a whole file to a region.
    pub fn select(self, region: &Region) -> Result<Self> {
        let picks = region
            .picks(&self.header.shape)
            .with_context(|| format!("--region '{region}' doesn't suit {}", self.path.display()))?;
        let shape = picks.iter().filter(|pick| pick.keeps_axis).map(|pick| pick.count).collect();
        let mut axes: Vec<_> = picks.into_iter().zip(self.header.shape.iter().copied()).collect();
        if !self.header.fortran_order {
            axes.reverse();
        }
        let selection = Some(Selection::new(axes.into_iter(), self.header.dtype.size));
        Ok(Self { header: Header { shape, ..self.header }, selection, ..self })
    }

    /// Its elements, as a source that gpuferry's workers read.
    pub fn array(&self) -> Result<RawArray> {
        let (whole, size) = ((0, vec![(self.header.len(), 1)]), self.header.dtype.size);
        let (first, axes) = self.selection.as_ref().map_or(whole, Selection::layout);
        let (shape, strides): (Vec<_>, Vec<_>) =
            axes.into_iter().map(|(extent, stride)| (extent, stride * size as isize)).unzip();
        let offset = self.data_start as usize + first * size;
        let mut array = array_in_file(&self.file, &self.path, offset, &shape, size)?
            .with_byte_strides(&strides)?;
        if self.header.swapped {
            array = array.byte_swapped(self.header.dtype.number_bytes())?;
        }
        Ok(array)
    }

    /// Fails if it is shorter than when it was opened.
    pub fn check_is_whole(&self) -> Result<()> {
        let has_shrunk = self.file.metadata().is_ok_and(|now| now.len() < self.data_end);
        if has_shrunk { Err(self.shrank()) } else { Ok(()) }
    }

    fn shrank(&self) -> anyhow::Error {
        anyhow!("{} shrank while it was read; run again once it is complete", self.path.display())
    }

    /// Fills `elements` from element number `first` on, in this machine's byte order.
    pub fn read(&self, first: usize, elements: &mut [u8]) -> Result<()> {
        match &self.selection {
            Some(selection) => {
                selection.read(first, elements, &|first, run| self.read_run(first, run))
            }
            None => self.read_run(first, elements),
        }?;
        if self.header.swapped {
            self.header.dtype.swap_bytes(elements);
        }
        Ok(())
    }

    fn read_run(&self, first: usize, elements: &mut [u8]) -> Result<()> {
        let position = self.data_start + (first * self.header.dtype.size) as u64;
        self.file.read_exact_at(elements, position).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => self.shrank(),
            _ => anyhow!("can't read {}: {error}", self.path.display()),
        })
    }

    /// Whether it has to be rewritten before a pipeline can read it in Fortran's order, or else in C's.
    pub fn needs_scratch(&self, fortran_order: bool) -> bool {
        self.header.is_transposed() != fortran_order
            || self
                .selection
                .as_ref()
                .is_some_and(|each| each.layout().1.len() > MOST_SELECTED_AXES)
    }

    /// The same array in that order and with no gaps, in a nameless scratch file in `folder`.
    pub fn into_scratch(
        self,
        fortran_order: bool,
        folder: &Path,
        mut on_progress: impl FnMut(usize),
    ) -> Result<Self> {
        let (bytes, size) = (self.header.data_bytes(), self.header.dtype.size);
        let turns = self.header.is_transposed() != fortran_order;
        let failure = || {
            let (path, folder) = (self.path.display(), folder.display());
            let goal = if turns { "in C order" } else { "together" };
            format!("can't put {path} {goal}, which takes {bytes} free bytes in {folder}")
        };
        let file = tempfile::tempfile_in(folder).with_context(failure)?;
        let mut write = |first: usize, elements: &[u8]| {
            on_progress(elements.len());
            file.write_all_at(elements, (first * size) as u64).with_context(failure)
        };
        if turns {
            let read = |first, elements: &mut [u8]| self.read(first, elements);
            fortran_to_c(&self.header.shape, size, read, write)?;
        } else {
            let step = SCRATCH_COPY_BYTES / size * size;
            let mut buffer = vec![0; step];
            for start in (0..bytes).step_by(step) {
                let elements = &mut buffer[..step.min(bytes - start)];
                self.read(start / size, elements)?;
                write(start / size, elements)?;
            }
        }
        Ok(Self {
            header: Header { swapped: false, fortran_order, ..self.header },
            file,
            data_start: 0,
            data_end: bytes as u64,
            selection: None,
            ..self
        })
    }
}
