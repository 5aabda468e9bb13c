"""Our streams, and other libraries' as arguments."""

from typing import Any, Literal, Self

from gpuferry import _native
from gpuferry._device import Device, device_at
from gpuferry._errors import ArgumentError, whole_number

Priority = Literal["high", "normal", "low"] | int

_LEVELS = {"high": None, "normal": 0, "low": 0}


class Stream(_native.Stream):
    """A queue of work that waits for no other stream unless it is told to.

    `priority` is "high", "normal", "low", or one of CUDA's levels, where lower is more urgent.
    The copies of a stream above normal overtake gpuferry's other copies.
    """

    def __new__(cls, priority: Priority = "normal", *, device: Any = None) -> Self:
        level = level_of(priority)
        return super().__new__(cls, Device(device), level)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __repr__(self) -> str:
        return f"<gpuferry.Stream {self.handle:#x} on {self.device}>"


def level_of(priority: Priority) -> int | None:
    """None for the device's highest."""
    if not isinstance(priority, str):
        return whole_number("priority", priority, -1000, 1000)
    if priority not in _LEVELS:
        raise ArgumentError(f'priority is {priority!r}; use "high", "normal", "low" or a level')
    return _LEVELS[priority]


def device_of(stream: Any) -> Device | None:
    """The device of a `stream` argument, if it tells."""
    if isinstance(stream, Stream):
        return stream.device
    # PyTorch's name, and CuPy's, whose default streams have -1.
    ordinal = getattr(stream, "device_index", getattr(stream, "device_id", -1))
    return device_at(ordinal) if isinstance(ordinal, int) and ordinal >= 0 else None


def on_device(stream: Any, device: Device) -> _native.Stream | None:
    """A `stream` argument, as a stream of this device. The caller keeps the argument alive."""
    if stream is None:
        return None
    if isinstance(stream, Stream):
        if stream.device is device:
            return stream
        if device.ordinal is None or stream.device.ordinal != device.ordinal:
            raise ArgumentError(
                f"the stream belongs to {stream.device!r}, and the copy to {device!r}; "
                "make the stream with that device"
            )
    return device._borrow(_handle(stream, device))


def _handle(stream: Any, device: Device) -> int:
    if protocol := getattr(stream, "__cuda_stream__", None):
        handle = (protocol() if callable(protocol) else protocol)[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    # A GPU's driver would crash on a number that is no address.
    least = 0 if device.ordinal is None else 1 << 16
    if type(handle) is not int or not (0 <= handle <= 2 or least <= handle < 1 << 63):
        raise ArgumentError(
            f"stream is {stream!r}; give a gpuferry, PyTorch or CuPy stream, or a cudaStream_t"
        )
    return handle
