"""Devices, and the choice among them."""

import dataclasses
import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, Self, TypeVar

from gpuferry import _native, _peers
from gpuferry._errors import (
    ArgumentError,
    ForkError,
    NoGpuWarning,
    OutOfMemoryError,
    StreamCapturedError,
    whole_number,
)

_VARIABLE = "GPUFERRY_DEVICE"
# With more held for other libraries' work, the host waits rather than run further ahead of it.
_MOST_HELD = 2 << 30

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryStats:
    """How much memory a device holds. Sizes are in bytes.

    Attributes:
        device_in_use: In `DeviceArray`s and running calls, or held for other libraries' work.
        pinned_budget: The limit on the sum of the next three.
        pinned_in_use: In pinned arrays, or held for other libraries' work.
        pinned_idle: Kept for reuse.
        staging_reserved: Set aside for copies of ordinary memory.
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
    """A GPU, or the CPU device, with its pools and its copying threads.

    `device` is a GPU's number, "cuda:1", "cpu", a device of PyTorch, CuPy or JAX, "auto" for GPU 0
    or else the CPU device, or None for the default device. Equal choices give the same object,
    unless you cap the threads with `workers` or the bytes of pinned memory with `pinned_budget`.
    That opens a device with pools of its own, which aren't freed before `trim`, so keep it.
    """

    _settings: dict[str, int | None]
    _threads: threading.local
    _legacy_stream: _native.Stream

    def __new__(
        cls, device: Any = None, *, workers: int | None = None, pinned_budget: int | None = None
    ) -> Self:
        which = get_device() if device is None else device
        is_shared = workers is None and pinned_budget is None
        if is_shared and isinstance(which, cls):
            return which
        ordinal = _ordinal(which)
        if is_shared and ordinal in _process.shared:
            return _process.shared[ordinal]  # type: ignore[return-value]
        if ordinal is not None:
            _process.claim_driver()
        opened = super().__new__(
            cls,
            ordinal,
            None if workers is None else whole_number("workers", workers, 1),
            None if pinned_budget is None else whole_number("pinned_budget", pinned_budget, 0),
        )
        opened._settings = {"workers": workers, "pinned_budget": pinned_budget}
        opened._threads = threading.local()
        opened._legacy_stream = _native.Stream._borrow(opened, _peers.LEGACY_STREAM)
        _process.opened.append(opened)
        return _process.shared.setdefault(ordinal, opened) if is_shared else opened  # type: ignore[return-value]

    def __str__(self) -> str:
        return "cpu" if self.ordinal is None else f"cuda:{self.ordinal}"

    def __repr__(self) -> str:
        own = [f", {key}={value}" for key, value in self._settings.items() if value is not None]
        return f"<gpuferry.Device {self}, {self.name}{''.join(own)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Device, str(self), **self._settings), ()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def memory_stats(self) -> MemoryStats:
        """How much memory it holds now."""
        return MemoryStats(**self._memory_stats())

    def synchronize(self) -> None:
        """Waits for all work on the device, that of other libraries too."""
        self._check_no_capture()
        self._record().synchronize()

    def trim(self) -> None:
        """Waits for the device, and gives its idle device memory and pinned memory back."""
        self._check_no_capture()
        self._mark(0)
        self._trim()

    def _own_stream(self) -> _native.Stream:
        """This thread's, so that no thread waits for what another is waiting for."""
        try:
            return self._threads.stream  # type: ignore[no-any-return]
        except AttributeError:
            stream = self._threads.stream = _native.Stream(self, 0)
            return stream

    def _borrow(self, handle: int) -> _native.Stream:
        is_legacy = handle == _peers.LEGACY_STREAM
        return self._legacy_stream if is_legacy else _native.Stream._borrow(self, handle)

    def _check_no_capture(self) -> None:
        if self.ordinal is not None:
            for handle in _peers.streams_that_may_capture(self.ordinal):
                self._borrow(handle).is_idle()

    def _reclaim(self) -> None:
        """Takes back what other libraries have let go. Only the user's own threads may call it."""
        if self._release():
            try:
                self._check_no_capture()
            except StreamCapturedError:
                return
            self._mark(_MOST_HELD)

    def _allocate(self, call: Callable[..., _T], *arguments: Any) -> _T:
        """Makes a call that allocates, and another once all that is idle has been given back."""
        self._reclaim()
        try:
            return call(*arguments)
        except OutOfMemoryError:
            self.trim()
            return call(*arguments)


class _Process:
    """What a forked child has to forget."""

    def __init__(self) -> None:
        self.opened: list[Device] = []
        # By ordinal, and by each other name that a default was looked up with.
        self.shared: dict[int | str | None, Device] = {}
        self.chosen: Device | None = None
        self.driver_owner: int | None = None
        self.has_warned = False

    def claim_driver(self) -> None:
        if self.driver_owner not in (None, os.getpid()):
            raise ForkError(
                "the GPU was in use before this process was forked; start processes with the "
                "`spawn` method, or move the data in the parent"
            )
        if _gpus()[0] > 0:
            self.driver_owner = os.getpid()

    def after_fork(self) -> None:
        self.opened, self.shared = [], {}


_process = _Process()
os.register_at_fork(after_in_child=_process.after_fork)
_gpus = functools.cache(_native.gpu_count)
_from_environment = functools.cache(_native.device_from_environment)


def device_count() -> int:
    """The number of usable GPUs."""
    count = _gpus()[0]
    if count > 0 and _process.driver_owner is None:
        _process.claim_driver()
    return count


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


def _ordinal(which: Any) -> int | None:
    if type(which) is int:
        return whole_number("device", which, 0)
    if isinstance(which, Device):
        return which.ordinal
    if hasattr(which, "local_hardware_id"):
        return None if which.platform == "cpu" else int(which.local_hardware_id)
    # Those were JAX's devices. PyTorch's print as "cuda:1", and CuPy's have an id.
    text = str(getattr(which, "id", which)).strip().lower()
    if text == "auto":
        return 0 if _has_gpu_or_warn() else None
    if text == "cpu":
        return None
    if text == "cuda":
        torch = sys.modules.get("torch")
        return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0
    number = text.removeprefix("cuda:")
    if not (number.isascii() and number.isdigit() and len(number) < 10):
        raise ArgumentError(
            f"device is {which!r}, which is no device; use auto, cpu, or a GPU's number such as 0"
        )
    return int(number)


def _has_gpu_or_warn() -> bool:
    count, reason = _gpus()
    if count == 0 and not _process.has_warned:
        _process.has_warned = True
        warnings.warn(
            f"{reason}. The CPU device stands in; set {_VARIABLE}=cpu to choose it.",
            NoGpuWarning,
            stacklevel=_frames_within_package(),
        )
    return count > 0


def _frames_within_package() -> int:
    frame: FrameType | None = sys._getframe()
    count = 0
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame, count = frame.f_back, count + 1
    return count
