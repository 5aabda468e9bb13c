"""Recognises arrays, and describes them to the extension once their owners' work is ordered."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuferry import _dtypes, _native, _peers
from gpuferry._device import Device, device_at, get_device
from gpuferry._errors import ArgumentError, ArrayTypeError
from gpuferry._native import DeviceArray, View

Host = NDArray[Any]
Described = Host | DeviceArray | View

# DLPack's device types.
_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
# In place of a stream's handle: its owner names none; all streams have been waited for.
UNKNOWN_STREAM, ANY_STREAM = -1, -2


def on_host(array: Any, writing: bool = False) -> Host | None:
    """A NumPy array over the same memory, or None if that is no host array."""
    if isinstance(array, np.ndarray | np.generic):
        if _is_instance(array, "numpy.ma", "MaskedArray") and np.ma.is_masked(array):
            raise ArrayTypeError("can't move a masked array; move its filled() form, or its parts")
        return np.asarray(array) if isinstance(array, np.ndarray) or not writing else None
    if _is_instance(array, "torch", "Tensor"):
        return _tensor_on_host(_plain_tensor(array, writing)) if array.is_cpu else None
    if isinstance(array, DeviceArray):
        return None
    if hasattr(array, "__dlpack_device__"):
        if array.__dlpack_device__()[0] not in (_CPU, _PINNED):
            return None
        return np.asarray(array) if _is_instance(array, "jax", "Array") else np.from_dlpack(array)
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
    if _is_instance(array, "torch", "Tensor"):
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
    if known := _peer_view(array, writing):
        view, handle = known
    elif isinstance(array, DeviceArray):
        stream = stream or device._own_stream()
        if array._exported and ANY_STREAM not in owners:
            # Other libraries may be at work on it, on any stream.
            device._check_no_capture()
            stream.wait_event(device._record())
            owners.add(ANY_STREAM)
        owners.add(UNKNOWN_STREAM)
        return array, stream
    elif hasattr(array, "__dlpack__"):
        if writing and _is_instance(array, "jax", "Array"):
            raise ArgumentError("out is a JAX array, which never changes; call without out")
        stream = stream or device._own_stream()
        owners.add(UNKNOWN_STREAM)
        return _native.import_dlpack(_capsule(array, stream.handle)), stream
    else:
        view, handle = _interface_view(array)

    owners.add(UNKNOWN_STREAM if handle is None else handle)
    if handle is None:
        return view, stream or device._own_stream()
    if stream is None:
        return view, device._borrow(handle)
    if stream.handle != handle:
        stream.wait_event(device._borrow(handle).record())
    return view, stream


def _peer_view(array: Any, writing: bool = False) -> tuple[View, int | None] | None:
    """A GPU array of PyTorch or CuPy, and that library's current stream.

    That takes no capsule and no event, and PyTorch's export refuses a tensor with a gradient.
    """
    if _is_instance(array, "torch", "Tensor"):
        tensor = _plain_tensor(array, writing)
        dtype = _torch_dtype(tensor)
        strides = [stride * dtype.itemsize for stride in tensor.stride()]
        view = View(tensor, tensor.data_ptr(), tensor.shape, strides, dtype)
        return view, _peers.torch_stream(sys.modules["torch"], tensor.get_device())
    if _is_instance(array, "cupy", "ndarray"):
        view = View(array, array.data.ptr, array.shape, array.strides, array.dtype)
        return view, _peers.cupy_stream(sys.modules["cupy"], array.device.id)
    return None


def plain_tensors(leaves: list[Any]) -> tuple[list[int], list[View]]:
    """The positions of the contiguous PyTorch tensors on one GPU, and their views.

    For thousands of small tensors, `in_order` would take several times as long as their copy.
    """
    if (torch := sys.modules.get("torch")) is None:
        return [], []
    kinds, tensor = (torch.Tensor, torch.nn.Parameter), torch.Tensor
    positions = [position for position, each in enumerate(leaves) if type(each) in kinds]
    tensors = [leaves[position] for position in positions]

    def keep(question: Callable[[Any], object], wanted: object) -> None:
        # A pass for each question is faster than a loop that asks them all.
        answers = list(map(question, tensors))
        if answers.count(wanted) < len(answers):
            for column in positions, tensors:
                column[:] = itertools.compress(column, (each == wanted for each in answers))

    keep(attrgetter("is_cuda"), True)
    if not tensors:
        return [], []
    keep(tensor.get_device, tensors[0].get_device())
    try:
        keep(tensor.is_contiguous, True)
        keep(tensor.is_neg, False)
        dtypes = list(map(attrgetter("dtype"), tensors))
        if any(each.is_complex for each in set(dtypes)):
            keep(tensor.is_conj, False)
            dtypes = list(map(attrgetter("dtype"), tensors))
        addresses = list(map(tensor.data_ptr, tensors))
        shapes = list(map(attrgetter("shape"), tensors))
        dtypes = list(map(_from_torch, dtypes))
    except (RuntimeError, ArrayTypeError):
        # One is sparse, nested or quantized, which `in_order` explains.
        return [], []
    return positions, View.contiguous(tensors, addresses, shapes, dtypes)


def check_fit(source: Described, out: Described, role: str = "out") -> None:
    dtype = _dtypes.native(source.dtype)
    if _dtypes.native(out.dtype) != dtype:
        raise ArrayTypeError(f"{role} holds {out.dtype} but gets {dtype}; convert one of them")
    if out.shape != source.shape:
        raise ArgumentError(
            f"{role} has shape {out.shape} but gets {source.shape}; make them equal"
        )
    check_writable(out, role)


def check_writable(out: Described, role: str) -> None:
    if not (out.flags.writeable if isinstance(out, np.ndarray) else getattr(out, "writable", True)):
        raise ArgumentError(f"{role} is read-only; give a writable array")


def _is_instance(array: Any, module: str, name: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


def _plain_tensor(tensor: Any, writing: bool) -> Any:
    """A tensor whose memory holds its values as they are."""
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ArrayTypeError("can't move a sparse, nested or quantized tensor; move its parts")
    if tensor.is_conj() or tensor.is_neg():
        if writing:
            raise ArgumentError("out is a lazily conjugated or negated tensor; resolve it first")
        return tensor.detach().resolve_conj().resolve_neg()
    if writing:
        # Autograd then notices that a tensor which it saved has changed.
        with contextlib.suppress(AttributeError):
            torch.autograd.graph.increment_version(tensor)
    return tensor


def _torch_dtype(tensor: Any) -> _dtypes.Dtype:
    return _from_torch(tensor.dtype)


@functools.cache
def _from_torch(dtype: Any) -> _dtypes.Dtype:
    return _dtypes.named(str(dtype).removeprefix("torch."))


def _tensor_on_host(tensor: Any) -> Host:
    dtype, tensor = _torch_dtype(tensor), tensor.detach()
    if dtype.isbuiltin != 1:
        tensor = tensor.view(getattr(sys.modules["torch"], f"int{dtype.itemsize * 8}"))
    array: Host = tensor.numpy()
    return array.view(dtype)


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
    return view, interface.get("stream")
