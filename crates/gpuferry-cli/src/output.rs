//! A file to write. It gets its name only when it is whole.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::{Builder, TempPath};

use crate::interrupt;

const PREFIX: &str = ".gpuferry-";

pub struct Output {
    /// With links resolved, so that they are written through.
    path: PathBuf,
    file: File,
    /// `None` if the file has no name yet, so that not even a killed process leaves it behind.
    temporary_name: Option<TempPath>,
}

impl Output {
    pub fn create(path: &Path) -> Result<Self> {
        Self::create_checked(path).with_context(|| format!("can't write {}", path.display()))
    }

    fn create_checked(path: &Path) -> Result<Self> {
        let names_a_file = path.file_name().is_some_and(|name| {
            path.as_os_str().as_encoded_bytes().ends_with(name.as_encoded_bytes())
        });
        ensure!(
            names_a_file && path != Path::new("-"),
            "it is not a regular file; name a file to write"
        );
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let earlier = path.metadata().ok();
        ensure!(
            earlier.as_ref().is_none_or(|earlier| earlier.is_file()),
            "it is not a regular file; name a file to write"
        );
        let folder = folder_of(&path);
        ensure!(folder.is_dir(), "there is no folder {}; create it first", folder.display());
        let (file, temporary_name) = match nameless::create(folder) {
            Some(file) => (file, None),
            None => {
                let mut temporary_files = interrupt::temporary_files();
                let (file, name) = Builder::new()
                    .prefix(PREFIX)
                    .permissions(Permissions::from_mode(0o666))
                    .tempfile_in(folder)?
                    .into_parts();
                temporary_files.push(name.to_path_buf());
                (file, Some(name))
            }
        };
        if let Some(earlier) = earlier {
            // Not every file system has permissions.
            let _ = file.set_permissions(earlier.permissions());
        }
        Ok(Self { path, file, temporary_name })
    }

    pub fn folder(&self) -> &Path {
        folder_of(&self.path)
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).with_context(|| self.failure())
    }

    /// Puts the file in place of any earlier one, in one step.
    pub fn finish(mut self) -> Result<()> {
        self.publish().with_context(|| self.failure())
    }

    fn publish(&mut self) -> io::Result<()> {
        self.file.sync_data()?;
        let _uninterrupted = interrupt::temporary_files();
        let name = match self.temporary_name.take() {
            Some(name) => name,
            None => Builder::new()
                .prefix(PREFIX)
                .make_in(self.folder(), |name| nameless::link(&self.file, name))?
                .into_temp_path(),
        };
        Ok(name.persist(&self.path)?)
    }

    fn failure(&self) -> String {
        format!(
            "can't write {}, which is left as it was (is there room on its disk?)",
            self.path.display()
        )
    }
}

fn folder_of(absolute: &Path) -> &Path {
    absolute.parent().unwrap_or(absolute)
}

/// Linux's `O_TMPFILE`, where the file system has it.
mod nameless {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD};

    use super::{File, Path, io};

    #[cfg(target_os = "linux")]
    pub fn create(folder: &Path) -> Option<File> {
        use rustix::fs::{Mode, OFlags};
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(0o666)).ok()?);
        Path::new(&alias(&file)).exists().then_some(file)
    }

    #[cfg(not(target_os = "linux"))]
    pub fn create(_folder: &Path) -> Option<File> {
        None
    }

    pub fn link(file: &File, name: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, alias(file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
    }

    fn alias(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }
}
