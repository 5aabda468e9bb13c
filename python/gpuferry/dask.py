"""Runs functions on the GPUs of a Dask cluster. `import gpuferry` doesn't import this, nor Dask."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import dask.array
import dask.utils
import numpy as np

from gpuferry import _arrays, _libraries
from gpuferry._async import to_host_async
from gpuferry._dask_axes import dimensions_of, for_each_array, is_labelled, made_alike, unrepeated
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
        if not (isinstance(each, dask.array.Array) or is_labelled(each)):
            raise ArrayTypeError(
                f"an argument after fn is of type {type(each).__name__}; give Dask's arrays there, "
                "and any other argument of fn by keyword"
            )
    options = {"depth": depth, "boundary": boundary}
    options = {name: for_each_array(name, value, args) for name, value in options.items()}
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
                at: unrepeated(arrays[at], axes) for at, axes in self.repeated.items() if axes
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
    if labelled := {at: each for at, each in enumerate(args) if is_labelled(each)}:
        dimensions = dimensions_of(args)
        repeated = {
            at: [axis for axis, name in enumerate(dimensions) if name not in each.dims]
            for at, each in labelled.items()
        }
        aligned = dict(enumerate(args)) | dict(
            zip(labelled, made_alike(labelled.values()), strict=True)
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
