//! A file that any thread reads at offsets. It is never mapped, since touching the mapping of a file
//! that has shrunk kills the process.
#![forbid(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::error::{Error, Result};

#[derive(Debug)]
pub(crate) struct InputFile {
    pub(crate) path: PathBuf,
    pub(crate) bytes: usize,
    modified: SystemTime,
    file: File,
}

impl InputFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        // Otherwise opening a pipe would wait for a writer.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        Self::new(file.map_err(|error| Error::unreadable(path, error))?, path)
    }

    pub(crate) fn new(file: File, path: &Path) -> Result<Self> {
        let unreadable = |error| Error::unreadable(path, error);
        let metadata = file.metadata().map_err(unreadable)?;
        if !metadata.is_file() {
            return Err(Error::in_file(path, None, "it is not a regular file; save it as one"));
        }
        let (bytes, modified) = (metadata.len() as usize, metadata.modified().map_err(unreadable)?);
        Ok(Self { path: path.into(), bytes, modified, file })
    }

    /// The range lies within the file as it was opened.
    pub(crate) fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(buffer, offset as u64).map_err(|error| self.failure(error))
    }

    /// Whether all that was read so far is of the file as it was opened. One that was cut and has
    /// grown again reads without an error.
    pub(crate) fn check_is_unchanged(&self) -> Result<()> {
        let now = self.file.metadata().and_then(|now| Ok((now.len() as usize, now.modified()?)));
        match now.map_err(|error| self.failure(error))? {
            now if now == (self.bytes, self.modified) => Ok(()),
            _ => Err(self.changed()),
        }
    }

    fn failure(&self, error: io::Error) -> Error {
        match error.kind() {
            ErrorKind::UnexpectedEof => self.changed(),
            _ => Error::unreadable(&self.path, error),
        }
    }

    fn changed(&self) -> Error {
        let problem = "it has changed since it was opened; try again once it is complete";
        Error::in_file(&self.path, None, problem)
    }
}

impl PartialEq for InputFile {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for InputFile {}
