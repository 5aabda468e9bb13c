"""How uploaded bytes become the arrays of a library."""

import abc
import collections
import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gpuferry import _arrangement, _dtypes, _native
from gpuferry._arrangement import Arrangement, Axes, Order
from gpuferry._arrays import OnHost
from gpuferry._device import Device
from gpuferry._dtypes import Dtype
from gpuferry._native import DeviceArray, Job, View

Shape = tuple[int, ...]
Cutter = Callable[[int, Shape], Any]
_Made = TypeVar("_Made")

# Up to this many arrays go straight into the library's memory. More are faster as one batch.
_MOST_DIRECT = 3
# Up to this many get an allocation each, so that keeping one doesn't keep the others.
_MOST_APART = 64
# Beyond this, uploads wait for a busy stream rather than take their memory twice.
_MOST_BOUNCED_BYTES = 1 << 30


class Library:
    """`DeviceArray` itself, and the base of the others."""

    # Whether its arrays can be handed out before their bytes arrive, in the order of a stream.
    follows_streams = True
    # Whether its arrays can have their axes in any order in memory.
    has_strided_arrays = True
    # Whether `load` takes a record of bits for the type that it is named after.
    loads_bits = False
    # Whether `adopt` queues copies on `stream()`.
    copies_to_adopt = False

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

    def check_dtype(self, array: OnHost) -> None:
        """Raises if the library has no such elements."""
        _dtypes.native(array.dtype)

    def check_keeps_type(self, array: OnHost) -> None:
        """Raises if the library would narrow its elements."""

    def arrangement(self, keep_shared: bool, order: Order) -> Arrangement:
        return Arrangement(keep_shared, order if self.has_strided_arrays else "C")

    def transposed(self, array: Any, axes: Axes) -> Any:
        return _arrangement.transposed(array, axes)

    def share_with_current_stream(self, arrays: list[Any]) -> None:
        """Tells its allocator that the current stream uses arrays which another one may own."""

    def upload(self, arrays: list[OnHost], stream: _native.Stream | None) -> list[Any]:
        """The library's arrays with the contents of these host arrays."""
        return self.adopt(self._upload(arrays, stream))

    def upload_one(self, array: OnHost) -> Any:
        """The same for one array and no stream, in the fewest calls."""
        return self.adopt(self._upload([array], None))[0]

    def load(self, tensors: list[OnHost]) -> list[Any]:
        """The same for tensors in files. It may wait for the current stream."""
        return self.upload(tensors, None)

    def start_upload(self, arrays: list[OnHost], is_urgent: bool) -> tuple[Job, list[Any]]:
        """A job, and the arrays that it fills: the library's, or `DeviceArray`s to adopt."""
        stream = self.device._copy_streams("upload", None, is_urgent)
        return self.device._allocate(_native.start_upload, stream, arrays, will_wait=False)

    def _upload(self, arrays: list[OnHost], stream: _native.Stream | None) -> list[DeviceArray]:
        return self.device._allocate(_native.upload, stream or self.device._own_stream(), arrays)

    def adopt(self, arrays: list[DeviceArray]) -> list[Any]:
        """The library's arrays with these contents. It waits only if far ahead of the device."""
        return arrays

    def copies(self, views: Sequence[View | DeviceArray]) -> list[Any]:
        """The same for memory that holds its contents only in the order of `stream()`."""
        allocate, stream = self.device._allocate, self.stream()
        return self.adopt([allocate(_native.duplicate, stream, view) for view in views])


class _BounceBuffers(threading.local):
    """Keeps a thread from running far ahead of the copies that let go of our buffers."""

    def __init__(self) -> None:
        self.pending: collections.deque[tuple[_native.Event, int]] = collections.deque()
        self.size = 0

    def add(self, end: _native.Event, size: int) -> None:
        # No call comes between the changes of these two, so Ctrl-C can't either.
        self.size += size
        self.pending += [(end, size)]
        while self.pending and (
            self.size > _MOST_BOUNCED_BYTES or self.pending[0][0].is_complete()
        ):
            self.pending[0][0].synchronize()
            self.size -= self.pending[0][1]
            del self.pending[0]


class Allocating(Library, abc.ABC):
    """A library whose own allocator holds the results, so that its rules for reuse apply to them.

    New memory may have served work that is still queued on the current stream. So it is written
    straight from the host only if that stream is idle, and otherwise by a copy on that stream.
    """

    copies_to_adopt = True
    # What `empty` raises when the device is full.
    out_of_memory: tuple[type[Exception], ...] = ()

    def __init__(self, device: Device, module: Any) -> None:
        super().__init__(device, module)
        self._bounce_buffers = _BounceBuffers()

    @abc.abstractmethod
    def empty(self, shape: Shape, dtype: Dtype) -> tuple[Any, int]:
        """A new array, and its address."""

    @abc.abstractmethod
    def cutter(self, block: Any, dtype: Dtype) -> Cutter:
        """Makes contiguous arrays within an array of bytes, given their offset and shape."""

    def upload(self, arrays: list[OnHost], stream: _native.Stream | None) -> list[Any]:
        current = self.stream()
        may_wait = _is_too_large_to_bounce(arrays)
        if may_wait or len(arrays) <= _MOST_DIRECT:
            results = [self._upload_one(array, current, stream, may_wait) for array in arrays]
        else:
            results = super().upload(arrays, stream)
        if stream is not None and not current.is_idle():
            stream.wait_event(current.record())
        return results

    def upload_one(self, array: OnHost) -> Any:
        return self._upload_one(array, self.stream(), None, array.nbytes > _MOST_BOUNCED_BYTES)

    def load(self, tensors: list[OnHost]) -> list[Any]:
        # Equal shapes share a tuple, as thousands of new ones set off a full garbage collection.
        known = dict[Shape, Shape]()
        shapes = [known.setdefault(shape := each.shape, shape) for each in tensors]
        dtypes = [each.dtype for each in tensors]
        results, addresses = self._with_room(self.empty_many, shapes, dtypes)
        _native.copy_all(
            self.stream(), tensors, View.contiguous(results, addresses, shapes, dtypes)
        )
        return results

    def start_upload(self, arrays: list[OnHost], is_urgent: bool) -> tuple[Job, list[Any]]:
        current = self.stream()
        may_wait = _is_too_large_to_bounce(arrays)
        if not (may_wait or (len(arrays) <= _MOST_DIRECT and current.is_idle())):
            return super().start_upload(arrays, is_urgent)
        made = [self._empty_like(array) for array in arrays]
        stream = self.device._copy_stream("upload", current, is_urgent)
        job = _native.start_copies(stream, arrays, [view for _, view in made])
        return job, [result for result, _ in made]

    def _upload_one(
        self, array: OnHost, current: _native.Stream, stream: _native.Stream | None, may_wait: bool
    ) -> Any:
        result, view = self._empty_like(array)
        carrier = current
        if stream is not None and stream.is_idle() and current.is_idle():
            carrier = stream
        elif stream is not None and (may_wait or current.is_idle()):
            # It has the priority of `stream`, but waits for none of its work.
            carrier, may_wait = _native.Stream(self.device, stream.priority or 0), True
            carrier.wait_event(current.record())
        if not _native.copy(carrier, array, view, not may_wait):
            self._queue_copy(current, self._upload([array], stream)[0], view)
        return result

    def adopt(self, arrays: list[DeviceArray]) -> list[Any]:
        if len(arrays) <= _MOST_APART:
            return self.copies(arrays)
        # A block for each type, since PyTorch can't save a storage that holds several.
        groups: dict[tuple[int, Dtype], list[int]] = collections.defaultdict(list)
        offsets = []
        for position, array in enumerate(arrays):
            # Keeping thousands of shapes would bring the next full garbage collection closer.
            address, offset, dtype = array._place
            groups[address, dtype].append(position)
            offsets.append(offset)
        results: list[Any] = [None] * len(arrays)
        for (_, dtype), members in groups.items():
            start, last = (pick(map(offsets.__getitem__, members)) for pick in (min, max))
            end = last + max(arrays[at].nbytes for at in members if offsets[at] == last)
            [block] = self.copies([arrays[members[0]]._allocation(start, end)])
            cut = self.cutter(block, dtype)
            for at in members:
                results[at] = cut(offsets[at] - start, arrays[at].shape)
        return results

    def copies(self, views: Sequence[View | DeviceArray]) -> list[Any]:
        stream, results = self.stream(), []
        for source in views:
            result, view = self._empty_like(source)
            self._queue_copy(stream, source, view)
            results.append(result)
        return results

    def _queue_copy(self, stream: _native.Stream, source: View | DeviceArray, view: View) -> None:
        if self.device.ordinal is None:
            # Libraries on the CPU know no streams, and would free the array at once after Ctrl-C.
            _native.copy(stream, source, view)
            return
        _native.queue_copy(stream, source, view)
        if isinstance(source, DeviceArray):
            self._bounce_buffers.add(stream.record(), source.nbytes)

    def _empty_like(self, source: OnHost | DeviceArray) -> tuple[Any, View]:
        shape, dtype = source.shape, _dtypes.native(source.dtype)
        array, address = self._with_room(self.empty, shape, dtype)
        return array, View(array, address, shape, None, dtype)

    def empty_many(self, shapes: list[Shape], dtypes: list[Dtype]) -> tuple[list[Any], list[int]]:
        """The same as `empty` for each."""
        made = list(map(self.empty, shapes, dtypes))
        return [array for array, _ in made], [address for _, address in made]

    def _with_room(self, allocate: Callable[..., _Made], *arguments: Any) -> _Made:
        try:
            return allocate(*arguments)
        except self.out_of_memory:
            self.device._make_room()
        # Only now does the traceback let go of what the first try had made.
        return allocate(*arguments)


def _is_too_large_to_bounce(arrays: list[OnHost]) -> bool:
    return sum([array.nbytes for array in arrays]) > _MOST_BOUNCED_BYTES
