"""The exceptions, the warnings, and the checks of plain arguments."""

import numbers
import operator
import sys
import warnings
from types import FrameType
from typing import Any


class Error(Exception):
    """The base of gpuferry's exceptions. Each is also the built-in one that fits."""


class ArgumentError(Error, ValueError):
    """An argument is out of range, or doesn't fit another."""


class RowIndexError(ArgumentError, IndexError):
    """An index in `rows` names no row of its table."""


class MissingTensorError(ArgumentError, KeyError):
    """A model has no tensor of the name that was asked for."""

    # A KeyError would show its message in quotes.
    __str__ = Exception.__str__


class ModelFileError(Error, ValueError):
    """A model's file is damaged, is of another format, or changed while it was read."""


class ArrayTypeError(Error, TypeError):
    """Something is no array, lies on the wrong side of the link, or has the wrong element type."""


class ExportError(Error, BufferError):
    """An array can't be exchanged with another library as asked."""


class LibraryError(Error, ImportError):
    """The library that `using` names is missing, or can't use this device."""


# With the bases the other way round, Dask could not unpickle it.
class OutOfMemoryError(MemoryError, Error):
    """The device, the host or the budget for pinned memory has no room."""


class DeviceError(Error, RuntimeError):
    """The device or its driver failed or refused."""


class NoDeviceError(DeviceError):
    """The GPU that was asked for doesn't exist, or its driver is missing or too old."""


class DeviceLostError(DeviceError):
    """A kernel faulted. The device takes no more work until the process restarts."""


class ForkError(DeviceError):
    """A forked process tried to use a device that its parent had opened."""


class StreamCapturedError(DeviceError):
    """A graph is being captured, and the call would spoil it."""


class TransferTimeoutError(Error, TimeoutError):
    """A transfer has not ended within the time that was allowed. It goes on."""


class SourceInterruptedError(Error, RuntimeError):
    """Ctrl-C came while `prefetch` was in its source, which may have lost a batch or ended."""


class PytreeWarning(RuntimeWarning):
    """An array in a batch stays on the host, or a mapping comes back as a dict."""


class TransferWarning(RuntimeWarning):
    """A transfer failed and nobody asked for its result, or one of its callbacks raised."""


class NoGpuWarning(RuntimeWarning):
    """There is no usable GPU, so the CPU device stands in."""


def warn(message: str, category: type[Warning]) -> None:
    """As from the user's line that called gpuferry."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and _is_internal(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def _is_internal(frame: FrameType) -> bool:
    # Our context managers are entered through contextlib.
    names = frame.f_globals
    return names.get("__package__") == __package__ or names.get("__name__") == "contextlib"


def whole_number(name: str, value: Any, least: int, most: int = sys.maxsize) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        # Sizes are often typed as 1e9.
        number = int(value) if isinstance(value, numbers.Real) and value % 1 == 0 else None  # type: ignore[call-overload]
    if number is None or not least <= number <= most:
        bounds = f"from {least} to {most}" if most < sys.maxsize else f"of at least {least}"
        raise ArgumentError(f"{name} is {value!r}; give a whole number {bounds}")
    return number
