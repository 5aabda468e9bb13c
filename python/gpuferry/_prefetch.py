"""Uploads batches ahead of their use, on a thread of their own."""

import atexit
import collections
import dataclasses
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np

from gpuferry import _arrays, _dtypes, _libraries, _native, _nest
from gpuferry._arrays import Host
from gpuferry._device import Device
from gpuferry._errors import ArgumentError, ForkError, whole_number
from gpuferry._libraries import Library, Using
from gpuferry._native import DeviceArray


def prefetch(
    iterable: Iterable[Any], depth: int = 2, using: Using = None, *, device: Any = None
) -> "Prefetcher":
    """Yields the items of `iterable` on the device, while up to `depth` further ones upload.

    An item is what `to_device` takes. Whatever in it is no host array of numbers, such as a string,
    a number or None, passes through. Another thread asks for the items, each only once the one
    before has been read, so the source may reuse its buffers. An exception from the source arrives
    in its turn. A batch stays valid while it is referenced.

    `using` and `device` are as for `to_device`.
    """
    if not (isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")):
        raise ArgumentError(f"{type(iterable).__name__} is not iterable; give a source of batches")
    return Prefetcher(iterable, whole_number("depth", depth, 1), _libraries.choose(using, device))


class Prefetcher:
    """What `prefetch` returns. It starts anew for each loop if its source does, as a `DataLoader`
    does, and has its source's length. `next` works on it too."""

    def __init__(self, source: Iterable[Any], depth: int, library: Library) -> None:
        self._source, self._depth, self._library = source, depth, library
        self._passes: weakref.WeakSet[_Pass] = weakref.WeakSet()
        # The pass that `next` began, or the only one of an iterator.
        self._begun: _Pass | None = None

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self._source, Iterator):
            return self._continue()
        begun, self._begun = self._begun, None
        return begun if begun and not begun.feed.is_closed else self._begin()

    def __next__(self) -> Any:
        return next(self._continue())

    def __len__(self) -> int:
        return len(self._source)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """Ends the loops in progress and drops their batches, as dropping their iterators does."""
        for each in list(self._passes):
            each.feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _continue(self) -> "_Pass":
        self._begun = self._begun or self._begin()
        return self._begun

    def _begin(self) -> "_Pass":
        begun = _Pass(self._source, self._depth, self._library)
        self._passes.add(begun)
        return begun


@dataclasses.dataclass
class _Batch:
    structure: Any
    leaves: list[Any]
    positions: list[int]
    arrays: list[DeviceArray]


class _Pass:
    """The consumer's end of a feed. The feed's thread doesn't keep it alive."""

    def __init__(self, source: Iterable[Any], depth: int, library: Library) -> None:
        self.library = library
        self.feed = _Feed(source, depth, library.device)
        weakref.finalize(self, self.feed.close)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        batch = self.feed.take()
        self.library.device._reclaim()
        for position, array in zip(batch.positions, self.library.adopt(batch.arrays), strict=True):
            batch.leaves[position] = array
        return _nest.rebuild(batch.structure, batch.leaves)


@dataclasses.dataclass
class _Turn:
    """Keeps a new loop from restarting a source while an abandoned one is still within it. A
    DataLoader with persistent workers has one iterator for all loops."""

    source: object
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


class _Feed:
    def __init__(self, source: Iterable[Any], depth: int, device: Device) -> None:
        self.is_closed = False
        self._depth, self._pid = depth, os.getpid()
        self._ready: collections.deque[_Batch | BaseException] = collections.deque()
        self._changed = threading.Condition()
        self._uploading = threading.Lock()
        self._turn = _turns.setdefault((self._pid, id(source)), _Turn(source))
        with self._turn.lock:
            # A DataLoader forks and sets its signal handlers here, on the user's thread.
            items = iter(source)
        _feeds.add(self)
        stream = _native.Stream(device, 0)
        # It may be stuck in the source for ever, which must not hold up the program's exit.
        threading.Thread(
            target=self._work, args=(items, stream), name="gpuferry-prefetch", daemon=True
        ).start()

    def take(self) -> _Batch:
        if os.getpid() != self._pid:
            raise ForkError("this loop began before the process was forked; use `spawn`")
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self.is_closed)
            taken = StopIteration() if self.is_closed else self._ready.popleft()
            self._changed.notify_all()
        if isinstance(taken, _Batch):
            return taken
        self.close()
        try:
            raise taken
        finally:
            # The exception's traceback holds this frame, and through it the pass.
            del taken

    def close(self, wait: bool = False) -> None:
        if os.getpid() != self._pid:
            return
        with self._changed:
            self.is_closed = True
            self._ready.clear()
            self._changed.notify_all()
        if wait:
            with self._uploading:
                pass

    def _work(self, items: Iterator[Any], stream: _native.Stream) -> None:
        try:
            while self._wait_for_room():
                with self._turn.lock:
                    if not self.is_closed:
                        self._put(self._upload(next(items), stream))
        except BaseException as error:
            self._put(error)

    def _wait_for_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: len(self._ready) < self._depth or self.is_closed)
            return not self.is_closed

    def _put(self, result: _Batch | BaseException) -> None:
        with self._changed:
            if not self.is_closed:
                self._ready.append(result)
            self._changed.notify_all()

    def _upload(self, item: Any, stream: _native.Stream) -> _Batch:
        leaves = _nest.leaves(item)
        found = {
            at: array for at, leaf in enumerate(leaves) if (array := _movable(leaf)) is not None
        }
        with self._uploading:
            arrays = [] if self.is_closed else _native.upload(stream, list(found.values()))
        for position in found:
            leaves[position] = None
        # The source may change its containers too.
        return _Batch(_nest.rebuild(item, leaves), leaves, list(found), arrays)


def _movable(leaf: Any) -> Host | None:
    array = None if isinstance(leaf, bytes | np.generic) else _arrays.on_host(leaf)
    return array if array is not None and _dtypes.is_supported(array.dtype) else None


_feeds: weakref.WeakSet[_Feed] = weakref.WeakSet()
_turns: weakref.WeakValueDictionary[tuple[int, int], _Turn] = weakref.WeakValueDictionary()


@atexit.register
def _end_uploads() -> None:
    """The driver may not be called once the process is exiting."""
    for feed in list(_feeds):
        feed.close(wait=True)
