"""Describes a model's tensors, or parts of them, as the sources of uploads."""

import numbers
from typing import Any

from gpuferry import _dtypes
from gpuferry._errors import ArgumentError, ArrayTypeError
from gpuferry._native import ModelFiles, View

# Two of its elements share a byte. Only PyTorch has such a type.
PACKED_FLOAT4 = "F4"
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


def view_of(model: ModelFiles, name: str, index: Any, takes_float4: bool) -> View:
    """The part that `index` picks, as in NumPy, or all for None. Float4 comes as its bytes."""
    stored, shape = model.describe(name)
    is_packed = takes_float4 and stored == PACKED_FLOAT4 and shape[-1] % 2 == 0
    if not (is_packed or stored in _TYPES):
        raise ArrayTypeError(
            f"it holds {stored}, which can't be loaded in this way; leave it out with keys"
            + (', or pass using="torch" and neither dtype nor out' * (stored == PACKED_FLOAT4))
        )
    dtype = _dtypes.named("uint8" if is_packed else _TYPES[stored])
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
