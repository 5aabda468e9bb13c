"""Runs functions on the GPUs of a Dask cluster. `import gpuferry` doesn't import this, nor Dask."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Mapping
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
    # A dimension's halo has to be on the same axis of each array.
    args = _with_labelled(args, _broadcast)
    options = {"depth": depth, "boundary": boundary}
    options = {name: _for_each_array(name, value, args) for name, value in options.items()}
    return _map(dask.array.map_overlap, fn, args, using, dtype, kwargs | options)


@dataclasses.dataclass
class _OnDevice:
    """What a worker calls for each block."""

    fn: Callable[..., Any]
    using: str | None
    dtype: np.dtype[Any]

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Dask passes `block_info` and `block_id` if the signature has them."""
        return self.fn

    def __call__(self, *blocks: Any, **keywords: Any) -> Any:
        with _libraries.choose(self.using, None).active():
            arrays = {at: each for at, each in enumerate(blocks) if isinstance(each, np.ndarray)}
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


def _map(
    mapper: Callable[..., Any],
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    using: str | None,
    dtype: Any,
    kwargs: dict[str, Any],
) -> Any:
    if not callable(fn):
        raise ArgumentError(f"fn is of type {type(fn).__name__}; give the function first")
    if any(map(_is_labelled, args)):
        xarray = sys.modules["xarray"]
        # Dask pairs blocks by their numbers, whatever they cover.
        lazy = _with_labelled(args, xarray.unify_chunks)
        unlabelled = functools.partial(_map, mapper, fn, using=using, dtype=dtype, kwargs=kwargs)
        return xarray.apply_ufunc(
            lambda *data: unlabelled(data), *lazy, dask="allowed", keep_attrs=True
        )
    first = next((each for each in args if isinstance(each, dask.array.Array)), None)
    if first is None:
        raise ArgumentError("no argument is a Dask array; make one with dask.array.from_array")
    # The client may have neither the library nor a GPU, so only the name is checked here.
    _libraries.check_name(using)
    dtype = np.dtype(first.dtype if dtype is None else dtype).newbyteorder("=")
    meta = np.empty((0,) * first.ndim, dtype)
    options = {"token": dask.utils.funcname(fn), "meta": meta, "dtype": dtype} | kwargs
    return mapper(_OnDevice(fn, using, dtype), *args, **options)


def _is_labelled(array: Any) -> bool:
    return _arrays.is_instance(array, "xarray", "DataArray")


def _with_labelled(args: tuple[Any, ...], change: Callable[..., Iterable[Any]]) -> tuple[Any, ...]:
    """Replaces the `DataArray`s by what `change` makes of them all, as lazy arrays."""
    lazy = [each.chunk() for each in args if _is_labelled(each)]
    if not lazy:
        return args
    try:
        aligned = sys.modules["xarray"].align(*lazy, join="exact", copy=False)
    except ValueError as error:
        raise ArgumentError(f"{error}; give the DataArrays equal sizes and coordinates") from error
    changed = iter(change(*aligned))
    return tuple(next(changed) if _is_labelled(each) else each for each in args)


def _broadcast(*arrays: Any) -> Any:
    return sys.modules["xarray"].broadcast(*arrays)


def _for_each_array(name: str, value: Any, arrays: tuple[Any, ...]) -> list[Any]:
    values = value if isinstance(value, list) else [value] * len(arrays)
    if len(values) != len(arrays):
        raise ArgumentError(
            f"{name} is a list of {len(values)} for {len(arrays)} arrays; give a list for the "
            "arrays, and a tuple or a dict for their axes"
        )
    return [_by_axis(name, each, array) for each, array in zip(values, arrays, strict=True)]


def _by_axis(name: str, value: Any, array: Any) -> Any:
    """Dask would ignore any key but an axis from 0."""
    if not isinstance(value, Mapping):
        return value
    axes: dict[Any, int] = {axis: axis % array.ndim for axis in range(-array.ndim, array.ndim)}
    names = array.dims if _is_labelled(array) else range(array.ndim)
    axes |= {each: axis for axis, each in enumerate(names)}
    for key in value:
        if key not in axes:
            raise ArgumentError(f"{name} names the dimension {key!r}; choose among {list(names)}")
    return {axes[key]: each for key, each in value.items()}
