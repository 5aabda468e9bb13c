"""Uploads batches ahead of their use.

The uploads are jobs of the engine. The source is asked on the caller's thread, since a DataLoader
is not thread-safe, and a dataset shares its random numbers with the training loop.

Python raises Ctrl-C only where a call begins or a built-in one ends, and where a loop goes round.
So assignments with no call between them take effect together, which is how no batch gets lost.
"""

import collections
import copy
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any, Self

from gpuferry import _arrangement, _libraries, _native
from gpuferry._arrangement import Order
from gpuferry._batch import Batch
from gpuferry._conversion import Conversion, conversion_to
from gpuferry._errors import (
    ArgumentError,
    ForkError,
    PytreeWarning,
    SourceInterruptedError,
    warn,
    whole_number,
)
from gpuferry._library import Library

_END = object()
_BUSY = (
    "this prefetch is already getting a batch, on another thread or within its own source; "
    "hold a lock around next(), or give each thread a prefetch of its own"
)


def prefetch(
    iterable: Iterable[Any],
    depth: int = 2,
    using: str | None = None,
    *,
    device: Any = None,
    keep_shared: bool = False,
    order: Order = "C",
    resumable: bool = False,
    dtype: Any = None,
) -> "Prefetcher":
    """Yields the items of `iterable` on the device, while up to `depth` further ones upload.

    An item is what `to_device` takes. Whatever in it is no dense host array of numbers passes
    through. Each item has been read before the next is asked for, so the source may reuse its host
    arrays and its containers. An exception from the source arrives in its turn. A batch stays valid
    while it is referenced.

    With `resumable`, the source's `state_dict()` is noted after each item, so that the prefetcher's
    own is that of the last batch that you got. The other arguments are as for `to_device`.
    """
    if not (isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")):
        raise ArgumentError(f"{type(iterable).__name__} is not iterable; give a source of batches")
    if resumable and not hasattr(iterable, "state_dict"):
        raise ArgumentError(f"{type(iterable).__name__} has no state_dict(); leave resumable out")
    _arrangement.check(keep_shared, order)
    depth, library = whole_number("depth", depth, 1), _libraries.choose(using, device)
    feed = _Feed(
        iterable, depth, library, keep_shared, order, conversion_to(dtype), bool(resumable)
    )
    return Prefetcher(feed)


@dataclasses.dataclass
class _Feed:
    """What the loops of one prefetcher share."""

    source: Any
    depth: int
    library: Library
    keep_shared: bool
    order: Order
    conversion: Conversion
    is_resumable: bool
    has_warned: bool = False

    def state(self) -> Any:
        return copy.deepcopy(self.source.state_dict()) if self.is_resumable else None


@dataclasses.dataclass
class _Progress:
    """How far the user has got in a loop. It outlasts a `break`."""

    # The source's state after the last batch that was given out, if that is noted.
    state: Any = None
    read_ahead: int = 0
    # Whether the source has been given another state since.
    is_outdated: bool = False


class Prefetcher:
    """What `prefetch` returns. It has its source's length. Public attributes that it lacks itself
    are its source's, to read and to set.

    Each loop over it starts anew if a loop over its source would, as over a `DataLoader`. It is an
    iterator too: a loop goes on from where `next` has got to.
    """

    def __init__(self, feed: _Feed) -> None:
        self._feed, self._progress = feed, _Progress()
        # The pass that `next` began, or the only one of an iterator.
        self._begun: _Pass | None = None
        self._is_beginning = False

    def __iter__(self) -> Iterator[Any]:
        if not self._restarts():
            return self._continue()
        begun, self._begun = self._begun, None
        return begun if begun and not begun.has_ended() else self._begin()

    def __next__(self) -> Any:
        # The built-in `next` would let Ctrl-C in once the batch has been given out.
        return self._continue().__next__()

    def __len__(self) -> int:
        return len(self._feed.source)

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """Drops the batches that `next` or a loop over an iterator has read ahead, and closes the
        source if that has a `close`."""
        if self._begun is not None:
            self._begun.go_on_with(None)
        if close := getattr(self._feed.source, "close", None):
            close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._feed.source, name)
        is_about_state = name in ("state_dict", "load_state_dict")
        return getattr(self, f"_{name}") if is_about_state else found

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._is_own(name):
            try:
                return setattr(self._feed.source, name, value)
            except AttributeError:
                # A list or a generator takes no new attributes, so the prefetcher keeps them.
                if hasattr(self._feed.source, name):
                    raise
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name) if self._is_own(name) else delattr(self._feed.source, name)

    def _is_own(self, name: str) -> bool:
        return name.startswith("_") or name in vars(self) or hasattr(type(self), name)

    def _state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        progress = self._progress
        if progress.state is not None and not (arguments or keywords):
            return copy.deepcopy(progress.state)
        if progress.read_ahead:
            raise ArgumentError(
                f"the source is {progress.read_ahead} batches ahead of you, which a resume from "
                "its state would skip; call prefetch with resumable=True, or save between epochs"
            )
        return self._feed.source.state_dict(*arguments, **keywords)

    def _load_state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        if self._begun is not None and not self._restarts():
            self._begun.go_on_with(self._feed.source)
        else:
            if self._begun is not None:
                self._begun.go_on_with(None)
            self._progress.is_outdated = self._begun is None and self._progress.read_ahead > 0
            self._begun, self._progress = None, _Progress()
        self._progress.state, self._progress.read_ahead = None, 0
        return self._feed.source.load_state_dict(*arguments, **keywords)

    def _restarts(self) -> bool:
        source = self._feed.source
        return (
            source._restarts() if type(source) is Prefetcher else not isinstance(source, Iterator)
        )

    def _continue(self) -> "_Pass":
        if self._begun is None:
            if self._is_beginning:
                raise ArgumentError(_BUSY)
            # Not through `__setattr__`, which is a call that Ctrl-C could end.
            attributes = vars(self)
            attributes["_is_beginning"] = True
            try:
                self._begun = self._begin()
            finally:
                attributes["_is_beginning"] = False
        return self._begun

    def _begin(self) -> "_Pass":
        items = iter(self._feed.source)
        self._progress = _Progress(self._feed.state())
        return _Pass(items, self._feed, self._progress)


@dataclasses.dataclass
class _Turn:
    """What one `next` gives: a batch, an exception, or with neither the loop's end."""

    batch: Batch | None = None
    error: Exception | None = None
    state: Any = None


class _Pass:
    """One loop."""

    def __init__(self, items: Iterator[Any], feed: _Feed, progress: _Progress) -> None:
        self._feed, self._progress, self._process = feed, progress, os.getpid()
        self._items: Iterator[Any] | None = items
        self._ahead: collections.deque[_Turn] = collections.deque()
        # The item that the source has given and that has no turn yet, if there is one.
        self._received: list[Any] = []
        # From when the source is asked until its answer has a turn.
        self._has_asked = False
        self._is_busy = False
        self._stream = _native.Stream(feed.library.device, 0, "prefetch")

    def has_ended(self) -> bool:
        return self._items is None and not any(each.batch or each.error for each in self._ahead)

    def go_on_with(self, items: Iterator[Any] | None) -> None:
        """Drops what was read ahead."""
        ahead, self._ahead, self._items = self._ahead, collections.deque(), items
        self._received, self._has_asked = [], False
        if os.getpid() == self._process:
            # The source may free or refill its buffers now.
            for turn in list(ahead):
                if turn.batch is not None:
                    turn.batch.wait()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if os.getpid() != self._process:
            raise ForkError("this loop began before the process was forked; use `spawn`")
        if self._is_busy:
            raise ArgumentError(_BUSY)
        if self._progress.is_outdated:
            raise ArgumentError("this loop had read ahead before load_state_dict; begin a new one")
        self._is_busy = True
        try:
            self._feed.library.device._reclaim()
            self._read_ahead()
            return self._give_out(self._ahead)
        finally:
            self._is_busy = False

    def _give_out(self, ahead: collections.deque[_Turn]) -> Any:
        if not ahead:
            raise StopIteration
        turn, result = ahead[0], None
        if turn.batch is not None:
            turn.batch.wait()
            try:
                result = turn.batch.result()
            except Exception as error:
                turn.error = error
        del ahead[0]
        self._progress.read_ahead -= turn.batch is not None
        self._progress.state = turn.state
        if turn.error is not None:
            try:
                raise turn.error
            finally:
                # Its traceback has this frame, and the two would keep each other alive.
                del turn
        if turn.batch is None:
            raise StopIteration
        return result

    def _read_ahead(self) -> None:
        ahead = self._ahead
        while (items := self._items) is not None and len(ahead) <= self._feed.depth:
            if ahead and ahead[-1].batch is not None:
                ahead[-1].batch.wait()
            is_last = True
            try:
                turn, is_last = self._next_turn(items)
            except Exception as error:
                turn = _Turn(error=error, state=ahead[-1].state if ahead else self._progress.state)
            if ahead is not self._ahead:
                # It was closed meanwhile.
                return
            ahead += [turn]
            self._progress.read_ahead += turn.batch is not None
            self._items, self._received, self._has_asked = None if is_last else items, [], False

    def _next_turn(self, items: Iterator[Any]) -> tuple[_Turn, bool]:
        feed, received = self._feed, self._received
        if not self._has_asked:
            # Built-in calls alone keep the item, so that Ctrl-C can't come in between.
            receive = functools.partial(received.extend, map(next, [items], [_END]))
            self._has_asked = True
            feed.library.device._trace_call("source of prefetch", receive)
        if not received:
            error = SourceInterruptedError(
                "the source was interrupted here, so it may have lost a batch or ended early; "
                "go on if it survives that, or start the loop anew"
            )
            return _Turn(error=error, state=feed.state()), False
        if received[0] is _END:
            return _Turn(), True
        arrangement = feed.library.arrangement(feed.keep_shared, feed.order)
        batch = Batch(received[0], feed.library, arrangement, feed.conversion)
        if batch.left_on_host and not feed.has_warned:
            feed.has_warned = True
            warn(
                f"{batch.left_on_host} stays on the host, as do all arrays that are sparse, "
                "masked, nested or quantized; move them yourself, or yield their parts",
                PytreeWarning,
            )
        batch.start(self._stream)
        return _Turn(batch, state=feed.state()), False
