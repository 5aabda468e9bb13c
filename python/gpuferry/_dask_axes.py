"""Lines up the axes, chunks and halos of the arrays that `gpuferry.dask` is given."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import dask.array
import numpy as np

from gpuferry import _arrays
from gpuferry._errors import ArgumentError


def is_labelled(array: Any) -> bool:
    return _arrays.is_instance(array, "xarray", "DataArray")


def dimensions_of(args: tuple[Any, ...]) -> list[Any]:
    """Those of all `DataArray`s, in the result's order."""
    return list(dict.fromkeys(name for each in filter(is_labelled, args) for name in each.dims))


def made_alike(arrays: Iterable[Any]) -> Any:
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


def for_each_array(name: str, value: Any, arrays: tuple[Any, ...]) -> list[Any]:
    """Its dicts get axes from 0 as their keys, since Dask ignores all others."""
    values = value if isinstance(value, list) else [value] * len(arrays)
    if len(values) != len(arrays):
        raise ArgumentError(
            f"{name} is a list of {len(values)} for {len(arrays)} arrays; give a list for the "
            "arrays, and a tuple or a dict for their axes"
        )
    names = [_names_of(each, dimensions_of(arrays)) for each in arrays]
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
    if is_labelled(array):
        return dimensions
    unnamed = max(array.ndim - len(dimensions), 0)
    return [*range(unnamed), *dimensions[len(dimensions) + unnamed - array.ndim :]]


def _axes_by_key(names: Sequence[Any]) -> dict[Any, int]:
    rank = len(names)
    by_number: dict[Any, int] = {axis: axis % rank for axis in range(-rank, rank)}
    return by_number | {name: axis for axis, name in enumerate(names)}


def unrepeated(block: Any, axes: list[int]) -> Any:
    """Each of these axes gets length 1, or is dropped if no other comes before it."""
    for axis in axes:
        # The middle is never a boundary's padding.
        middle = block.shape[axis] // 2
        block = block[(slice(None),) * axis + (slice(middle, middle + 1),)]
    leading = [axis for at, axis in enumerate(axes) if axis == at]
    # An empty block has no values to keep, and the result has no place for any.
    shape = block.shape[len(leading) :]
    return block.reshape(shape) if block.size else np.zeros(shape, block.dtype)
