"""The kinds of array that `using` names, and how uploaded bytes become one."""

import abc
import collections
import contextlib
import functools
import importlib
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

from gpuferry import _dtypes, _native, _peers
from gpuferry._arrays import Host
from gpuferry._device import Device, default_device
from gpuferry._dtypes import Dtype
from gpuferry._errors import ArgumentError, ArrayTypeError, LibraryError
from gpuferry._native import DeviceArray, View

Shape = tuple[int, ...]
Cutter = Callable[[int, Shape], Any]

# Up to this many arrays go straight into the library's memory. More are faster as one batch.
_MOST_DIRECT = 3
# Up to this many get an allocation each, so that keeping one doesn't keep the others.
_MOST_APART = 64
# Beyond this, uploads wait for a busy stream rather than take their memory twice.
_LARGEST_STOPOVER = 1 << 30


class Library:
    """`DeviceArray` itself, and the base of the others."""

    def __init__(self, device: Device, module: Any = None) -> None:
        self.device = device
        self.module = module

    @staticmethod
    def current_ordinal(module: Any) -> int | None:
        """The GPU that the library would use now."""
        return None

    def stream(self) -> _native.Stream:
        """Where the library's work goes now, or else a stream of ours."""
        return self.device._own_stream()

    def active(self) -> contextlib.AbstractContextManager[object]:
        """Makes the device the library's current one."""
        return contextlib.nullcontext()

    def keeps_order(self, array: Any) -> bool:
        """Whether nothing will change this array ahead of the work that is on `stream()` now."""
        return False

    def upload(self, arrays: list[Host], stream: _native.Stream | None) -> list[Any]:
        """The library's arrays with the contents of these host arrays."""
        return self.adopt(self._upload(arrays, stream))

    def _upload(self, arrays: list[Host], stream: _native.Stream | None) -> list[DeviceArray]:
        return self.device._allocate(_native.upload, stream or self.device._own_stream(), arrays)

    def adopt(self, arrays: list[DeviceArray]) -> list[Any]:
        """The library's arrays with these contents. It doesn't wait for the device."""
        return arrays

    def copies(self, views: Sequence[View]) -> list[Any]:
        """The same for memory that holds its contents only in the order of `stream()`."""
        allocate, stream = self.device._allocate, self.stream()
        return self.adopt([allocate(_native.duplicate, stream, view) for view in views])


class _Jax(Library):
    def keeps_order(self, array: Any) -> bool:
        return isinstance(array, self.module.Array)

    def adopt(self, arrays: list[DeviceArray]) -> list[Any]:
        try:
            self.module.devices("cpu" if self.device.ordinal is None else "gpu")
        except RuntimeError as error:
            raise _cannot_use("jax", self.device) from error
        return [self.module.dlpack.from_dlpack(array) for array in arrays]


class _Stopovers(threading.local):
    """Keeps a thread from running far ahead of the copies that let go of our buffers."""

    def __init__(self) -> None:
        self.pending: collections.deque[tuple[_native.Event, int]] = collections.deque()
        self.size = 0

    def add(self, end: _native.Event, size: int) -> None:
        self.pending.append((end, size))
        self.size += size
        while self.pending and (self.size > _LARGEST_STOPOVER or self.pending[0][0].is_complete()):
            self.pending[0][0].synchronize()
            self.size -= self.pending.popleft()[1]


class _Allocating(Library, abc.ABC):
    """A library whose own allocator holds the results, so that its rules for reuse apply to them.

    New memory may have served work that is still queued on the current stream. So it is written
    straight from the host only if that stream is idle, and otherwise by a copy on that stream.
    """

    def __init__(self, device: Device, module: Any) -> None:
        super().__init__(device, module)
        self._stopovers = _Stopovers()

    @abc.abstractmethod
    def empty(self, shape: Shape, dtype: Dtype) -> tuple[Any, int]:
        """A new array, and its address."""

    @abc.abstractmethod
    def cutter(self, block: Any, dtype: Dtype) -> Cutter:
        """Makes contiguous arrays within an array of bytes, given their offset and shape."""

    def upload(self, arrays: list[Host], stream: _native.Stream | None) -> list[Any]:
        current = self.stream()
        may_wait = sum([array.nbytes for array in arrays]) > _LARGEST_STOPOVER
        if may_wait or len(arrays) <= _MOST_DIRECT:
            results = [self._upload_one(array, current, stream, may_wait) for array in arrays]
        else:
            results = super().upload(arrays, stream)
        if stream is not None and not current.is_idle():
            stream.wait(current.record())
        return results

    def _upload_one(
        self, array: Host, current: _native.Stream, stream: _native.Stream | None, may_wait: bool
    ) -> Any:
        result, view = self._empty_like(array)
        carrier = stream if stream and stream.is_idle() and current.is_idle() else current
        if not _native.copy(carrier, array, view, not may_wait):
            self._start_copy(current, self._upload([array], stream)[0], view)
        return result

    def adopt(self, arrays: list[DeviceArray]) -> list[Any]:
        if len(arrays) <= _MOST_APART:
            return self.copies(arrays)
        blocks: dict[int, Any] = {}
        cutters: dict[tuple[int, Dtype], Cutter] = {}
        results = []
        for array in arrays:
            address, offset, shape, dtype = array._place
            if (address, dtype) not in cutters:
                if address not in blocks:
                    [blocks[address]] = self.copies([array._allocation()])
                cutters[address, dtype] = self.cutter(blocks[address], dtype)
            results.append(cutters[address, dtype](offset, shape))
        return results

    def copies(self, views: Sequence[View | DeviceArray]) -> list[Any]:
        stream, results = self.stream(), []
        for source in views:
            result, view = self._empty_like(source)
            self._start_copy(stream, source, view)
            results.append(result)
        return results

    def _start_copy(self, stream: _native.Stream, source: View | DeviceArray, view: View) -> None:
        _native.start_copy(stream, source, view)
        if self.device.ordinal is None:
            # Libraries on the CPU know no streams.
            stream.synchronize()
        elif isinstance(source, DeviceArray):
            self._stopovers.add(stream.record(), source.nbytes)

    def _empty_like(self, source: Host | View | DeviceArray) -> tuple[Any, View]:
        shape, dtype = source.shape, _dtypes.native(source.dtype)
        array, address = self.empty(shape, dtype)
        return array, View(array, address, shape, None, dtype)


class _Numpy(_Allocating):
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


class _Torch(_Allocating):
    def __init__(self, device: Device, module: Any) -> None:
        if device.ordinal is not None:
            if not module.cuda.is_available():
                raise _cannot_use("torch", device)
            module.cuda.init()
        super().__init__(device, module)
        self._place = module.device(str(device))
        self._dtype = functools.cache(self._look_up)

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

    def empty(self, shape: Shape, dtype: Dtype) -> tuple[Any, int]:
        tensor = self.module.empty(shape, dtype=self._dtype(dtype), device=self._place)
        return tensor, tensor.data_ptr()

    def cutter(self, block: Any, dtype: Dtype) -> Cutter:
        element, size = self._dtype(dtype), dtype.itemsize
        cut = (block.view(element) if len(block) else block.to(element)).as_strided
        # `data` has a version of its own. A view would trip autograd when a neighbour changes.
        return lambda offset, shape: cut(shape, _strides(shape), offset // size).data

    def _look_up(self, dtype: Dtype) -> Any:
        found = getattr(self.module, _dtypes.name_of(dtype), None)
        if not isinstance(found, self.module.dtype):
            raise _lacks("torch", dtype)
        return found


class _Cupy(_Allocating):
    def __init__(self, device: Device, module: Any) -> None:
        if device.ordinal is None:
            raise LibraryError('using="cupy" needs a GPU; on the CPU device, use "numpy"')
        super().__init__(device, module)
        self._ordinal = device.ordinal

    @staticmethod
    def current_ordinal(module: Any) -> int | None:
        try:
            return int(module.cuda.runtime.getDevice())
        except RuntimeError:
            return None

    def stream(self) -> _native.Stream:
        return self.device._borrow(_peers.cupy_stream(self.module, self._ordinal))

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

    @staticmethod
    def _checked(dtype: Dtype) -> Dtype:
        if dtype.names or dtype.char in "gG":
            raise _lacks("cupy", dtype)
        return dtype


_KINDS: dict[str, type[Library]] = {"torch": _Torch, "cupy": _Cupy, "jax": _Jax, "numpy": _Numpy}


def choose(using: str | None, device: Any) -> Library:
    """The library, on `device`, or the default one, or else the library's current GPU."""
    if using is not None and not (isinstance(using, str) and using in _KINDS):
        raise ArgumentError(
            f"using is {using!r}; give None or one of {', '.join(map(repr, _KINDS))}"
        )
    kind, module = _kind(using)
    if device is None:
        return _open(using, default_device(lambda: kind.current_ordinal(module)))
    return _open(using, Device(device))


@functools.cache
def _open(using: str | None, device: Device) -> Library:
    kind, module = _kind(using)
    return kind(device, module)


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


def _lacks(name: str, dtype: Dtype) -> ArrayTypeError:
    return ArrayTypeError(f"{name} has no {_dtypes.name_of(dtype)}; convert the array with astype")
