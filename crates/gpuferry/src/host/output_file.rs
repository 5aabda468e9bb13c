//! Writes files so that a failure, such as a full disk, leaves the earlier file as it was.
#![forbid(unsafe_code)]

use std::fs::{File, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags, XattrFlags};
use tempfile::{Builder, TempPath};

use super::writeback;

const PREFIX: &str = ".gpuferry-";
/// Linux's own limit.
const MOST_LINKS: usize = 40;

/// A file that gets its name only when it is whole. Until [`finish`](Self::finish), any earlier
/// file of that name is untouched, so results can replace the input that they are made from.
///
/// ```
/// # use std::io::Write;
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("result.bin");
/// let mut file = gpuferry::OutputFile::create(&path)?;
/// file.write_all(b"result")?;
/// assert!(!path.exists());
/// file.finish()?;
/// assert_eq!(std::fs::read(&path)?, b"result");
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
#[doc(hidden)]
pub struct OutputFile {
    destination: PathBuf,
    file: File,
    /// `None` if the file has no name yet, so that not even a killed process leaves it behind.
    temporary_name: Option<TempPath>,
}

impl OutputFile {
    /// Starts an empty file, with the permissions of any earlier one. It refuses to replace what is
    /// no regular file, and a read-only file even for root.
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        let earlier = metadata_if_any(path.as_ref())?;
        let destination = Self::destination(&path)?;
        // A deleted file is still reachable through /proc, but has no name to take.
        if earlier.as_ref().is_some_and(|earlier| !earlier.is_file() || earlier.nlink() == 0) {
            return Err(not_regular());
        }
        if earlier.as_ref().is_some_and(|earlier| {
            earlier.permissions().readonly() || check_access(&destination).is_err()
        }) {
            let problem = "it is read-only; make it writable, or name another file";
            return Err(io::Error::new(ErrorKind::PermissionDenied, problem));
        }
        let folder = folder_of(&destination);
        let (file, temporary_name) = match create_nameless(folder) {
            Some(file) => (file, None),
            None => {
                let (file, name) = Builder::new()
                    .prefix(PREFIX)
                    .permissions(Permissions::from_mode(0o666))
                    .tempfile_in(folder)
                    .map_err(|error| {
                        let (kind, folder) = (error.kind(), folder.display());
                        io::Error::new(
                            kind,
                            format!(
                                "no file can be made in {folder} ({kind}); name another folder"
                            ),
                        )
                    })?
                    .into_parts();
                (file, Some(name))
            }
        };
        let output = Self { destination, file, temporary_name };
        earlier.inspect(|earlier| output.copy_permissions(earlier));
        Ok(output)
    }

    /// The absolute name that a file created at `path` gets. Symbolic links are followed, also
    /// those whose target doesn't exist yet.
    pub fn destination(path: impl AsRef<Path>) -> io::Result<PathBuf> {
        let last = links_from(path.as_ref()).last().unwrap_or_default();
        // `file_name` overlooks a final `/` or `/.`.
        let is_at_end = |name: &[u8]| last.as_os_str().as_encoded_bytes().ends_with(name);
        let name = last.file_name().filter(|name| is_at_end(name.as_encoded_bytes()));
        let (name, folder) = (name.ok_or_else(not_regular)?, folder_of(&last));
        if metadata_if_any(folder)?.is_none_or(|folder| !folder.is_dir()) {
            let problem = format!("there is no folder {}; create it first", folder.display());
            return Err(io::Error::new(ErrorKind::NotFound, problem));
        }
        Ok(folder.canonicalize()?.join(name))
    }

    /// The file's name until it is finished, on a file system where it needs one. Dropping the file
    /// removes it, but a signal that ends the process doesn't.
    pub fn temporary_path(&self) -> Option<&Path> {
        self.temporary_name.as_deref()
    }

    /// Lets the disk work while the rest is being written.
    pub(crate) fn start_flush(&self) {
        writeback::start(&self.file);
    }

    /// Puts the file in place of any earlier one, in one step, and waits until the disk has it there.
    pub fn finish(mut self) -> io::Result<()> {
        self.flush()?;
        let link = |name: &Path| {
            Ok(rustix::fs::linkat(CWD, alias(&self.file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
        };
        let name = match self.temporary_name {
            Some(name) => name,
            None => Builder::new()
                .prefix(PREFIX)
                .make_in(folder_of(&self.destination), link)?
                .into_temp_path(),
        };
        name.persist(&self.destination)?;
        // A folder that may be written need not be readable.
        File::open(folder_of(&self.destination)).map_or(Ok(()), |folder| sync(&folder))
    }

    /// Failures don't matter: only root may give a file away, and not every file system has these.
    fn copy_permissions(&self, earlier: &Metadata) {
        const ACL: &str = "system.posix_acl_access";
        let _ = fchown(&self.file, None, Some(earlier.gid()));
        let _ = fchown(&self.file, Some(earlier.uid()), None);
        let _ = self.file.set_permissions(earlier.permissions());
        let mut acl = [0; 4096];
        let _ = match rustix::fs::getxattr(&self.destination, ACL, &mut acl) {
            Ok(len) => rustix::fs::fsetxattr(&self.file, ACL, &acl[..len], XattrFlags::empty()),
            // The new file may have inherited one from its folder.
            Err(_) => rustix::fs::fremovexattr(&self.file, ACL),
        };
    }

    /// Whether nobody would tell replacing the earlier file from writing into it.
    fn replaces_cleanly(&self) -> bool {
        let place = |file: &Metadata| (file.dev(), file.uid(), file.gid());
        self.destination.metadata().map_or(true, |earlier| {
            earlier.nlink() == 1
                && self.file.metadata().is_ok_and(|new| place(&new) == place(&earlier))
        })
    }
}

impl Write for OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    /// Waits until the disk has the bytes.
    fn flush(&mut self) -> io::Result<()> {
        sync(&self.file)
    }
}

/// Writes wherever `std::fs::write` can: through an [`OutputFile`] if possible, and else in place.
pub(crate) fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // Such as /dev/stdout. Whoever holds the descriptor would never see a new file.
    let is_descriptor = links_from(path)
        .any(|link| folder_of(&link).canonicalize().is_ok_and(|at| at.starts_with("/proc")));
    let output = (!is_descriptor).then(|| OutputFile::create(path).ok()).flatten();
    if let Some(mut output) = output.filter(OutputFile::replaces_cleanly) {
        output.write_all(bytes)?;
        match output.finish() {
            // A mount point can't be renamed over, and some file systems rename nothing.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::ResourceBusy | ErrorKind::PermissionDenied | ErrorKind::Unsupported
                ) => {}
            finished => return finished,
        }
    }
    write_in_place(path, bytes)
}

/// The part that needs new room goes first, so that a full disk shows before anything is lost.
fn write_in_place(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
    let earlier = file.metadata()?;
    if !earlier.is_file() {
        return file.write_all(bytes);
    }
    let (head, tail) = bytes.split_at(bytes.len().min(earlier.len() as usize));
    file.write_all_at(tail, head.len() as u64)
        .and_then(|()| sync(&file))
        .inspect_err(|_| drop(file.set_len(earlier.len())))?;
    file.write_all_at(head, 0)?;
    file.set_len(bytes.len() as u64)
}

/// Whether [`write`] has a chance. It creates nothing, and opens no pipe, whose reader would take
/// the closing for the end.
pub(crate) fn check_writable(path: &Path) -> io::Result<()> {
    match metadata_if_any(path)? {
        Some(earlier) if earlier.is_dir() => Err(not_regular()),
        Some(_) => check_access(path),
        None => OutputFile::create(path).map(drop),
    }
}

fn check_access(path: &Path) -> io::Result<()> {
    Ok(rustix::fs::access(path, Access::WRITE_OK)?)
}

fn metadata_if_any(path: &Path) -> io::Result<Option<Metadata>> {
    match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

fn not_regular() -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, "it is not a regular file; name a file to write")
}

/// `path`, and then the target of each symbolic link in turn.
fn links_from(path: &Path) -> impl Iterator<Item = PathBuf> {
    let target = |link: &PathBuf| Some(folder_of(link).join(link.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), target).take(MOST_LINKS + 1)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Network file systems report a full disk only here. Some others can't sync at all.
fn sync(file: &File) -> io::Result<()> {
    file.sync_all().or_else(|error| match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::Unsupported => Ok(()),
        _ => Err(error),
    })
}

/// `None` without `O_TMPFILE`, or without the /proc that naming such a file takes.
fn create_nameless(folder: &Path) -> Option<File> {
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(0o666)).ok()?);
    Path::new(&alias(&file)).exists().then_some(file)
}

fn alias(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
