"""Uploads batches ahead of their use.

The uploads are jobs of the engine. The source is asked on the caller's thread, since a DataLoader
is not thread-safe, and a dataset shares its random numbers with the training loop.
"""

import collections
import dataclasses
import os
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np

from gpuferry import _arrays, _dtypes, _libraries, _native, _pytree
from gpuferry._arrays import Host
from gpuferry._errors import ArgumentError, ArrayTypeError, Error, ForkError, whole_number
from gpuferry._library import Library
from gpuferry._native import DeviceArray, Job


def prefetch(
    iterable: Iterable[Any], depth: int = 2, using: str | None = None, *, device: Any = None
) -> "Prefetcher":
    """Yields the items of `iterable` on the device, while up to `depth` further ones upload.

    An item is what `to_device` takes. Whatever in it is no host array of numbers, such as a string,
    a number or None, passes through. Each item has been read before the next is asked for, so the
    source may reuse its buffers. An exception from the source arrives in its turn. A batch stays
    valid while it is referenced.

    `using` and `device` are as for `to_device`.
    """
    if not (isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")):
        raise ArgumentError(f"{type(iterable).__name__} is not iterable; give a source of batches")
    return Prefetcher(iterable, whole_number("depth", depth, 1), _libraries.choose(using, device))


class Prefetcher:
    """What `prefetch` returns. It has its source's length, and those public attributes of its
    source that it lacks itself.

    Each loop over it starts anew if a loop over its source would, as over a `DataLoader`. It is an
    iterator too: a loop goes on from where `next` has got to.
    """

    def __init__(self, source: Iterable[Any], depth: int, library: Library) -> None:
        self._source, self._depth, self._library = source, depth, library
        # The pass that `next` began, or the only one of an iterator.
        self._begun: _Pass | None = None

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self._source, Iterator):
            return self._continue()
        begun, self._begun = self._begun, None
        return begun if begun and not begun.has_ended() else self._begin()

    def __next__(self) -> Any:
        return next(self._continue())

    def __len__(self) -> int:
        return len(self._source)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """Drops the batches that `next` or a loop over an iterator has read ahead, and closes the
        source if that has a `close`."""
        if self._begun is not None:
            self._begun.close()
        if close := getattr(self._source, "close", None):
            close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)

    def _continue(self) -> "_Pass":
        self._begun = self._begun or self._begin()
        return self._begun

    def _begin(self) -> "_Pass":
        return _Pass(iter(self._source), self._depth, self._library)


@dataclasses.dataclass
class _Batch:
    structure: Any
    leaves: list[Any]
    positions: list[int]
    arrays: list[DeviceArray] = dataclasses.field(default_factory=list)
    # None once it has ended, which lets go of the source's arrays.
    job: Job | None = None
    error: Exception | None = None

    def wait(self) -> None:
        if self.job is not None:
            self.job.wait()
            try:
                self.job.check()
            except Error as error:
                self.error = error
            self.job = None


class _Pass:
    """One loop."""

    def __init__(self, items: Iterator[Any], depth: int, library: Library) -> None:
        self._items: Iterator[Any] | None = items
        self._depth, self._library, self._process = depth, library, os.getpid()
        self._ahead: collections.deque[_Batch] = collections.deque()
        self._failure: list[Exception] = []
        self._stream = _native.Stream(library.device, 0, "prefetch")

    def has_ended(self) -> bool:
        return self._items is None and not self._ahead and not self._failure

    def close(self) -> None:
        self._items = None
        if self._ahead and os.getpid() == self._process:
            # The source may free its buffers when it is closed.
            self._ahead[-1].wait()
        self._ahead.clear()
        self._failure.clear()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if os.getpid() != self._process:
            raise ForkError("this loop began before the process was forked; use `spawn`")
        self._library.device._reclaim()
        self._ask_ahead()
        if not self._ahead:
            raise self._failure.pop() if self._failure else StopIteration
        # After Ctrl-C in this wait, the batch is still there.
        self._ahead[0].wait()
        batch = self._ahead.popleft()
        if batch.error is not None:
            raise batch.error
        arrays = self._library.adopt(batch.arrays)
        for position, array in zip(batch.positions, arrays, strict=True):
            batch.leaves[position] = array
        return _pytree.rebuild(batch.structure, batch.leaves)

    def _ask_ahead(self) -> None:
        while self._items is not None and len(self._ahead) <= self._depth:
            if self._ahead:
                self._ahead[-1].wait()
            try:
                item = self._library.device._trace_call("source of prefetch", self._items.__next__)
                self._ahead.append(self._send(item))
            except Exception as error:
                if not isinstance(error, StopIteration):
                    self._failure.append(error)
                self._items = None

    def _send(self, item: Any) -> _Batch:
        leaves = _pytree.leaves(item)
        found = {at: each for at, leaf in enumerate(leaves) if (each := _movable(leaf)) is not None}
        for position in found:
            leaves[position] = None
        # The source may change its containers too, so the structure is a copy.
        batch = _Batch(_pytree.rebuild(item, leaves), leaves, list(found))
        try:
            batch.job, batch.arrays = _native.start_upload(self._stream, list(found.values()))
        except Error as error:
            batch.error = error
        return batch


def _movable(leaf: Any) -> Host | None:
    try:
        array = None if isinstance(leaf, bytes | np.generic) else _arrays.on_host(leaf)
    except ArrayTypeError:
        return None
    return array if array is not None and _dtypes.is_supported(array.dtype) else None
