"""Opens and identifies Zarr's stores. Zarr is optional, so only the user imports it."""

import contextlib
import os
import sys
from typing import Any

from gpuferry._arrays import is_instance
from gpuferry._errors import ArgumentError


def open_array(store: Any, name: str, is_written: bool) -> Any:
    """The array in one of Zarr's stores, as tifffile makes them."""
    zarr = sys.modules["zarr"]
    check_not_truncating(store, name)
    if not is_written and not store.read_only:
        # Opening a writable store can create it. ZIP and TIFF stores have no read-only copy.
        with contextlib.suppress(NotImplementedError):
            store = store.with_read_only(True)
    found = zarr.open(store, mode="r" if store.read_only and not is_written else "r+")
    if not isinstance(found, zarr.Array):
        raise ArgumentError(
            f"{name} holds several arrays, such as the levels of a pyramid; open it with "
            "zarr.open, and give one of them"
        )
    return found


def check_not_truncating(store: Any, name: str) -> None:
    """A ZipStore opens its file on first use, even if that is a read."""
    store = _unwrapped(store)
    if (
        is_instance(store, "zarr.storage", "ZipStore")
        and store._zmode == "w"
        and not store._is_open
    ):
        raise ArgumentError(
            f"{name} is in a ZipStore with mode='w' that is not open, and opening it would erase "
            f"{store.path}; give a new ZipStore with mode='r' to read it, or 'a' to write it"
        )


def place_of(array: Any) -> object:
    """Equal for two handles of one array."""
    store = _unwrapped(array.store)
    if is_instance(store, "tifffile.zarr", "ZarrTiffStore"):
        page = store._data[0].keyframe
        return "tiff", os.path.realpath(page.parent.filehandle.path), page.offset, array.path
    if is_instance(store, "zarr.storage", "LocalStore"):
        return "zarr", os.path.realpath(f"{store.root}/{array.path}")
    if not is_instance(store, "zarr.storage", "FsspecStore"):
        return "zarr", str(store), array.path
    path, protocols = f"{store.path}/{array.path}", store.fs.protocol
    if "file" in protocols:
        return "zarr", os.path.realpath(path)
    return "zarr", protocols, os.path.normpath(path)


def _unwrapped(store: Any) -> Any:
    while is_instance(store, "zarr.storage", "WrapperStore"):
        store = store._store
    return store
