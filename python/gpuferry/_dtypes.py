"""Element types, as NumPy's dtypes."""

import functools
import importlib
import sys
from typing import Any

import numpy as np

from gpuferry._errors import ArrayTypeError, ExportError, LibraryError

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
    if name not in _DLPACK:
        raise _unsupported(name)
    if name not in _EXTENDED:
        return np.dtype(name)
    try:
        ml_dtypes = importlib.import_module("ml_dtypes")
    except ImportError as error:
        raise LibraryError(f"{name} needs the package ml_dtypes; install it") from error
    # The last version for NumPy 1 has no complex32.
    return np.dtype(getattr(ml_dtypes, name, _as_bits(name)))


@functools.cache
def without_import(name: str) -> Dtype:
    """Like `named`, but a type that NumPy lacks is a record of its bits.

    Importing ml_dtypes can take most of a second, which is many times as long as a model's load.
    """
    return _as_bits(name) if name in _EXTENDED else named(name)


def _as_bits(name: str) -> Dtype:
    """A record that holds an element's bits under its type's name. Users may have saved such."""
    return np.dtype([(name, f"u{_EXTENDED[name][1] // 8}")])


def from_argument(dtype: Any) -> Dtype:
    """A type as NumPy, PyTorch or JAX name it."""
    name = str(dtype).strip().removeprefix("torch.")
    try:
        return named(name) if name in _DLPACK else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError) as error:
        raise ArrayTypeError(f"dtype is {dtype!r}; give one of NumPy's or PyTorch's") from error


@functools.cache
def from_torch(dtype: Any) -> Dtype:
    return named(str(dtype).removeprefix("torch."))


@functools.cache
def to_torch(dtype: Dtype) -> Any:
    torch = sys.modules["torch"]
    found = getattr(torch, name_of(dtype), None)
    if not isinstance(found, torch.dtype):
        raise lacking("torch", dtype)
    return found


@functools.cache
def name_of(dtype: Dtype) -> str:
    return dtype.names[0] if dtype.names else dtype.name


def is_supported(dtype: Dtype) -> bool:
    if dtype.kind in "biufc":
        return True
    if (name := name_of(dtype)) not in _EXTENDED:
        return False
    return dtype == (_as_bits(name) if dtype.names else named(name))


@functools.lru_cache(256)
def _is_plain(dtype: Dtype) -> bool:
    return is_supported(dtype) and dtype.isnative and not dtype.names


def native(dtype: Dtype) -> Dtype:
    """The same type in this machine's byte order, if it can be moved."""
    if _is_plain(dtype):
        return dtype
    if not is_supported(dtype):
        raise _unsupported(dtype)
    return named(name_of(dtype)) if dtype.names else dtype.newbyteorder("=")


def to_dlpack(dtype: Dtype) -> tuple[int, int]:
    if name_of(dtype) not in _DLPACK:
        raise ExportError(f"GPU libraries have no {dtype}; convert the array with astype first")
    return _DLPACK[name_of(dtype)]


def from_dlpack(code: int, bits: int, lanes: int) -> Dtype:
    if lanes != 1 or (code, bits) not in _NAMES:
        raise _unsupported(f"DLPack code {code} with {lanes} × {bits} bits")
    return named(_NAMES[code, bits])


def lacking(library: str, dtype: Dtype) -> ArrayTypeError:
    return ArrayTypeError(f"{library} has no {name_of(dtype)}; convert the array with astype")


def _unsupported(what: object) -> ArrayTypeError:
    return ArrayTypeError(
        f"can't move elements of type {what}; convert or view them as booleans or numbers"
    )
