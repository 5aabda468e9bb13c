"""Pins a user's array where it is."""

import contextlib
import weakref
from typing import Any, Generic, TypeVar

from gpuferry import _arrays, _native
from gpuferry._device import Device
from gpuferry._errors import Error

_A = TypeVar("_A")


class Registration(Generic[_A]):
    """What `pin` returns. The array stays pinned until this is closed or collected.

    Attributes:
        array: What was given to `pin`. A `with` statement gives it too.
    """

    def __init__(self, array: _A, device: Device) -> None:
        memory = _arrays.host_array(array, "the array to pin")
        device._check_no_capture()
        self.array, self._device = array, device
        self._registration = device._allocate(
            _native.Registration, device, memory, memory.flags.writeable
        )
        self._finalizer = weakref.finalize(self, _unpin_collected, device, self._registration)
        self._finalizer.atexit = False

    def close(self) -> None:
        """Waits for all work on the device, and unpins the array. A second call does nothing."""
        if self._finalizer.alive:
            self._device.synchronize()
            self._registration.unregister()
            self._finalizer.detach()

    def __enter__(self) -> _A:
        return self.array

    def __exit__(self, *_: object) -> None:
        self.close()


def pin(array: _A, *, device: Any = None) -> Registration[_A]:
    """Pins a host array in place, so that the GPU copies it and its views without the CPU.

    Use the result in a `with` statement, or keep it for as long as the array should stay pinned.
    Pinning and unpinning take longer than one copy, and unpinning waits for the whole GPU, so this
    pays for an array that moves often. It raises `OutOfMemoryError` beyond the device's pinned
    budget, or if the system refuses. A part of an array that is pinned already is left as it is,
    and so stays pinned only as long as the whole does.
    """
    return Registration(array, Device(device))


def _unpin_collected(device: Device, registration: _native.Registration) -> None:
    """During a graph capture it is left to the pinned pool, and in a forked child to the parent."""
    with contextlib.suppress(Error):
        device._check_no_capture()
        device._record().synchronize()
        registration.unregister()
