"""NumPy arrays in pinned memory."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuferry import _dtypes, _native
from gpuferry._device import Device
from gpuferry._errors import OutOfMemoryError, whole_number
from gpuferry._native import DeviceArray, View

# Pinning a smaller result would take longer than its download gains.
LEAST_PINNED_RESULT = 256 << 10


def pinned_empty(
    shape: int | Sequence[int], dtype: Any = float, *, device: Any = None
) -> NDArray[Any]:
    """Like `numpy.empty`, in pinned memory, which the GPU copies with no help from the CPU.

    `dtype` may be PyTorch's too. It raises `OutOfMemoryError` beyond the device's pinned budget.
    """
    extents = shape if isinstance(shape, Sequence | np.ndarray) else [shape]
    checked = tuple(whole_number("an extent of shape", extent, 0) for extent in extents)
    element = _dtypes.from_argument(dtype)
    _dtypes.native(element)
    whole_number("the number of bytes", math.prod(checked) * element.itemsize, 0, 1 << 62)
    owner = Device(device)
    return owner._allocate(functools.partial(pinned_array, owner, checked, element, zeroed=True))


def new_result(
    device: Device, shape: tuple[int, ...], dtype: _dtypes.Dtype, may_pin: bool = True
) -> NDArray[Any]:
    """An array that the caller fills: pinned while the budget lasts, and pageable after that.

    Pinning takes longer than the copy. Unless it `may_pin`, it takes only idle pinned memory.
    """
    size = math.prod(shape) * dtype.itemsize
    if size >= LEAST_PINNED_RESULT:
        device._reclaim(will_wait=may_pin)
        with contextlib.suppress(OutOfMemoryError):
            if may_pin:
                return pinned_array(device, shape, dtype, zeroed=False)
            if memory := _native.PinnedMemory.reused(device, size):
                return np.asarray(memory).view(dtype).reshape(shape)
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise OutOfMemoryError(
            f"the host can't allocate {size} bytes; pass a memory-mapped array as out"
        ) from error


def new_results(
    device: Device, sources: Sequence[DeviceArray | View], may_pin: bool
) -> list[NDArray[Any]]:
    """`new_result` for each source, with as little work as can be for a small one."""
    results = _native.small_results(sources, LEAST_PINNED_RESULT)
    for position in [position for position, each in enumerate(results) if each is None]:
        large = sources[position]
        results[position] = new_result(device, large.shape, _dtypes.native(large.dtype), may_pin)
    return results


def pinned_array(
    device: Device,
    shape: tuple[int, ...],
    dtype: _dtypes.Dtype,
    *,
    zeroed: bool,
    shared: bool = True,
) -> NDArray[Any]:
    """Unless it is `shared`, only gpuferry may copy it on the GPU, and it is reused at once."""
    memory = _native.PinnedMemory(device, math.prod(shape) * dtype.itemsize, zeroed, shared)
    return np.asarray(memory).view(dtype).reshape(shape)
