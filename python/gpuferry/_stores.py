"""Arrays that are read and written a part at a time, such as those of h5py and Zarr."""

import collections
import concurrent.futures
import math
import numbers
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from gpuferry import _arrays, _dtypes, _hdf5, _zarr
from gpuferry._arrays import Host
from gpuferry._errors import ArgumentError, ArrayTypeError, DeviceError
from gpuferry._grid import Index, shape_of
from gpuferry._hdf5 import PinnedParts

# A tile is written only after the reads of this many later ones, which makes work in place right.
TILES_READ_AHEAD = 3
_MOST_PENDING_WRITES = 2


class Store:
    def __init__(self, array: Any, name: str, is_written: bool) -> None:
        self.array, self.name, self._source = array, name, _source_of(array, name, is_written)
        try:
            self.shape, self.dtype = tuple(map(int, array.shape)), np.dtype(array.dtype)
        except (TypeError, ValueError) as error:
            raise ArrayTypeError(
                f"{name} has shape {array.shape} and type {array.dtype}; give it whole extents and "
                "one of NumPy's types"
            ) from error
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        # Zarr writes a shard as a whole.
        chunks = (is_written and getattr(array, "shards", None)) or getattr(array, "chunks", None)
        is_grid = isinstance(chunks, tuple | list) and len(chunks) == len(self.shape)
        is_grid = is_grid and all(isinstance(each, numbers.Integral) for each in chunks or ())
        self.chunks = tuple(map(int, chunks or ())) if is_grid else None

    @property
    def strides(self) -> tuple[int, ...]:
        """Those that it would have in memory."""
        sizes = (math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        return tuple(size * self.dtype.itemsize for size in sizes)

    def reader(self, index: Index, must_own: bool, pinned: PinnedParts) -> Callable[[], Host]:
        """A call for the stores' thread, which is spared the zeroing of pinned memory.

        With `must_own`, a later write to the store can't change its result.
        """
        zeros = pinned.take(self._source, shape_of(self.shape, index), self.dtype, zeroed=True)

        def read() -> Host:
            if zeros is not None and _hdf5.read_into(self._source, index, zeros):
                return _arrays.host_array(zeros, self.name)
            return self._slice(index, must_own)

        return read

    def _slice(self, index: Index, must_own: bool) -> Host:
        part = self._source[index]
        # Dask's own conversion would drop a mask.
        part = part.compute() if _arrays.is_instance(part, "dask.array", "Array") else part
        part = _arrays.host_array(np.asanyarray(part), self.name)
        shape = shape_of(self.shape, index)
        if (part.shape, _dtypes.native(part.dtype)) != (shape, _dtypes.native(self.dtype)):
            raise ArrayTypeError(
                f"{self.name} gave {part.dtype} of shape {part.shape} where {self.dtype} of shape "
                f"{shape} is due; keep its shape and dtype true to what slicing gives"
            )
        return part.copy() if must_own and not part.flags.owndata else part

    def is_same_as(self, other: Self) -> bool:
        return self.array is other.array or _place_of(self.array) == _place_of(other.array)


def _place_of(array: Any) -> object:
    """Equal for two handles of one dataset."""
    # h5py's views, as of `astype` and `fields`, read from this.
    dataset = getattr(array, "_dset", array)
    if _arrays.is_instance(dataset, "h5py", "Dataset"):
        return "h5py", dataset.id
    if _arrays.is_instance(array, "zarr", "Array"):
        return _zarr.place_of(array)
    return None, id(array)


def _source_of(array: Any, name: str, is_written: bool) -> Any:
    """What to slice for reading."""
    if not _arrays.is_instance(array, "zarr", "Array"):
        return array
    _zarr.check_not_truncating(array.store, name)
    if _arrays.is_instance(array.store, "tifffile.zarr", "ZarrStore"):
        # It imports Zarr, which is optional.
        from gpuferry import _tiff

        if is_written:
            _tiff.check_byte_order(array, name)
        return _tiff.reading_whole_chunks(array)
    return array


def host_array_or_store(array: Any, name: str, is_written: bool) -> Host | Store:
    if _arrays.is_instance(array, "zarr.abc.store", "Store"):
        array = _zarr.open_array(array, name, is_written)
    is_labelled = any(
        _arrays.is_instance(array, "xarray", each) for each in ("DataArray", "Variable")
    )
    # As a store, its memory would not be compared with that of the other arrays.
    if is_labelled and array._in_memory:
        array = _xarray_data(array, name, is_written)
    needed = ("shape", "dtype", "__setitem__" if is_written else "__getitem__")
    on_device = ("__dlpack_device__", "__cuda_array_interface__")
    if (found := _arrays.on_host(array, is_written)) is not None:
        return found
    is_store = all(hasattr(array, each) for each in needed) and not _arrays.is_sparse_or_masked(
        array
    )
    if is_store and not any(hasattr(type(array), each) for each in on_device):
        return Store(array, name, is_written)
    raise ArrayTypeError(
        f"{name} is of type {type(array).__name__}, which is no array in host memory; give a NumPy "
        "array, a CPU tensor, or a store with shape, dtype and slicing, such as an HDF5 dataset"
    )


def _xarray_data(array: Any, name: str, is_written: bool) -> Any:
    # An index's data can be a temporary copy, in which the results would be lost.
    values = getattr(array, "variable", array)._data
    if is_written and _arrays.is_instance(values, "xarray.core.indexing", "PandasIndexingAdapter"):
        raise ArgumentError(f"{name} is an index of xarray, which is read-only; give a copy")
    return array.data


class StoreThread:
    """Makes all calls of one run's stores, in order.

    So no two writes race for a chunk, and a library that is not thread-safe is safe here. Leaving
    it waits for the writes. After an error it waits only for the call that is running.
    """

    def __init__(self) -> None:
        # It starts its thread on first need.
        self._executor = concurrent.futures.ThreadPoolExecutor(1, "gpuferry-stores")
        self._reads: dict[int, concurrent.futures.Future[list[Host]]] = {}
        self._writes: collections.deque[concurrent.futures.Future[None]] = collections.deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            while kind is None and self._writes:
                self._writes.popleft().result()
        finally:
            self._executor.shutdown(cancel_futures=True)

    def read(
        self, tile: int, count: int, reader: Callable[[int], Callable[[], list[Host]]]
    ) -> list[Host]:
        """What the call `reader(tile)` reads, for each of `count` tiles in turn."""
        for later in range(tile, min(tile + 1 + TILES_READ_AHEAD, count)):
            if later not in self._reads:
                self._reads[later] = self._submit(reader(later))
        return self._reads.pop(tile).result()

    def write(self, array: Any, index: Index, values: Host) -> None:
        self._writes.append(self._submit(array.__setitem__, index, values))
        while self._writes and (len(self._writes) > _MOST_PENDING_WRITES or self._writes[0].done()):
            self._writes.popleft().result()

    def _submit(
        self, call: Callable[..., Any], *arguments: Any
    ) -> "concurrent.futures.Future[Any]":
        try:
            return self._executor.submit(call, *arguments)
        except RuntimeError as error:
            raise DeviceError(f"{error}; a store needs a thread to read and write it") from error
