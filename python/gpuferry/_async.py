"""Whole arrays, up and down, in calls that return at once."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuferry import _arrays, _completions, _dtypes, _libraries, _native, _pinned
from gpuferry._arrangement import Order
from gpuferry._errors import OutOfMemoryError
from gpuferry._future import HostResult, Transfer
from gpuferry._library import Library
from gpuferry._native import DeviceArray, Job
from gpuferry._operands import Copies, Download, Upload
from gpuferry._stream import device_of, on_device


def to_device_async(
    x: Any,
    *,
    out: Any = None,
    stream: Any = None,
    using: str | None = None,
    device: Any = None,
    keep_shared: bool = False,
    order: Order = "C",
    dtype: Any = None,
    rows: Any = None,
) -> Transfer[Any]:
    """Starts what `to_device` does, and returns at once, even if the device is busy.

    Until the transfer is done, leave `x` unchanged and `out` alone. New arrays of PyTorch or CuPy
    are ready in the order of that library's current stream when you take the result.
    """
    _completions.start()
    is_usual = out is stream is dtype is rows is None and keep_shared is False and order == "C"
    if is_usual and type(x) is np.ndarray:
        # The usual call, without the rest, whose code is likely to be out of the caches.
        library = _libraries.choose(using, device)
        job, arrays = library.start_upload([x], False)
        return Transfer([job], _NewArrays(library, arrays, operator.itemgetter(0)))
    upload = Upload(x, keep_shared, order, dtype, rows)
    if device is None:
        device = device_of(stream)
    if out is None:
        library = _libraries.choose(using, device)
        is_urgent = _is_urgent(on_device(stream, library.device))
        (job, arrays), assemble = upload.to_new(
            library, lambda each: library.start_upload(each, is_urgent)
        )
        return Transfer([job], _NewArrays(library, arrays, assemble))

    jobs: list[Job] = []
    by_device = upload.into(out, stream, using, device)
    for copies in by_device:
        arguments = _copy_stream("upload", copies), copies.on_host, copies.on_device
        jobs.append(copies.run(upload.structure, _native.start_copies, *arguments))
    ours = [each for copies in by_device for each in copies.on_device if type(each) is DeviceArray]
    return Transfer(jobs, _GivenArrays(upload.structure.pass_through_to(out), ours))


def to_host_async(
    d: Any,
    *,
    out: Any = None,
    stream: Any = None,
    snapshot: bool = True,
    using: str | None = None,
    keep_shared: bool = False,
    order: Order = "C",
    dtype: Any = None,
    rows: Any = None,
) -> Transfer[Any]:
    """Starts what `to_host` does, and returns at once, even if the device is busy.

    The result has the values as of this call: work that is queued afterwards on the current stream
    can't change them. For that, `d` is first copied within the device, which takes as much memory
    again until the transfer is done. If there is no room, the call waits for the download instead.

    With `snapshot=False` there is no such copy, and you leave `d` unchanged until the transfer is
    done. In any case, leave `out` alone until then. New arrays are pageable, unless the device has
    idle pinned memory for them.
    """
    _completions.start()
    is_usual = stream is using is dtype is rows is None and keep_shared is False and order == "C"
    is_usual &= out is None or type(out) is np.ndarray
    owners = set[int]()
    if is_usual and (found := _arrays.one_on_device(d, "a source", False, owners)):
        # As in `to_device_async`.
        source, carrier = found
        if (result := out) is None:
            result = _pinned.new_result(
                carrier.device, source.shape, _dtypes.native(source.dtype), False
            )
        else:
            _arrays.check_fit(source, out)
        copies = Copies(carrier, owners, [0], [source], [result])
        return Transfer(_start_download(copies, snapshot, out is None), HostResult(result))
    download = Download(d, out, stream, using, keep_shared, order, dtype, rows, will_wait=False)
    jobs = []
    # The transfer keeps the download, but the sources only until its jobs have ended.
    by_device, download.jobs = download.jobs, []
    for copies in by_device:
        jobs += copies.run(download.structure, _start_download, copies, snapshot, out is None)
    if out is None:
        return Transfer(jobs, _NewHostArrays(None, download))
    return Transfer(jobs, HostResult(download.result()))


def _start_download(copies: Copies, snapshot: bool, are_fresh: bool) -> list[Job]:
    """Its job, or none if it had to be waited for."""
    sources = _snapshot(copies) if snapshot else copies.on_device
    if sources is None:
        sources = copies.conversion.of_all(copies.on_device)
        _native.copy_all(copies.stream, sources, copies.on_host, are_fresh)
        return []
    carrier, sources = _copy_stream("download", copies), copies.conversion.of_all(sources)
    return [_native.start_copies(carrier, sources, copies.on_host, are_fresh, copies.on_device)]


def _is_urgent(stream: _native.Stream | None) -> bool:
    return stream is not None and stream._is_urgent


def _copy_stream(direction: str, copies: Copies) -> _native.Stream:
    return copies.stream.device._copy_stream(direction, copies.stream, copies.stream._is_urgent)


def _snapshot(copies: Copies) -> Any:
    """Copies of the arrays, which later work on the originals follows. None if there is no room."""
    device, stream = copies.stream.device, copies.stream
    try:
        arrays = device._allocate(
            _native.queue_duplicates, stream, copies.on_device, will_wait=False
        )
    except OutOfMemoryError:
        return None
    if device.ordinal is None:
        # Libraries on the CPU know no streams.
        stream.synchronize()
    for later in copies.other_streams():
        later.wait_event(stream.record())
    return arrays


def _order(jobs: list[Job], arrays: list[DeviceArray], stream: Any) -> bool:
    """See `Outcome.order`. Of the arrays that the jobs write, these are ours."""
    for job in jobs:
        device = job.device
        assert device is not None
        given = on_device(stream, device)
        streams = [given] if given else device._current_streams()
        if device.ordinal is None or not all(map(job.order_before, streams)):
            return False
    for array in arrays if jobs else ():
        # Our own later copies of it then wait for every stream.
        array._export()
    return True


@dataclasses.dataclass
class _NewHostArrays(HostResult):
    # Until the result has been made from it.
    download: Download | None

    def collect(self, stream: Any) -> Any:
        if self.download is not None:
            self.result, self.download = self.download.result(), None
        return self.result


@dataclasses.dataclass
class _GivenArrays:
    result: Any
    ours: list[DeviceArray]

    def order(self, jobs: list[Job], stream: Any) -> bool:
        return _order(jobs, self.ours, stream)

    def collect(self, stream: Any) -> Any:
        return self.result


class _NewArrays:
    def __init__(
        self, library: Library, arrays: list[Any], assemble: Callable[[list[Any]], Any]
    ) -> None:
        self.library, self.assemble = library, assemble
        # The library's own, or `DeviceArray`s that it has yet to adopt.
        self.arrays, self.is_collected = arrays, False
        # The end of the copies by which the library adopted them.
        self.adopted: _native.Event | None = None

    def order(self, jobs: list[Job], stream: Any) -> bool:
        library = self.library
        ours = [each for each in self.arrays if not self.is_collected and type(each) is DeviceArray]
        return (
            library.follows_streams
            and _order(jobs, [] if library.copies_to_adopt else ours, stream)
            and all(job.order_before(library.stream()) for job in jobs if library.copies_to_adopt)
        )

    def collect(self, stream: Any) -> Any:
        library, given = self.library, on_device(stream, self.library.device)
        if not self.is_collected:
            if self.arrays and type(self.arrays[0]) is DeviceArray:
                arrays = library.adopt(self.arrays)
                # In one statement, so that Ctrl-C can't come between the two.
                self.adopted, self.arrays = (
                    library.stream().record() if library.copies_to_adopt else None,
                    arrays,
                )
            self.result, self.is_collected = self.assemble(self.arrays), True
        library.share_with_current_stream(self.arrays)
        if self.adopted is not None:
            for later in filter(None, [library.stream(), given]):
                later.wait_event(self.adopted)
        return self.result
