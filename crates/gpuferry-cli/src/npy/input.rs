//! A file to read. It is read rather than mapped, so a file that shrinks gives an error, not a signal.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::header::{Header, shape_text};
use super::region::Region;
use super::reorder::fortran_to_c;
use super::selection::Selection;

pub struct Input {
    pub path: PathBuf,
    /// Its shape is the selection's, if there is one.
    pub header: Header,
    file: File,
    data_start: u64,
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
        Ok(Self { path: path.into(), header, file, data_start, selection: None })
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
            ErrorKind::UnexpectedEof => anyhow!(
                "{} shrank while it was read; run again once it is complete",
                self.path.display()
            ),
            _ => anyhow!("can't read {}: {error}", self.path.display()),
        })
    }

    /// The same array in C order, through a nameless scratch file in `folder` if it isn't already.
    pub fn into_c_order(self, folder: &Path, mut on_progress: impl FnMut(usize)) -> Result<Self> {
        if !self.header.is_transposed() {
            return Ok(self);
        }
        let failure = || {
            format!(
                "can't put {} in C order, which takes {} free bytes in {}",
                self.path.display(),
                self.header.data_bytes(),
                folder.display()
            )
        };
        let file = tempfile::tempfile_in(folder).with_context(failure)?;
        let size = self.header.dtype.size;
        let write = |first: usize, elements: &[u8]| {
            on_progress(elements.len());
            file.write_all_at(elements, (first * size) as u64).with_context(failure)
        };
        fortran_to_c(
            &self.header.shape,
            size,
            |first, elements| self.read(first, elements),
            write,
        )?;
        Ok(Self {
            header: Header { swapped: false, fortran_order: false, ..self.header },
            file,
            data_start: 0,
            selection: None,
            ..self
        })
    }
}
