"""Makes up for what tifffile's stores can't do."""

from typing import Any

import zarr
from zarr.abc.store import RangeByteRequest
from zarr.storage import StorePath, WrapperStore

from gpuferry._errors import ArrayTypeError


class WholeChunkStore(WrapperStore):  # type: ignore[misc]
    """tifffile's stores refuse the parts of chunks that newer versions of Zarr ask for."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if not isinstance(byte_range, RangeByteRequest):
            return await super().get(key, prototype, byte_range)
        chunk = await super().get(key, prototype)
        return None if chunk is None else chunk[byte_range.start : byte_range.end]


def reading_whole_chunks(array: Any) -> Any:
    """The same Zarr array."""
    path = StorePath(WholeChunkStore(array.store), array.path)
    return zarr.Array(zarr.AsyncArray(array.metadata, path))


def check_byte_order(array: Any, name: str) -> None:
    """tifffile's stores swap the bytes that they read, but not those that they write."""
    # A store of several files has no such list, and can't be written.
    for series in getattr(array.store, "_data", ()):
        if not array.dtype.newbyteorder(series.keyframe.parent.byteorder).isnative:
            raise ArrayTypeError(
                f"{name} is a TIFF file in another byte order than this machine's, which "
                "tifffile's store would write wrongly; give tifffile.memmap(path), or a new file"
            )
