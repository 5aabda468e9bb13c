"""Arrays of any size through a function on the device."""

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import numpy as np

from gpuferry import _arrays, _dtypes, _libraries, _native, _overlap, _pinned
from gpuferry._arrays import Array, Described, Host
from gpuferry._errors import (
    ArgumentError,
    ArrayTypeError,
    DeviceError,
    OutOfMemoryError,
    whole_number,
)
from gpuferry._library import Library
from gpuferry._native import View
from gpuferry._stream import Priority, level_of

# The first chunk shows the results' types, so nothing overlaps it. By default it is this short.
_FIRST_CHUNK_BYTES = 2 << 20

_Out = TypeVar("_Out", bound=Array | bytearray | Sequence[Any])


@overload
def map_chunks(
    fn: Callable[..., Any],
    *arrays: Any,
    out: _Out,
    halo: int = ...,
    chunk: int | None = ...,
    using: str | None = ...,
    device: Any = ...,
    priority: Priority = ...,
) -> _Out: ...
@overload
def map_chunks(
    fn: Callable[..., Array],
    *arrays: Any,
    out: None = ...,
    halo: int = ...,
    chunk: int | None = ...,
    using: str | None = ...,
    device: Any = ...,
    priority: Priority = ...,
) -> Host: ...
@overload
def map_chunks(
    fn: Callable[..., Any],
    *arrays: Any,
    out: Any = ...,
    halo: int = ...,
    chunk: int | None = ...,
    using: str | None = ...,
    device: Any = ...,
    priority: Priority = ...,
) -> Any: ...


def map_chunks(
    fn: Callable[..., Any],
    *arrays: Any,
    out: Any = None,
    halo: int = 0,
    chunk: int | None = None,
    using: str | None = None,
    device: Any = None,
    priority: Priority = "normal",
) -> Any:
    """Calls `fn` on the device for each chunk of `arrays`, while others go up and come down.

    Args:
        fn: Takes a chunk of each array, which it may change or keep, and returns an array or a
            tuple of them with as many rows. It is called in order, on this thread, and its work
            goes to its library's current stream. It should not wait for that.
        arrays: Host arrays as `to_device` takes them, equally long along axis 0.
        out: A host array to fill, or a tuple of them. It may be one of `arrays`.
        halo: `fn` gets up to this many more rows on each side, which are cut from its results.
        chunk: The rows in a chunk, without the halo. By default they follow from the sizes.
        using: The library whose arrays `fn` gets, as for `to_device`.
        device: As for `to_device`.
        priority: That of the copies, as for `Stream`. Those above normal overtake others.

    Returns:
        `out`, or new NumPy arrays as `fn` returns them, with all rows. After an exception nothing
        is left running, and `out` may be partly written.
    """
    if not callable(fn):
        raise ArgumentError(f"fn is of type {type(fn).__name__}; give the function first")
    halo, level = whole_number("halo", halo, 0), level_of(priority)
    chunk = None if chunk is None else whole_number("chunk", chunk, 1)
    inputs = [_arrays.host_array(array, f"array {index}") for index, array in enumerate(arrays)]
    outs = None if out is None else [_arrays.host_array(each, "out", True) for each in _all(out)]
    rows = _count_rows(inputs, outs or [])
    library = _libraries.choose(using, device)
    inputs = _apart(inputs, outs or [], halo)
    with library.active():
        run = _Run(fn, library, inputs, halo, level)
        if outs is not None:
            run.fill(outs, 0, chunk)
            return out
        row_bytes = sum(each.nbytes for each in inputs) // max(rows, 1)
        first = min(rows, chunk or max(_FIRST_CHUNK_BYTES // max(row_bytes, 1), 1))
        try:
            results, is_tuple = run.begin(first)
        except BaseException:
            with contextlib.suppress(DeviceError):
                run.stream.synchronize()
            raise
        run.fill(results, first, chunk)
        return tuple(results) if is_tuple else results[0]


class _Run:
    def __init__(
        self,
        fn: Callable[..., Any],
        library: Library,
        inputs: list[Host],
        halo: int,
        level: int | None,
    ) -> None:
        self.fn, self.library, self.inputs, self.halo = fn, library, inputs, halo
        self.stream, self.level = library.stream(), level
        # It carries the first chunk, which no pipeline does.
        self.urgent = None if level == 0 else _native.Stream(library.device, level)
        self.rows = len(inputs[0])
        # Results stay referenced until the copies from them have ended.
        self.recent: collections.deque[object] = collections.deque(maxlen=_native.PIPELINE_DEPTH)

    def begin(self, rows: int) -> tuple[list[Host], bool]:
        """Works on the first rows, and makes whole results of the kind that `fn` gave."""
        given = min(self.rows, rows + self.halo)
        chunks = self.library.upload([each[:given] for each in self.inputs], self.urgent)
        returned = self.stream._run(lambda: self._call(chunks))
        results = []
        for array in _all(returned):
            source = self._trimmed(array, given, 0, rows)
            shape, dtype = (self.rows, *source.shape[1:]), _dtypes.native(source.dtype)
            results.append(_pinned.new_result(self.library.device, shape, dtype))
            if isinstance(source, np.ndarray):
                results[-1][:rows] = source
            else:
                if self.urgent:
                    self.urgent.wait_event(self.stream.record())
                _native.copy(self.urgent or self.stream, source, results[-1][:rows])
        return results, isinstance(returned, tuple | list)

    def fill(self, outs: list[Host], first: int, chunk: int | None) -> None:
        if first == self.rows:
            return
        outputs = [each if _native.fits_pipeline(each) else each.copy() for each in outs]
        has_begun = False

        def step(rows: int, before: int, after: int, addresses: list[int]) -> None:
            nonlocal has_begun
            has_begun = True
            if (current := self.library.stream()).handle != self.stream.handle:
                # `fn` has left another stream current.
                current.wait_event(self.stream.record())
            given, places = before + rows + after, iter(addresses)
            sources = [_packed(each, given, next(places)) for each in self.inputs]
            returned = _all(self._call(self.library.copies(sources)))
            if len(returned) != len(outputs):
                raise ArgumentError(
                    f"fn returned {len(returned)} arrays where {len(outputs)} are due; "
                    "return one for each of out, and as many for every chunk"
                )
            targets = [_packed(each, rows, next(places)) for each in outputs]
            pairs = zip(returned, targets, strict=True)
            self.recent.append([self._deliver(*pair, given, before) for pair in pairs])

        def run() -> None:
            arrays, rows = (self.inputs, outputs), (first, self.rows)
            _native.run_pipeline(self.stream, arrays, rows, self.halo, chunk, self.level, step)

        try:
            run()
        except OutOfMemoryError:
            if has_begun:
                raise
            self.library.device._make_room()
            run()
        for output, each in zip(outputs, outs, strict=True):
            if output is not each:
                each[...] = output

    def _call(self, chunks: list[Any]) -> Any:
        try:
            return self.fn(*chunks)
        except (TypeError, AttributeError) as error:
            if "DeviceArray" in str(error):
                error.add_note(
                    'Give map_chunks using="torch", "cupy" or "jax" to compute on chunks.'
                )
            raise

    def _deliver(self, array: Any, target: View, given: int, before: int) -> Described:
        source = self._trimmed(array, given, before, target.shape[0])
        _arrays.check_fit(source, target, "a chunk of out, or of the result so far,")
        if isinstance(source, View) and self.library.keeps_order(array):
            _native.queue_copy(self.stream, source, target)
        else:
            _native.copy(self.stream, source, target)
        return source

    def _trimmed(self, array: Any, given: int, before: int, rows: int) -> Host | View:
        """A result without its halo, ready in the order of our stream."""
        device = self.library.device
        source: Described | None = _arrays.on_host(array)
        if source is None:
            if (holder := _arrays.device_of(array, "fn's result", device)) is not device:
                raise ArrayTypeError(f"fn's result is on {holder}; return it on {device}")
            source, _ = _arrays.in_order(array, device, self.stream)
        if source.shape[:1] != (given,):
            raise ArgumentError(
                f"fn got {given} rows and returned shape {source.shape}; return as many rows, "
                "those of the halo included"
            )
        if isinstance(source, np.ndarray):
            return source[before : before + rows]
        return _native.rows_of(source, before, rows)


def _all(arrays: Any) -> Sequence[Any]:
    return arrays if isinstance(arrays, tuple | list) else [arrays]


def _packed(like: Host, rows: int, address: int) -> View:
    return View(None, address, (rows, *like.shape[1:]), None, _dtypes.native(like.dtype))


def _count_rows(inputs: list[Host], outs: list[Host]) -> int:
    shapes = [each.shape for each in inputs + outs]
    if not inputs:
        raise ArgumentError("map_chunks got no arrays; give at least one after fn")
    if not all(shape and shape[0] == shapes[0][0] for shape in shapes):
        raise ArgumentError(
            f"the arrays have shapes {', '.join(map(str, shapes))}; give all an equal axis 0"
        )
    for each in inputs + outs:
        _dtypes.native(each.dtype)
    for each in outs:
        _arrays.check_writable(each, "out")
    return len(inputs[0])


def _apart(inputs: list[Host], outs: list[Host], halo: int) -> list[Host]:
    """Inputs that the pipeline can take, and that no result overwrites before they are read."""
    at_risk = set()
    for first, second, is_exact in _overlap.sharing(inputs, outs) if outs else ():
        if first >= len(inputs):
            raise ArgumentError(
                f"out[{second - len(inputs)}] shares memory with an earlier one; keep them apart"
            )
        if halo or not is_exact:
            at_risk.add(first)
    return [
        each if at not in at_risk and _native.fits_pipeline(each) else each.copy()
        for at, each in enumerate(inputs)
    ]
