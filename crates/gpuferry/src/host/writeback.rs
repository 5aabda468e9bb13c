//! Has the disk start on a file's new bytes early.

use std::fs::File;
use std::os::fd::AsRawFd;

/// It doesn't wait for the disk. Any failure shows again when the file is synced.
pub(super) fn start(file: &File) {
    // SAFETY: the call takes no pointers, and the descriptor is open.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}
