"""The libraries that `using` names."""

import contextlib
import functools
import importlib
import math
from typing import Any

import numpy as np

from gpuferry import _dtypes, _native, _peers, _tensors
from gpuferry._arrangement import Axes
from gpuferry._arrays import OnHost
from gpuferry._device import Device, default_device
from gpuferry._dtypes import Dtype
from gpuferry._errors import ArgumentError, ArrayTypeError, LibraryError
from gpuferry._library import Allocating, Cutter, Library, Shape
from gpuferry._native import DeviceArray


class _Jax(Library):
    follows_streams = False
    # JAX chooses the layout itself.
    has_strided_arrays = False

    def keeps_order(self, array: Any) -> bool:
        return isinstance(array, self.module.Array)

    def check_keeps_type(self, array: OnHost) -> None:
        if self.module.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            raise ArrayTypeError(
                f"JAX would narrow its {array.dtype}; set jax_enable_x64, or convert it with dtype"
            )

    def adopt(self, arrays: list[DeviceArray]) -> list[Any]:
        try:
            self.module.devices("cpu" if self.device.ordinal is None else "gpu")
        except RuntimeError as error:
            raise _cannot_use("jax", self.device) from error
        return [self.module.dlpack.from_dlpack(array) for array in arrays]


class _UncommittedJax(_Jax):
    """As from `jax.device_put` with no device, its arrays may join a computation anywhere."""

    def adopt(self, arrays: list[DeviceArray]) -> list[Any]:
        jax, adopted = self.module, super().adopt(arrays)
        default = jax.config.jax_default_device or jax.local_devices()[0]
        if not adopted or adopted[0].devices() != {default}:
            # Computations on them would leave the device that was chosen.
            return adopted
        # JAX has no public way to this that spares the copy.
        with contextlib.suppress(TypeError, AttributeError):
            return [type(a)(a.aval, a.sharding, a._arrays, committed=False) for a in adopted]
        return adopted


class _Numpy(Allocating):
    def __init__(self, device: Device, module: Any) -> None:
        if device.ordinal is not None:
            raise LibraryError(
                f'using="numpy" is for the CPU device, and this is {device}; '
                'use "torch", "cupy" or "jax", or pass device="cpu"'
            )
        super().__init__(device, module)

    def empty(self, shape: Shape, dtype: Dtype) -> tuple[Any, int]:
        array = self.module.empty(shape, dtype)
        return array, array.ctypes.data

    def cutter(self, block: Any, dtype: Dtype) -> Cutter:
        return lambda offset, shape: self.module.ndarray(shape, dtype, block, offset)


class _Torch(Allocating):
    loads_bits = True

    def __init__(self, device: Device, module: Any) -> None:
        if device.ordinal is not None:
            if not module.cuda.is_available():
                raise _cannot_use("torch", device)
            module.cuda.init()
        super().__init__(device, module)
        self._place = module.device(str(device))
        self.out_of_memory = (module.cuda.OutOfMemoryError,)

    @staticmethod
    def current_ordinal(module: Any) -> int | None:
        return module.cuda.current_device() if module.cuda.is_initialized() else None

    def stream(self) -> _native.Stream:
        if self.device.ordinal is None:
            return super().stream()
        return self.device._borrow(_peers.torch_stream(self.module, self.device.ordinal))

    def active(self) -> contextlib.AbstractContextManager[object]:
        return (
            super().active()
            if self.device.ordinal is None
            else self.module.cuda.device(self._place)
        )

    def keeps_order(self, array: Any) -> bool:
        return isinstance(array, self.module.Tensor)

    def share_with_current_stream(self, arrays: list[Any]) -> None:
        if self.device.ordinal is not None:
            current = self.module.cuda.current_stream(self._place)
            for tensor in arrays:
                tensor.record_stream(current)

    def empty(self, shape: Shape, dtype: Dtype) -> tuple[Any, int]:
        tensor = self.module.empty(shape, dtype=_dtypes.to_torch(dtype), device=self._place)
        return tensor, tensor.data_ptr()

    def empty_many(self, shapes: list[Shape], dtypes: list[Dtype]) -> tuple[list[Any], list[int]]:
        # Without keywords to parse, this takes two thirds of the time.
        makers = {dtype: self.empty((0,), dtype)[0].new_empty for dtype in set(dtypes)}
        tensors = [makers[dtype](shape) for shape, dtype in zip(shapes, dtypes, strict=True)]
        return tensors, list(map(self.module.Tensor.data_ptr, tensors))

    def cutter(self, block: Any, dtype: Dtype) -> Cutter:
        element, size = _dtypes.to_torch(dtype), dtype.itemsize
        cut = (block.view(element) if len(block) else block.to(element)).as_strided
        # `data` has a version of its own. A view would trip autograd when a neighbour changes.
        return lambda offset, shape: cut(shape, _strides(shape), offset // size).data

    def check_dtype(self, array: OnHost) -> None:
        _dtypes.to_torch(_dtypes.native(array.dtype))

    def transposed(self, array: Any, axes: Axes) -> Any:
        return _tensors.transposed(array, axes)


class _Cupy(Allocating):
    def __init__(self, device: Device, module: Any) -> None:
        if device.ordinal is None:
            raise LibraryError('using="cupy" needs a GPU; on the CPU device, use "numpy"')
        super().__init__(device, module)
        self._ordinal, self.out_of_memory = device.ordinal, (MemoryError,)

    @staticmethod
    def current_ordinal(module: Any) -> int | None:
        try:
            return int(module.cuda.runtime.getDevice())
        except RuntimeError:
            return None

    def stream(self) -> _native.Stream:
        # CuPy destroys a stream as soon as another is current, unless somebody refers to it.
        current = self.module.cuda.get_current_stream(self._ordinal)
        return self.device._borrow(current.ptr or _peers.LEGACY_STREAM, current)

    def active(self) -> contextlib.AbstractContextManager[object]:
        return self.module.cuda.Device(self._ordinal)  # type: ignore[no-any-return]

    def keeps_order(self, array: Any) -> bool:
        return isinstance(array, self.module.ndarray)

    def empty(self, shape: Shape, dtype: Dtype) -> tuple[Any, int]:
        with self.active():
            array = self.module.ndarray(shape, self._checked(dtype))
        return array, array.data.ptr

    def cutter(self, block: Any, dtype: Dtype) -> Cutter:
        ndarray, start, dtype = self.module.ndarray, block.data, self._checked(dtype)
        return lambda offset, shape: ndarray(shape, dtype, start + offset)

    def check_dtype(self, array: OnHost) -> None:
        self._checked(_dtypes.native(array.dtype))

    @staticmethod
    def _checked(dtype: Dtype) -> Dtype:
        if dtype.type in (np.longdouble, np.clongdouble):
            raise _dtypes.lacking("cupy", dtype)
        return dtype


_KINDS: dict[str, type[Library]] = {
    "torch": _Torch,
    "cupy": _Cupy,
    "jax": _UncommittedJax,
    "numpy": _Numpy,
}


def choose(using: str | None, device: Any) -> Library:
    """The library, on `device`, or the default one, or else the library's current GPU."""
    if using is not None:
        check_name(using)
    kind, module = _kind(using)
    if device is None:
        return _open(using, default_device(lambda: kind.current_ordinal(module)))
    return _open(using, Device(device), using == "jax" and isinstance(device, module.Device))


def check_name(using: Any) -> None:
    if not (using is None or (isinstance(using, str) and using in _KINDS)):
        raise ArgumentError(
            f"using is {using!r}; give None or one of {', '.join(map(repr, _KINDS))}"
        )


def means_cpu_tensors(using: str | None) -> bool:
    """For the `using` of a download."""
    if using is not None and not (isinstance(using, str) and using in ("numpy", "torch")):
        raise ArgumentError(f"using is {using!r}; on the host, give None, 'numpy' or 'torch'")
    return _kind(using)[0] is _Torch


@functools.cache
def _open(using: str | None, device: Device, is_committed: bool = False) -> Library:
    kind, module = _kind(using)
    return (_Jax if is_committed else kind)(device, module)


@functools.cache
def _kind(name: str | None) -> tuple[type[Library], Any]:
    try:
        return (Library, None) if name is None else (_KINDS[name], importlib.import_module(name))
    except ImportError as error:
        raise LibraryError(f'using="{name}" needs that package ({error}); install it') from error


@functools.lru_cache(1024)
def _strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) or 1 for axis in range(len(shape)))


def _cannot_use(name: str, device: Device) -> LibraryError:
    return LibraryError(
        f'this {name} can\'t use {device}; install its CUDA build, or pass device="cpu"'
    )
