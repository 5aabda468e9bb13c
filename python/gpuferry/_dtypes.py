"""Element types, as NumPy's dtypes."""

import functools
import importlib
from typing import Any

import numpy as np

from gpuferry._errors import ArrayTypeError, ExportError

Dtype = np.dtype[Any]

# DLPack's code and bits for the types that NumPy lacks.
_EXTENDED = {
    "bfloat16": (4, 16),
    "complex32": (5, 32),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
}
_DLPACK = {
    "bool": (6, 8),
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
    **_EXTENDED,
}
_NAMES = {element: name for name, element in _DLPACK.items()}


@functools.cache
def named(name: str) -> Dtype:
    """Without `ml_dtypes`, a type that NumPy lacks is a record of its bits, under its name."""
    if name not in _DLPACK:
        raise _unsupported(name)
    if name not in _EXTENDED:
        return np.dtype(name)
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))  # type: ignore[no-any-return]
    except (ImportError, AttributeError):
        return np.dtype([(name, f"u{_EXTENDED[name][1] // 8}")])


@functools.cache
def name_of(dtype: Dtype) -> str:
    return dtype.names[0] if dtype.names else dtype.name


def is_supported(dtype: Dtype) -> bool:
    if dtype.kind in "biufc":
        return True
    return name_of(dtype) in _EXTENDED and dtype == named(name_of(dtype))


@functools.lru_cache(256)
def _is_plain(dtype: Dtype) -> bool:
    return is_supported(dtype) and dtype.isnative


def native(dtype: Dtype) -> Dtype:
    """The same type in this machine's byte order, if it can be moved."""
    if _is_plain(dtype):
        return dtype
    if not is_supported(dtype):
        raise _unsupported(dtype)
    return dtype.newbyteorder("=")


def to_dlpack(dtype: Dtype) -> tuple[int, int]:
    if name_of(dtype) not in _DLPACK:
        raise ExportError(f"GPU libraries have no {dtype}; convert the array with astype first")
    return _DLPACK[name_of(dtype)]


def from_dlpack(code: int, bits: int, lanes: int) -> Dtype:
    if lanes != 1 or (code, bits) not in _NAMES:
        raise _unsupported(f"DLPack code {code} with {lanes} × {bits} bits")
    return named(_NAMES[code, bits])


def _unsupported(what: object) -> ArrayTypeError:
    return ArrayTypeError(
        f"can't move elements of type {what}; convert or view them as booleans or numbers"
    )
