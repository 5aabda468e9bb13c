"""Takes files out of the page cache, so that a load has to read the disk."""

import ctypes
import mmap
import os
import re
from pathlib import Path

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def evict(file: Path) -> None:
    # Some loaders never unmap a file, and mapped pages stay in the cache.
    for line in Path("/proc/self/maps").read_text().splitlines():
        if line.endswith(f" {file.resolve()}"):
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            _madvise(start, end - start, mmap.MADV_DONTNEED)
    with file.open("rb") as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read_from_disk() -> int:
    """By this process so far."""
    return int(re.findall(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.M)[0])
