"""One item of `prefetch`, from its source to the device."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuferry import _arrays, _dtypes, _native, _pytree
from gpuferry._arrangement import Arrangement
from gpuferry._arrays import Host
from gpuferry._conversion import Conversion
from gpuferry._errors import ArrayTypeError, Error, ExportError
from gpuferry._library import Library
from gpuferry._native import DeviceArray, Job


class Batch:
    """It holds nothing of the item that the source could still change, once `wait` has returned.

    Each method may be called again after Ctrl-C.
    """

    def __init__(
        self, item: Any, library: Library, arrangement: Arrangement, conversion: Conversion
    ) -> None:
        self._library, self._arrangement, self._conversion = library, arrangement, conversion
        self._leaves, self._structure = _pytree.flatten(item, "batch")
        self._sources: dict[int, Host] = {}
        self._arrays: list[DeviceArray] = []
        # None once it has ended, which lets go of the source's arrays.
        self._job: Job | None = None
        self._error: Error | None = None
        # The path to the first array that its owner would expect to move, and that stays.
        self.left_on_host: str | None = None
        for position, leaf in enumerate(self._leaves):
            if type(leaf) is not np.ndarray and _arrays.is_sparse_or_masked(leaf):
                if getattr(leaf, "is_cpu", True):
                    self.left_on_host = self.left_on_host or self._structure.path(position)
                    self._leaves[position] = _snapshot(leaf)
            elif (source := _movable(leaf)) is not None:
                self._sources[position] = source
            elif isinstance(leaf, np.ndarray | np.void) or hasattr(type(leaf), "iloc"):
                # Strings, dates, records or a table of pandas, which the source may refill.
                self._leaves[position] = leaf.copy()
        self._positions = list(self._sources)

    def start(self, stream: _native.Stream) -> None:
        sources, leaves = list(self._sources.values()), self._leaves
        if not self._arrangement.is_plain:
            moving = [leaves[position] for position in self._positions]
            sources = list(self._arrangement.apply(moving, enumerate(sources)).values())
        try:
            conversion, check = self._conversion, self._library.check_dtype
            self._for_each_source(
                check if conversion.is_plain else lambda source: check(conversion.of(source))
            )
            self._job, self._arrays = stream.device._allocate(
                _native.start_upload, stream, conversion.of_all(sources), will_wait=False
            )
        except Error as error:
            self._error = error
        self._sources = {}
        for position in self._positions:
            leaves[position] = None

    def wait(self) -> None:
        if (job := self._job) is not None:
            job.wait()
            try:
                job.check()
            except Error as error:
                self._error = error
            self._job = None

    def result(self) -> Any:
        self.wait()
        if self._error is not None:
            raise self._error
        library, leaves = self._library, list(self._leaves)
        arrays = self._arrangement.restore(library.adopt(self._arrays), library.transposed)
        for position, array in zip(self._positions, arrays, strict=True):
            leaves[position] = array
        return self._structure.unflatten(leaves)

    def _for_each_source(self, check: Callable[[Host], None]) -> None:
        for position, source in self._sources.items():
            try:
                check(source)
            except Error as error:
                self._structure.locate(error, position)
                raise


def _movable(leaf: Any) -> Host | None:
    try:
        array = None if isinstance(leaf, bytes | np.generic) else _arrays.on_host(leaf)
    except (ArrayTypeError, ExportError):
        return None
    return array if array is not None and _dtypes.is_supported(array.dtype) else None


def _snapshot(array: Any) -> Any:
    """Arrow's arrays never change, and have neither method."""
    duplicate = getattr(array, "clone", None) or getattr(array, "copy", None)
    return array if duplicate is None else duplicate()
