//! A file to read. It is read rather than mapped, so a file that shrinks gives an error, not a signal.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::header::{Header, shape_text};
use super::reorder::fortran_to_c;

pub struct Input {
    pub path: PathBuf,
    pub header: Header,
    file: File,
    data_start: u64,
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
        Ok(Self { path: path.into(), header, file, data_start })
    }

    /// Fills `elements` from the file's element number `first` on, in this machine's byte order.
    pub fn read(&self, first: usize, elements: &mut [u8]) -> Result<()> {
        let position = self.data_start + (first * self.header.dtype.size) as u64;
        self.file.read_exact_at(elements, position).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => anyhow!(
                "{} shrank while it was read; run again once it is complete",
                self.path.display()
            ),
            _ => anyhow!("can't read {}: {error}", self.path.display()),
        })?;
        if self.header.swapped {
            self.header.dtype.swap_bytes(elements);
        }
        Ok(())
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
            ..self
        })
    }
}
