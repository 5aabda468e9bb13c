"""The devices that are open, and the default among them."""

import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Self, TypeVar

from gpuferry import _completions, _gpus, _native, _peers
from gpuferry._errors import OutOfMemoryError, StreamCapturedError, warn, whole_number

# With more held for other libraries' work, the host waits rather than run further ahead of it.
_MOST_HELD = 2 << 30
# An idle GPU passes an event well within this many seconds.
_IDLE_LATENCY = 100e-6
# Further ones replace the oldest, whose work goes on.
_MOST_COPY_STREAMS = 64

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryStats:
    """How much memory a device holds. Sizes are in bytes.

    Attributes:
        device_in_use: In `DeviceArray`s and running calls, or held for other libraries' work.
        pinned_budget: The limit on the sum of the next three, for all devices that share it.
        pinned_in_use: In pinned arrays, or held for other libraries' work.
        pinned_idle: Kept for reuse.
        staging_reserved: Set aside for copies of pageable memory.
        staging_pinned: The part of that which is pinned now.
        staging_refusals: How often such a copy was refused pinning or a thread, and was slower.
    """

    device_in_use: int
    pinned_budget: int
    pinned_in_use: int
    pinned_idle: int
    staging_reserved: int
    staging_pinned: int
    staging_refusals: int


class Device(_native.Device):
    """A GPU, or the CPU device, with its pools.

    `device` is a GPU's number, "cuda:1", "cpu", a device of PyTorch, CuPy or JAX, "auto" for GPU 0
    or else the CPU device, or None for the default device. Equal choices give the same object,
    unless you cap the threads with `workers` or the bytes of pinned memory with `pinned_budget`.
    That opens a device with pools of its own, which aren't freed before `trim`, so keep it.
    """

    _settings: dict[str, int | None]
    _threads: threading.local
    _copy_streams: Callable[[str, int | None, bool], _native.Stream]

    def __new__(
        cls, device: Any = None, *, workers: int | None = None, pinned_budget: int | None = None
    ) -> Self:
        which = get_device() if device is None else device
        is_shared = workers is None and pinned_budget is None
        if is_shared and isinstance(which, cls):
            return which
        ordinal = _gpus.ordinal_of(which)
        if is_shared and ordinal in _process.shared:
            return _process.shared[ordinal]  # type: ignore[return-value]
        if ordinal is not None:
            _gpus.claim_driver()
        if workers is not None:
            workers = whole_number("workers", workers, 1)
        if pinned_budget is not None:
            pinned_budget = whole_number("pinned_budget", pinned_budget, 0)
        opened = super().__new__(cls, ordinal, workers, pinned_budget)
        if not _process.opened:
            _warn_if_trace_is_lost()
        opened._settings = {"workers": workers, "pinned_budget": pinned_budget}
        opened._threads = threading.local()
        opened._copy_streams = functools.lru_cache(_MOST_COPY_STREAMS)(opened._new_copy_stream)
        _process.opened.append(opened)
        return _process.shared.setdefault(ordinal, opened) if is_shared else opened  # type: ignore[return-value]

    def __str__(self) -> str:
        return "cpu" if self.ordinal is None else f"cuda:{self.ordinal}"

    def __repr__(self) -> str:
        own = [f", {key}={value}" for key, value in self._settings.items() if value is not None]
        return f"<gpuferry.Device {self}, {self.name}{''.join(own)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.ordinal, self._settings)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def memory_stats(self) -> MemoryStats:
        """How much memory it holds now."""
        return MemoryStats(**self._memory_stats())

    def synchronize(self) -> None:
        """Waits for all work on the device, that of other libraries too, and for its transfers."""
        self._check_no_capture()
        _completions.wait_for_jobs(self)
        self._record().synchronize()

    def trim(self) -> None:
        """Waits for the device, and gives its idle device memory and pinned memory back."""
        self.synchronize()
        self._record_deferred(0, 0)
        self._trim()

    def _own_stream(self) -> _native.Stream:
        """This thread's, so that no thread waits for what another is waiting for."""
        try:
            return self._threads.stream  # type: ignore[no-any-return]
        except AttributeError:
            stream = self._threads.stream = _native.Stream(self, 0)
            return stream

    def _copy_stream(
        self, direction: str, after: _native.Stream, is_urgent: bool
    ) -> _native.Stream:
        """A stream for copies that run beside the user's kernels, after the work on `after` so far.

        Each stream of the user's has its own, so that a busy one holds up no other's copies.
        """
        stream = self._copy_streams(direction, after.handle, is_urgent)
        stream.wait_event(after.record())
        return stream

    def _new_copy_stream(self, direction: str, _: int | None, is_urgent: bool) -> _native.Stream:
        return _native.Stream(self, None if is_urgent else 0, f"asynchronous {direction}s")

    def _current_streams(self) -> list[_native.Stream]:
        """Where this thread's next work on an array of unknown ownership is likely to go."""
        handles = () if self.ordinal is None else _peers.current_streams(self.ordinal)
        return [self._own_stream(), *map(self._borrow, handles)]

    @functools.cached_property
    def _legacy_stream(self) -> _native.Stream:
        return _native.Stream._borrow(self, _peers.LEGACY_STREAM)

    def _borrow(self, handle: int, owner: object = None) -> _native.Stream:
        """Another library's stream. The result keeps `owner` alive."""
        if handle == _peers.LEGACY_STREAM and not self._is_in_green_context():
            return self._legacy_stream
        return _native.Stream._borrow(self, handle, owner)

    def _check_no_capture(self) -> None:
        if self.ordinal is not None:
            for handle in _peers.streams_that_may_capture(self.ordinal):
                self._borrow(handle).is_idle()

    def _reclaim(self, will_wait: bool = True) -> None:
        """Takes back what other libraries have let go. Only the user's own threads may call it.

        A call that `will_wait` anyway gives an idle device the time to free it for that very call.
        """
        if self._release_deferred():
            try:
                self._check_no_capture()
            except StreamCapturedError:
                return
            self._record_deferred(_IDLE_LATENCY if will_wait else 0, _MOST_HELD)

    def _allocate(self, call: Callable[..., _T], *arguments: Any, will_wait: bool = True) -> _T:
        """Makes a call that allocates, and another once all that is idle has been given back."""
        self._reclaim(will_wait)
        try:
            return call(*arguments)
        except OutOfMemoryError:
            self._make_room()
            return call(*arguments)

    def _make_room(self) -> None:
        """Gives all idle memory back, that in other libraries' caches too."""
        # Saves hold their snapshots.
        _completions.wait_for_jobs(None)
        self.trim()
        if self.ordinal is not None:
            _peers.empty_caches(self.ordinal)


class _Process:
    """What a forked child has to forget."""

    def __init__(self) -> None:
        self.opened: list[Device] = []
        # By ordinal, and by each other name that a default was looked up with.
        self.shared: dict[int | str | None, Device] = {}
        self.chosen: Device | None = None

    def after_fork(self) -> None:
        self.opened, self.shared = [], {}


_process = _Process()
os.register_at_fork(after_in_child=_process.after_fork)
_from_environment = functools.cache(_native.device_from_environment)


def _unpickle(ordinal: int | None, settings: dict[str, int | None]) -> Device:
    """Dask unpickles a device for each task, so equal ones share their pools."""
    equal = (
        each for each in _process.opened if (each.ordinal, each._settings) == (ordinal, settings)
    )
    return next(equal, None) or Device("cpu" if ordinal is None else ordinal, **settings)


def _warn_if_trace_is_lost() -> None:
    """The file is written by an exit handler, which a pool's or a forked worker doesn't run."""
    processes = sys.modules.get("multiprocessing")
    if not (processes and processes.parent_process() and _native.has_trace_file()):
        return
    if processes.current_process().daemon or processes.get_start_method() != "spawn":
        warn(
            "GPUFERRY_TRACE saves nothing in a worker of multiprocessing that is forked or "
            "terminated; write `with gpuferry.trace(path):` in the worker",
            RuntimeWarning,
        )


def set_device(device: Any) -> None:
    """Chooses the default device for the whole process. It takes what `Device` takes, or None to
    leave the choice to GPUFERRY_DEVICE again."""
    _process.chosen = None if device is None else Device(device)


def get_device() -> Device:
    """The default device: that of `set_device`, or of GPUFERRY_DEVICE, or else `Device("auto")`."""
    return default_device(lambda: None)


def trim(device: Any = None) -> None:
    """Gives idle memory back to the system, on one device or on all that are open.

    It waits for all work on them. Call it when another library runs short of memory.
    """
    for each in _process.opened if device is None else [Device(device)]:
        each.trim()


def default_device(suggest: Callable[[], int | None]) -> Device:
    """The chosen device, or else the GPU that `suggest` names, or else the automatic choice."""
    if _process.chosen is not None:
        return _process.chosen
    which: int | str | None = _from_environment()
    if which is None and (which := suggest()) is None:
        which = "auto"
    return _process.shared.get(which) or _process.shared.setdefault(which, Device(which))


def device_at(ordinal: int | None) -> Device:
    """The device for memory on this GPU, or on the CPU device."""
    chosen = _process.chosen
    if chosen is not None and chosen.ordinal == ordinal:
        return chosen
    return _process.shared.get(ordinal) or Device("cpu" if ordinal is None else ordinal)
