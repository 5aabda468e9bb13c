"""Reads tifffile's stores, which refuse the parts of chunks that newer versions of Zarr ask for."""

from typing import Any

import zarr
from zarr.abc.store import RangeByteRequest
from zarr.storage import StorePath, WrapperStore


class WholeChunkStore(WrapperStore):  # type: ignore[misc]
    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if not isinstance(byte_range, RangeByteRequest):
            return await super().get(key, prototype, byte_range)
        chunk = await super().get(key, prototype)
        return None if chunk is None else chunk[byte_range.start : byte_range.end]


def reading_whole_chunks(array: Any) -> Any:
    """The same Zarr array."""
    path = StorePath(WholeChunkStore(array.store), array.path)
    return zarr.Array(zarr.AsyncArray(array.metadata, path))
