"""Tensors in files: their paths and types, and their parts as the sources of uploads."""

import functools
import numbers
import os
from typing import Any

import numpy as np

from gpuferry import _dtypes
from gpuferry._errors import ArgumentError, ArrayTypeError
from gpuferry._native import ModelFiles, View

# Two of its elements share a byte. Only PyTorch has such a type.
_PACKED_FLOAT4 = "F4"
FLOAT4_BITS = np.dtype([("float4_e2m1fn_x2", "u1")])
_TYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def path_of(path: Any) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise ArgumentError(f"path is of type {type(path).__name__}; give a file's name first")
    if "\0" in (name := os.fsdecode(path)):
        raise ArgumentError(f"path is {name!r}, which holds a null character; give a file's name")
    return os.path.expanduser(name)


@functools.cache
def format_name(dtype: _dtypes.Dtype) -> str:
    for stored, name in _TYPES.items():
        if name == _dtypes.name_of(dtype):
            return stored
    raise ArrayTypeError(
        f"the safetensors format has no {_dtypes.name_of(dtype)}; convert it, or view it as "
        "another type"
    )


def view_of(model: ModelFiles, name: str, index: Any, as_bits: bool, takes_float4: bool) -> View:
    """The part that `index` picks, as in NumPy, or all for None.

    With `as_bits`, its type is one `without_import`. Float4 comes as `FLOAT4_BITS`.
    """
    stored, shape = model.describe(name)
    is_packed = takes_float4 and stored == _PACKED_FLOAT4 and shape[-1] % 2 == 0
    if not (is_packed or stored in _TYPES):
        raise ArrayTypeError(
            f"it holds {stored}, which can't be loaded in this way; leave it out with keys"
            + (', or pass using="torch" and neither dtype nor out' * (stored == _PACKED_FLOAT4))
        )
    named = _dtypes.without_import if as_bits else _dtypes.named
    dtype = FLOAT4_BITS if is_packed else named(_TYPES[stored])
    return model.view(name, dtype, [] if index is None else _cuts(index, shape))


def _cuts(index: Any, shape: list[int]) -> list[tuple[int, int, int | None]]:
    parts = list(index) if isinstance(index, tuple) else [index]
    ellipses = [at for at, part in enumerate(parts) if part is Ellipsis]
    if len(ellipses) > 1 or len(parts) - len(ellipses) > len(shape):
        raise ArgumentError(
            f"the index {index} doesn't fit shape {tuple(shape)}; give at most one for each axis"
        )
    for at in ellipses:
        parts[at : at + 1] = [slice(None)] * (len(shape) - len(parts) + 1) * (at < len(parts) - 1)
    return list(map(_cut, parts, shape))


def _cut(part: Any, extent: int) -> tuple[int, int, int | None]:
    is_integer = isinstance(part, numbers.Integral) and not isinstance(part, bool)
    try:
        if isinstance(part, slice):
            start, end, step = part.indices(extent)
            if step > 0:
                return start, max(start, end), min(step, max(extent, 1))
        elif is_integer and -extent <= (at := int(part)) < extent:
            return at % extent, at % extent + 1, None
    except (TypeError, ValueError):
        pass
    raise ArgumentError(
        f"{part!r} is no index for an axis of {extent}; give a slice that runs forwards, or an "
        "integer in that range"
    )
