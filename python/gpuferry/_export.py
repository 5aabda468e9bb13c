"""The protocols of `DeviceArray` that may have to copy it, or need another library."""

import sys
from typing import Any

from gpuferry import _arrays, _dtypes, _native
from gpuferry._arrays import Host
from gpuferry._errors import ArgumentError, ExportError
from gpuferry._native import DeviceArray
from gpuferry._transfer import to_device, to_host

_HOST = (1, 0)


def add_protocols() -> None:
    for name, method in [
        ("__array__", _as_numpy),
        ("__dlpack__", _as_capsule),
        ("__cupy_get_ndarray__", _as_cupy),
    ]:
        method.__name__, method.__qualname__ = name, f"DeviceArray.{name}"
        setattr(DeviceArray, name, method)


def _as_numpy(array: DeviceArray, dtype: Any = None, copy: bool | None = None) -> Host:
    """A copy on the host, so that `numpy.asarray` works as `to_host` does."""
    if copy is False:
        raise ArgumentError("a DeviceArray reaches NumPy only as a copy; drop copy=False")
    result: Host = to_host(array)
    return result if dtype is None else result.astype(dtype, copy=False)


def _as_cupy(array: DeviceArray) -> Any:
    """What `cupy.asarray` asks for if there is no `__cuda_array_interface__`, as for bfloat16."""
    cupy = sys.modules["cupy"]
    return cupy.asarray(to_host(array)) if array.device.ordinal is None else cupy.from_dlpack(array)


def _as_capsule(
    array: DeviceArray,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> object:
    """A DLPack capsule, as the array API standard describes. It is ready on every stream."""
    if stream is not None and (not isinstance(stream, int) or stream == 0 or stream < -1):
        raise ArgumentError(
            f"DLPack allows no stream {stream!r}; give None, -1, 1 for the legacy default stream, "
            "2 for this thread's, or a handle"
        )
    element, exported = _dtypes.to_dlpack(array.dtype), array
    if dl_device is not None and tuple(dl_device) != array.__dlpack_device__():
        if tuple(dl_device) != _HOST or copy is False:
            raise ExportError(
                f"an array on {array.device} can't be shared with DLPack device {dl_device}; "
                "ask for its own device, or for a copy on the CPU"
            )
        exported = to_device(to_host(array), device="cpu")
    elif copy:
        _, carrier = _arrays.in_order(array, array.device, None)
        exported = array.device._allocate(_native.duplicate, carrier, array)
    is_versioned = max_version is not None and max_version[0] >= 1
    return exported._capsule(element, is_versioned, exported is not array)
