"""Arrays of any size through a function on the device."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from gpuferry import _builders, _libraries, _progress, _pytree
from gpuferry._chunk_operands import Operands
from gpuferry._chunk_run import Run, as_sequence
from gpuferry._containers import Contents
from gpuferry._errors import ArgumentError
from gpuferry._stores import StoreThread
from gpuferry._stream import Priority, level_of
from gpuferry._transfer import to_host

Extents: TypeAlias = int | Sequence[int]
Chunk: TypeAlias = int | None | Sequence[int | None]
Scale: TypeAlias = float | Fraction | Sequence[float | Fraction]


def map_chunks(
    fn: Callable[..., Any],
    *arrays: Any,
    out: Any = None,
    axis: Extents = 0,
    halo: Extents = 0,
    chunk: Chunk = None,
    scale: Scale = 1,
    device_budget: int | None = None,
    with_info: bool = False,
    progress: bool = False,
    using: str | None = None,
    device: Any = None,
    priority: Priority = "normal",
) -> Any:
    """Calls `fn` on the device for each chunk of `arrays`, while others go up and come down.

    Args:
        fn: Takes a chunk of each array, which it may change or keep, and returns an array or a
            tuple of them, as long along `axis`. It is called in order, on this thread, and its work
            goes to its library's current stream. It should not wait for that.
        arrays: Host arrays as `to_device` takes them, or stores: h5py's datasets, Zarr's arrays, or
            anything else with `shape`, `dtype` and slicing. All are equally long along `axis`.
        out: A host array or a store to fill, or a tuple of them. It may be one of `arrays`.
        axis: The axis to cut, or a tuple of them for tiles. The next three then take a value for
            each, or one for all.
        halo: `fn` gets up to this many more rows on each side, which are cut from its results.
        chunk: The rows in a chunk, without the halo. By default they follow from the sizes, and
            from the stores' own chunks.
        scale: The results' extent as a multiple of the inputs', such as 2 or 1/3.
        device_budget: The most bytes of device memory for chunks and their results. What else `fn`
            allocates is not counted.
        with_info: `fn` also gets a `ChunkInfo`, as its argument `info`.
        progress: Shows a bar, which needs the package tqdm.
        using: The library whose arrays `fn` gets, as for `to_device`.
        device: As for `to_device`.
        priority: That of the copies, as for `Stream`. Those above normal overtake others.

    Returns:
        `out`, or new NumPy arrays as `fn` returns them, whole. After an exception nothing is left
        running, and `out` may be partly written.
    """
    _check_function("fn", fn, "give the function first")
    outs = [] if out is None else as_sequence(out)
    operands = Operands(arrays, outs, device_budget, axis=axis, halo=halo, chunk=chunk, scale=scale)
    with _running(fn, operands, with_info, progress, using, device, priority) as run:
        if out is None:
            return run.into_new()
        run.into_out()
    return out


def reduce_chunks(
    fn: Callable[..., Any],
    *arrays: Any,
    combine: Callable[[Any, Any], Any] | Sequence[Callable[[Any, Any], Any]],
    axis: Extents = 0,
    halo: Extents = 0,
    chunk: Chunk = None,
    device_budget: int | None = None,
    with_info: bool = False,
    progress: bool = False,
    using: str | None = None,
    device: Any = None,
    priority: Priority = "normal",
) -> Any:
    """Calls `fn` on the device for each chunk of `arrays`, and combines what it returns there.

        total = reduce_chunks(torch.sum, x, combine=torch.add, using="torch")

    Args:
        fn: As for `map_chunks`, but it may return anything. It has to leave out any halo itself,
            with `chunk[info.inner]`.
        combine: Takes the result so far and the next chunk's, and returns the new result. It gets
            the chunks in order. If `fn` returns a tuple, this may be a function for each item.

    The other arguments are those of `map_chunks`.

    Returns:
        The last result, with its arrays as NumPy's, and as NumPy's scalars if they have no axes.
    """
    _check_function("fn", fn, "give the function first")
    for each in as_sequence(combine):
        _check_function("combine", each, "give a function of two results, such as operator.add")
    operands = Operands(arrays, [], device_budget, axis=axis, halo=halo, chunk=chunk, scale=1)
    so_far: list[Any] = []

    def take(part: Any) -> None:
        if not callable(combine) and len(as_sequence(part)) != len(combine):
            raise ArgumentError(
                f"fn returned {len(as_sequence(part))} values, and combine has {len(combine)} "
                "functions; give one for each"
            )
        so_far[:] = [_combined(combine, so_far[0], part) if so_far else part]

    with _running(fn, operands, with_info, progress, using, device, priority) as run:
        run.for_each(take)
        results, structure = _pytree.flatten(so_far[0], "the result")
        return structure.unflatten(list(map(_final_value, results, to_host(results))))


def _combined(combine: Any, so_far: Any, part: Any) -> Any:
    if callable(combine):
        return combine(so_far, part)
    triples = zip(combine, as_sequence(so_far), as_sequence(part), strict=True)
    combined = [each(first, second) for each, first, second in triples]
    if not isinstance(part, tuple | list):
        return combined[0]
    positions = range(len(part))
    build = _builders.builder_of(part, Contents(positions, part), positions)
    return build(combined) if build else part


def _final_value(result: Any, on_host: np.ndarray[Any, Any]) -> Any:
    if isinstance(result, bytes | bytearray):
        return result
    return on_host if on_host.ndim else on_host[()]


def _check_function(name: str, value: Any, remedy: str) -> None:
    if not callable(value):
        raise ArgumentError(f"{name} is of type {type(value).__name__}; {remedy}")


@contextlib.contextmanager
def _running(
    fn: Callable[..., Any],
    operands: Operands,
    with_info: bool,
    progress: bool,
    using: str | None,
    device: Any,
    priority: Priority,
) -> Iterator[Run]:
    level, library = level_of(priority), _libraries.choose(using, device)
    total = sum(each.nbytes for each in operands.inputs)
    with _progress.bar(total, progress) as count, StoreThread() as stores, library.active():
        yield Run(fn, with_info, operands, library, level, stores, count)
