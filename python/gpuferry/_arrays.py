"""Recognises arrays, and describes them to the extension once their owners' work is ordered."""

import contextlib
import sys
import textwrap
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gpuferry import _dtypes, _native, _peers, _tensors
from gpuferry._device import Device, device_at, get_device
from gpuferry._errors import ArgumentError, ArrayTypeError, Error, ExportError
from gpuferry._native import DeviceArray, View

Host = NDArray[Any]
# A host array, or a view that converts it or takes its rows.
OnHost = Host | View
Described = Host | DeviceArray | View


class Array(Protocol):
    """One array of any library, and not a container of them."""

    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...


# DLPack's device types.
_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
# In place of a stream's handle: its owner names none; all streams have been waited for.
UNKNOWN_STREAM, ANY_STREAM = -1, -2


# Asking about each of thousands of arrays would take longer than their copy. The classes of other
# libraries' arrays are added when they are first seen.
ARRAY_TYPES: set[type] = {np.ndarray, DeviceArray}
_ARRAY_MODULES = ("torch", "torch.nn.parameter", "cupy")
_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__array__", "__array_interface__")


def is_array(leaf: Any) -> bool:
    """Whether its owner would expect it to move. It may be one that can't."""
    kind = type(leaf)
    if isinstance(leaf, np.generic):
        return isinstance(leaf, np.void) or _dtypes.is_supported(leaf.dtype)
    if any(hasattr(kind, name) for name in _PROTOCOLS):
        if kind.__module__ in _ARRAY_MODULES:
            ARRAY_TYPES.add(kind)
        return True
    if isinstance(leaf, type):
        return False
    # An object's own `__getattr__` may raise anything.
    with contextlib.suppress(Exception):
        if is_sparse_or_masked(leaf) or any(hasattr(leaf, name) for name in _PROTOCOLS[:2]):
            return True
    try:
        memoryview(leaf).release()
    except (TypeError, ValueError, BufferError):
        return False
    return True


def one_on_device(
    leaf: Any, role: str, writing: bool = False, owners: set[int] | None = None
) -> tuple[DeviceArray | View, _native.Stream] | None:
    """What `in_order` gives, in fewer calls. None but for a device array of a known class."""
    kind, torch = type(leaf), sys.modules.get("torch")
    if torch is not None and kind is torch.Tensor and leaf.is_cuda and owners is None:
        ordinal = leaf.get_device()
        view = _tensors.view_of(leaf, writing)
        return view, device_at(ordinal)._borrow(_peers.torch_stream(torch, ordinal))
    if kind not in ARRAY_TYPES or on_host(leaf) is not None:
        return None
    return in_order(leaf, device_of(leaf, role, None), None, writing, owners)


def is_sparse_or_masked(array: Any) -> bool:
    """Whether it has more to it than dense elements, as nested and quantized tensors do too."""
    if is_instance(array, "torch", "Tensor"):
        return _tensors.is_special(array)
    if is_instance(array, "pyarrow", "Array") or is_instance(array, "pyarrow", "ChunkedArray"):
        types = sys.modules["pyarrow"].types
        is_numeric = types.is_integer(array.type) or types.is_floating(array.type)
        return bool(is_numeric and array.null_count)
    scipy = sys.modules.get("scipy.sparse")
    return is_instance(array, "numpy.ma", "MaskedArray") or bool(scipy and scipy.issparse(array))


def on_host(array: Any, writing: bool = False) -> Host | None:
    """A NumPy array over the same memory, or None if that is no host array."""
    if isinstance(array, np.ndarray | np.generic):
        if is_instance(array, "numpy.ma", "MaskedArray") and np.ma.is_masked(array):
            raise ArrayTypeError("can't move a masked array; move its filled() form, or its parts")
        if writing and isinstance(array, np.generic):
            return None
        array = np.asarray(array)
        is_bits = array.dtype.names and _dtypes.is_supported(array.dtype)
        return array.view(_dtypes.native(array.dtype)) if is_bits else array  # type: ignore[no-any-return]
    if is_instance(array, "torch", "Tensor"):
        return _tensors.as_numpy(array, writing) if array.is_cpu else None
    if isinstance(array, DeviceArray) or is_instance(array, "cupy", "ndarray"):
        return None
    if type(array).__name__ == "PRNGKeyArray":
        raise ArrayTypeError("can't move JAX's random keys; move their jax.random.key_data")
    if is_instance(array, "jax.core", "Tracer"):
        raise ArrayTypeError("this JAX array is being traced; make the call outside jit and grad")
    if is_instance(array, "jax", "Array") and getattr(array, "is_deleted", bool)():
        raise ArrayTypeError("this JAX array is deleted, as after a donation; give the new one")
    with _exporting(array):
        if hasattr(array, "__dlpack_device__"):
            if array.__dlpack_device__()[0] not in (_CPU, _PINNED):
                return None
            is_jax = is_instance(array, "jax", "Array")
            return np.asarray(array) if is_jax else np.from_dlpack(array)
        if hasattr(array, "__cuda_array_interface__"):
            return None
        try:
            return np.asarray(memoryview(array))
        except TypeError:
            return None


def host_array(array: Any, role: str, writing: bool = False) -> Host:
    found = on_host(array, writing)
    if found is None:
        raise ArrayTypeError(
            f"{role} is of type {type(array).__name__}, which is no array in host memory; "
            "give a NumPy array, a buffer or a CPU tensor"
        )
    return found


def device_of(array: Any, role: str, fallback: Device | None) -> Device:
    """The device that holds an array. `fallback` serves where it fits, or the array doesn't say."""
    if isinstance(array, DeviceArray):
        ordinal = array.device.ordinal
        return fallback if fallback and fallback.ordinal == ordinal else array.device
    if is_instance(array, "torch", "Tensor"):
        if array.is_meta:
            raise ArrayTypeError(
                f"{role} is on the meta device, and has no memory; call to_empty() on its model"
            )
        kind, ordinal = (_CUDA, array.get_device()) if array.is_cuda else (0, 0)
    elif hasattr(array, "__dlpack_device__"):
        kind, ordinal = array.__dlpack_device__()
    elif hasattr(array, "__cuda_array_interface__"):
        # The interface names no GPU, and the CPU device would read the address as the host's.
        default = fallback or get_device()
        return device_at(0) if default.ordinal is None else default
    else:
        kind, ordinal = 0, 0
    if kind not in (_CUDA, _MANAGED):
        raise ArrayTypeError(
            f"{role} is of type {type(array).__name__}, which is no array that gpuferry reads; "
            "give one on the host, or on a GPU with __dlpack__ or __cuda_array_interface__"
        )
    return fallback if fallback and fallback.ordinal == ordinal else device_at(ordinal)


def in_order(
    array: Any,
    device: Device,
    stream: _native.Stream | None,
    writing: bool = False,
    owners: set[int] | None = None,
) -> tuple[DeviceArray | View, _native.Stream]:
    """Describes a device array, and gives a stream that comes after its owner's work on it.

    That is `stream` if there is one. Otherwise it is the owner's, which saves an event. The handle
    of the owner's stream is added to `owners`, or `UNKNOWN_STREAM` or `ANY_STREAM`.
    """
    owners = set() if owners is None else owners
    handle: int | None
    if is_instance(array, "torch", "Tensor"):
        view = _tensors.view_of(array, writing)
        handle = _peers.torch_stream(sys.modules["torch"], array.get_device())
    elif is_instance(array, "cupy", "ndarray"):
        view = View(array, array.data.ptr, array.shape, array.strides, array.dtype)
        handle = _peers.cupy_stream(sys.modules["cupy"], array.device.id)
    elif isinstance(array, DeviceArray):
        stream = stream or device._own_stream()
        if array._exported:
            _follow_all_streams(device, stream, owners)
        owners.add(UNKNOWN_STREAM)
        return array, stream
    elif hasattr(array, "__dlpack__"):
        if writing and is_instance(array, "jax", "Array"):
            raise ArgumentError("out is a JAX array, which never changes; call without out")
        stream = stream or device._own_stream()
        owners.add(UNKNOWN_STREAM)
        with _exporting(array):
            capsule = _capsule(array, stream.handle)
        return _native.import_dlpack(capsule), stream
    else:
        with _exporting(array):
            view, handle = _interface_view(array)
        if handle == ANY_STREAM:
            stream, handle = stream or device._own_stream(), None
            _follow_all_streams(device, stream, owners)

    owners.add(UNKNOWN_STREAM if handle is None else handle)
    if handle is None:
        return view, stream or device._own_stream()
    if stream is None:
        return view, device._borrow(handle)
    if stream.handle != handle:
        stream.wait_event(device._borrow(handle).record())
    return view, stream


def _follow_all_streams(device: Device, stream: _native.Stream, owners: set[int]) -> None:
    """For an array that other libraries may be at work on, on any stream."""
    if ANY_STREAM not in owners:
        device._check_no_capture()
        stream.wait_event(device._record())
        owners.add(ANY_STREAM)


def check_fit(source: Described, out: Described, role: str = "out") -> None:
    dtype = _dtypes.native(source.dtype)
    if out.dtype is not dtype and _dtypes.native(out.dtype) != dtype:
        raise ArrayTypeError(f"{role} holds {out.dtype} but gets {dtype}; convert one of them")
    check_shape(source, out, role)


def check_shape(source: Described, out: Described, role: str) -> None:
    """It checks that `out` is writable too."""
    if out.shape != source.shape:
        raise ArgumentError(
            f"{role} has shape {out.shape} but gets {source.shape}; make them equal"
        )
    check_writable(out, role)


def check_writable(out: Described, role: str) -> None:
    if not (out.flags.writeable if isinstance(out, np.ndarray) else getattr(out, "writable", True)):
        raise ArgumentError(f"{role} is read-only; give a writable array")


def is_instance(array: Any, module: str, name: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


@contextlib.contextmanager
def _exporting(array: Any) -> Iterator[None]:
    """Turns another library's refusal to hand an array over into an error of ours."""
    try:
        yield
    except Error:
        raise
    except (BufferError, TypeError, ValueError, RuntimeError, KeyError) as error:
        kind = ExportError if isinstance(error, BufferError) else ArrayTypeError
        is_jax = is_instance(array, "jax", "Array")
        remedy = "move its shards, or its jax.device_get" if is_jax else "convert it to NumPy first"
        reason = textwrap.shorten(str(error), 200)
        raise kind(f"can't read this {type(array).__name__} ({reason}); {remedy}") from error


def _capsule(array: Any, handle: int) -> object:
    try:
        return array.__dlpack__(stream=handle, max_version=(1, 1))
    except TypeError:
        return array.__dlpack__(stream=handle)


def _interface_view(array: Any) -> tuple[View, int | None]:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ArrayTypeError("can't move a masked device array; move its data and its mask apart")
    (address, is_read_only), dtype = interface["data"], np.dtype(interface["typestr"])
    shape, strides = interface["shape"], interface.get("strides")
    view = View(array, address or 0, shape, strides, dtype, not is_read_only)
    # Only version 3 says whether any work is pending, and on which stream.
    is_silent = "stream" not in interface and interface.get("version", 0) < 3
    stream = ANY_STREAM if is_silent else interface.get("stream")
    return view, stream
