"""Runs functions on the GPUs of a Dask cluster. `import gpuferry` doesn't import this, nor Dask."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import dask.array
import dask.utils
import numpy as np

from gpuferry import _arrays, _libraries
from gpuferry._async import to_host_async
from gpuferry._dask_plugin import GpuPlugin
from gpuferry._errors import ArgumentError, ArrayTypeError
from gpuferry._transfer import to_device

__all__ = ["GpuPlugin", "map_blocks", "map_overlap"]

GpuPlugin.__module__ = __name__


def map_blocks(
    fn: Callable[..., Any], *args: Any, using: str | None, dtype: Any = None, **kwargs: Any
) -> Any:
    """Like `dask.array.map_blocks`, but `fn` gets each block on its worker's device.

    Args:
        fn: Takes the blocks, and returns one array.
        args: Dask's arrays or xarray's `DataArray`s, and any other arguments of `fn`. NumPy's
            arrays go to the device whole.
        using: The library whose arrays `fn` gets, as for `to_device`.
        dtype: That of the result, by default the first array's. `fn` is never tried here.
        kwargs: Those of Dask's function, such as `chunks` and `drop_axis`, or else of `fn`.

    Returns:
        A Dask array of NumPy's blocks, or a `DataArray` of one.
    """
    return _map(dask.array.map_blocks, fn, args, using, dtype, kwargs)


def map_overlap(
    fn: Callable[..., Any],
    *args: Any,
    depth: Any,
    using: str | None,
    boundary: Any = "none",
    dtype: Any = None,
    **kwargs: Any,
) -> Any:
    """Like `dask.array.map_overlap`, and otherwise like `map_blocks`.

    `args` are only Dask's arrays or `DataArray`s. `depth` and `boundary` are Dask's, but their
    dicts may also have negative axes, and the names of a `DataArray`'s dimensions.
    """
    for each in args:
        if not (isinstance(each, dask.array.Array) or _is_labelled(each)):
            raise ArrayTypeError(
                f"an argument after fn is of type {type(each).__name__}; give Dask's arrays there, "
                "and any other argument of fn by keyword"
            )
    options = {"depth": depth, "boundary": boundary}
    options = {name: _for_each_array(name, value, args) for name, value in options.items()}
    return _map(dask.array.map_overlap, fn, args, using, dtype, kwargs | options)


@dataclasses.dataclass
class _OnDevice:
    """What a worker calls for each block."""

    fn: Callable[..., Any]
    using: str | None
    dtype: np.dtype[Any]
    # By an argument's position, the axes along which it was broadcast for Dask's sake.
    repeated: dict[int, list[int]]

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Dask passes `block_info` and `block_id` if the signature has them."""
        return self.fn

    def __call__(self, *blocks: Any, **keywords: Any) -> Any:
        with _libraries.choose(self.using, None).active():
            arrays = {at: each for at, each in enumerate(blocks) if isinstance(each, np.ndarray)}
            arrays |= {
                at: _unrepeated(arrays[at], axes) for at, axes in self.repeated.items() if axes
            }
            arguments = dict(enumerate(blocks)) | to_device(arrays, using=self.using)
            result = self.fn(*arguments.values(), **keywords)
            if not _arrays.is_array(result):
                raise ArrayTypeError(f"fn returned a {type(result).__name__}; return one array")
            # Its result is pageable. The pool would keep a pinned one that Dask has freed.
            block = to_host_async(result, snapshot=False).result()
        if block.dtype != self.dtype:
            raise ArrayTypeError(
                f"fn returned {block.dtype} where {self.dtype} is due; pass "
                f"dtype={block.dtype.name!r}"
            )
        return block


def _unrepeated(block: Any, axes: list[int]) -> Any:
    """Each of these axes gets length 1, or is dropped if no other comes before it."""
    for axis in axes:
        # The middle is never a boundary's padding.
        middle = block.shape[axis] // 2
        block = block[(slice(None),) * axis + (slice(middle, middle + 1),)]
    leading = [axis for at, axis in enumerate(axes) if axis == at]
    # An empty block has no values to keep, and the result has no place for any.
    shape = block.shape[len(leading) :]
    return block.reshape(shape) if block.size else np.zeros(shape, block.dtype)


def _map(
    mapper: Callable[..., Any],
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    using: str | None,
    dtype: Any,
    kwargs: dict[str, Any],
    repeated: dict[int, list[int]] | None = None,
) -> Any:
    if not callable(fn):
        raise ArgumentError(f"fn is of type {type(fn).__name__}; give the function first")
    if labelled := {at: each for at, each in enumerate(args) if _is_labelled(each)}:
        dimensions = _dimensions(args)
        repeated = {
            at: [axis for axis, name in enumerate(dimensions) if name not in each.dims]
            for at, each in labelled.items()
        }
        aligned = dict(enumerate(args)) | dict(
            zip(labelled, _alike(labelled.values()), strict=True)
        )
        return sys.modules["xarray"].apply_ufunc(
            lambda *data: _map(mapper, fn, data, using, dtype, kwargs, repeated),
            *aligned.values(),
            dask="allowed",
            keep_attrs=True,
        )
    first = next((each for each in args if isinstance(each, dask.array.Array)), None)
    if first is None:
        raise ArgumentError("no argument is a Dask array; make one with dask.array.from_array")
    # The client may have neither the library nor a GPU, so only the name is checked here.
    _libraries.check_name(using)
    dtype = np.dtype(first.dtype if dtype is None else dtype).newbyteorder("=")
    meta = np.empty((0,) * first.ndim, dtype)
    options = {"token": dask.utils.funcname(fn), "meta": meta, "dtype": dtype} | kwargs
    return mapper(_OnDevice(fn, using, dtype, repeated or {}), *args, **options)


def _is_labelled(array: Any) -> bool:
    return _arrays.is_instance(array, "xarray", "DataArray")


def _dimensions(args: tuple[Any, ...]) -> list[Any]:
    """Those of all `DataArray`s, in the result's order."""
    return list(dict.fromkeys(name for each in filter(_is_labelled, args) for name in each.dims))


def _alike(arrays: Iterable[Any]) -> Any:
    """With the same dimensions and chunks, as Dask pairs blocks by number whatever they cover."""
    xarray = sys.modules["xarray"]
    lazy = [each.copy(False, dask.array.asarray(each.chunk().data)) for each in arrays]
    try:
        alike = xarray.broadcast(*xarray.align(*lazy, join="exact", copy=False))
    except ValueError as error:
        raise ArgumentError(f"{error}; give the DataArrays equal sizes and coordinates") from error
    # xarray's own function would also cut the data where a lazy coordinate is cut.
    pairs = (item for each in alike for item in (each.data, each.dims))
    unified = dask.array.unify_chunks(*pairs)[1]
    return [each.copy(False, data) for each, data in zip(alike, unified, strict=True)]


def _for_each_array(name: str, value: Any, arrays: tuple[Any, ...]) -> list[Any]:
    """Its dicts get axes from 0 as their keys, since Dask ignores all others."""
    values = value if isinstance(value, list) else [value] * len(arrays)
    if len(values) != len(arrays):
        raise ArgumentError(
            f"{name} is a list of {len(values)} for {len(arrays)} arrays; give a list for the "
            "arrays, and a tuple or a dict for their axes"
        )
    names = [_names_of(each, _dimensions(arrays)) for each in arrays]
    first = max(range(len(arrays)), key=lambda at: len(names[at]), default=0)
    if values is value and arrays and arrays[first].ndim < len(names[first]):
        # Dask removes the first one's halo from the result.
        raise ArgumentError(
            f"{name} is a list, and the first DataArray lacks a dimension; put one with all "
            f"dimensions first, or give one {name} for all"
        )
    axes = list(map(_axes_by_key, names))
    for key in (key for each in values if isinstance(each, Mapping) for key in each):
        if not any(key in own for own in axes):
            known = list(names[first])
            raise ArgumentError(f"{name} names the dimension {key!r}; choose among {known}")
    return [
        {own[key]: each[key] for key in each if key in own} if isinstance(each, Mapping) else each
        for each, own in zip(values, axes, strict=True)
    ]


def _names_of(array: Any, dimensions: list[Any]) -> Sequence[Any]:
    """Those of its axes as Dask gets it. An array without names has the last dimensions."""
    if _is_labelled(array):
        return dimensions
    unnamed = max(array.ndim - len(dimensions), 0)
    return [*range(unnamed), *dimensions[len(dimensions) + unnamed - array.ndim :]]


def _axes_by_key(names: Sequence[Any]) -> dict[Any, int]:
    rank = len(names)
    by_number: dict[Any, int] = {axis: axis % rank for axis in range(-rank, rank)}
    return by_number | {name: axis for axis, name in enumerate(names)}
