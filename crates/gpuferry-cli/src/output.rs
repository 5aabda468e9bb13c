//! A file that the command writes: an `OutputFile` that no signal leaves behind.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpuferry::OutputFile;

use crate::interrupt;

pub struct Output {
    destination: PathBuf,
    file: OutputFile,
}

impl Output {
    pub fn create(path: &Path) -> Result<Self> {
        Self::create_checked(path).with_context(|| format!("can't write {}", path.display()))
    }

    fn create_checked(path: &Path) -> Result<Self> {
        ensure!(path != Path::new("-"), "it is not a regular file; name a file to write");
        let mut temporary_files = interrupt::temporary_files();
        let file = OutputFile::create(path)?;
        temporary_files.extend(file.temporary_path().map(Path::to_owned));
        Ok(Self { destination: OutputFile::destination(path)?, file })
    }

    pub fn folder(&self) -> &Path {
        self.destination.parent().unwrap_or(&self.destination)
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).with_context(|| failure(&self.destination))
    }

    /// Puts the file in place of any earlier one, in one step.
    pub fn finish(self) -> Result<()> {
        let Self { destination, mut file } = self;
        let publish = || -> io::Result<()> {
            // This may take long, so a signal still ends it.
            file.flush()?;
            let _uninterrupted = interrupt::temporary_files();
            file.finish()
        };
        publish().with_context(|| failure(&destination))
    }
}

fn failure(path: &Path) -> String {
    format!("can't write {}, which is left as it was (is there room on its disk?)", path.display())
}
