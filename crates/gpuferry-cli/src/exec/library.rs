//! The file of the library to preload.

use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hasher};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rustix::fs::StatVfsMountFlags;
use rustix::process::geteuid;

const NAME: &str = "libgpuferry_preload.so";
/// See `build.rs`.
#[cfg(carries_preload)]
const CARRIED: Option<&[u8]> = Some(include_bytes!(env!("GPUFERRY_PRELOAD")));
#[cfg(not(carries_preload))]
const CARRIED: Option<&[u8]> = None;

/// A child that runs as another user has to read it too.
const MODE: u32 = 0o755;
const WRITABLE_BY_OTHERS: u32 = 0o022;
const STICKY: u32 = 0o1000;

pub fn path() -> Result<PathBuf> {
    if let Some(library) = CARRIED {
        // A container's home is often missing or read-only.
        let cache =
            std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let temporary = std::env::temp_dir().join(format!("gpuferry-{}", geteuid().as_raw()));
        return unpack(
            library,
            cache.map(|cache| cache.join("gpuferry")).into_iter().chain([temporary]),
        );
    }
    let path = std::env::current_exe()?.with_file_name(NAME);
    ensure!(
        path.is_file(),
        "a debug build needs {}; run `cargo build -p gpuferry-preload`, or use a release build",
        path.display()
    );
    check_name(&path).map(|()| path)
}

fn unpack(library: &[u8], places: impl IntoIterator<Item = PathBuf>) -> Result<PathBuf> {
    let mut problems = String::new();
    for place in places {
        match unpack_into(library, &place) {
            Ok(path) => return Ok(path),
            Err(error) => problems += &format!("{}: {error}; ", place.display()),
        }
    }
    bail!(
        "can't unpack the library to preload. {problems}set XDG_CACHE_HOME to a folder that only you can write"
    )
}

/// Each build has a folder of its own, so that running programs and printed variables keep theirs.
fn unpack_into(library: &[u8], place: &Path) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    hasher.write(library);
    check_name(place)?;
    let folder = private_folder(&private_folder(place)?.join(format!("{:016x}", hasher.finish())))?;
    check_name(&folder)?;
    let mount = rustix::fs::statvfs(&folder)?;
    ensure!(!mount.f_flag.contains(StatVfsMountFlags::NOEXEC), "its file system is mounted noexec");

    let path = folder.join(NAME);
    let is_ours = path.symlink_metadata().is_ok_and(|file| {
        file.is_file() && file.uid() == geteuid().as_raw() && file.mode() & WRITABLE_BY_OTHERS == 0
    });
    if !(is_ours && fs::read(&path)? == library) {
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        file.write_all(library)?;
        file.as_file().set_permissions(Permissions::from_mode(MODE))?;
        file.persist(&path)?;
    }
    Ok(path)
}

/// Makes the folder and gives its real path, unless another user could put a file or a folder there.
fn private_folder(path: &Path) -> Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(MODE).create(path)?;
    let path = path.canonicalize()?;
    for folder in path.ancestors() {
        let (found, name) = (folder.metadata()?, folder.display());
        ensure!([0, geteuid().as_raw()].contains(&found.uid()), "{name} belongs to another user");
        // In a sticky folder, others can only add names.
        let is_guarded = folder != path && found.mode() & STICKY != 0;
        ensure!(
            is_guarded || found.mode() & WRITABLE_BY_OTHERS == 0,
            "other users can write to {name}"
        );
    }
    Ok(path)
}

fn check_name(path: &Path) -> Result<()> {
    let is_plain = !path.to_string_lossy().contains([' ', ':', '$']);
    ensure!(
        is_plain,
        "LD_PRELOAD can't hold {}, which has a space, a colon or a dollar sign",
        path.display()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folder(parent: &Path, name: &str, mode: u32) -> PathBuf {
        fs::create_dir(parent.join(name)).unwrap();
        fs::set_permissions(parent.join(name), Permissions::from_mode(mode)).unwrap();
        parent.join(name)
    }

    fn private_root() -> tempfile::TempDir {
        tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir().unwrap()
    }

    #[test]
    fn a_library_goes_only_where_no_other_user_can_write() {
        let root = private_root();
        let [open, sticky] = [("open", 0o775), ("sticky", 0o1777)]
            .map(|(name, mode)| folder(root.path(), name, mode));
        std::os::unix::fs::symlink(&open, root.path().join("link")).unwrap();
        let unfit =
            [open.join("a"), sticky.clone(), root.path().join("link/a"), root.path().join("a b")];
        let error = unpack(b"code", unfit.clone()).unwrap_err().to_string();
        assert_eq!(error.matches("other users can write").count(), 3, "{error}");
        assert!(error.contains("a space") && error.contains("XDG_CACHE_HOME"), "{error}");
        let path = unpack(b"code", unfit.into_iter().chain([sticky.join("a")])).unwrap();
        assert!(
            path.starts_with(sticky.canonicalize().unwrap()) && fs::read(path).unwrap() == b"code"
        );
    }

    #[test]
    fn a_file_that_was_changed_or_opened_up_is_replaced() {
        let root = private_root();
        let unpacked = |library: &[u8]| unpack(library, [root.path().join("cache")]).unwrap();
        let (path, other) = (unpacked(b"code"), unpacked(b"other code"));
        fs::write(&path, b"cut").unwrap();
        assert_eq!(fs::read(unpacked(b"code")).unwrap(), b"code");
        fs::set_permissions(&path, Permissions::from_mode(0o777)).unwrap();
        assert_eq!(unpacked(b"code").metadata().unwrap().mode() & 0o777, MODE);
        assert_eq!(fs::read(other).unwrap(), b"other code");
    }
}
