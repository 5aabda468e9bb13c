"""`dtype`: the type that each array has at the end of its copy."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from gpuferry import _dtypes, _native
from gpuferry._arrays import Described, Host
from gpuferry._dtypes import Dtype
from gpuferry._errors import ArgumentError, ArrayTypeError
from gpuferry._native import View

_A = TypeVar("_A", bound=Described)
# NumPy would take None, and before 2.3 each of the others, for one type of its own choice.
_ABSTRACT = (np.generic, np.number, np.integer, np.signedinteger, np.unsignedinteger, np.inexact)
_NO_TYPES = (None, np.floating, np.complexfloating, *_ABSTRACT)


class Conversion:
    """One type for all arrays, or a mapping that leaves the types that it lacks as they are."""

    def __init__(self, dtype: Any) -> None:
        self._by_type: dict[Dtype, Dtype] = {}
        self._others: Dtype | None = None
        if isinstance(dtype, Mapping):
            for key, value in dtype.items():
                old, new = _dtypes.native(_one_type(key)), _one_type(value)
                if self._by_type.setdefault(old, new) != new:
                    raise ArgumentError(
                        f"dtype maps {old} to both {self._by_type[old]} and {new}; keep one"
                    )
        elif dtype is not None:
            self._others = _one_type(dtype)
        self.is_plain = self._others is None and not self._by_type

    def result_type(self, dtype: Dtype) -> Dtype:
        """In the byte order that was asked for."""
        own = _dtypes.native(dtype)
        return self._by_type.get(own, own) if self._others is None else self._others

    def of(self, array: _A) -> _A | View:
        """What a copy takes in place of the array."""
        new = _dtypes.native(self.result_type(array.dtype))
        return array if new == _dtypes.native(array.dtype) else _native.converted(array, new)

    def of_all(self, arrays: list[_A]) -> list[Any]:
        return arrays if self.is_plain else list(map(self.of, arrays))

    def on_host(self, array: Host) -> Host:
        """An array that stays on the host, converted by the same rules. It may be itself."""
        old, new = _dtypes.native(array.dtype), _dtypes.native(self.result_type(array.dtype))
        if new == old:
            return array
        source, result = np.asarray(array, old, order="C"), np.empty(array.shape, new)
        _native.convert_bytes(
            source.reshape(-1).view("u1"), old, result.reshape(-1).view("u1"), new
        )
        return result


NO_CONVERSION = Conversion(None)


def conversion_to(dtype: Any) -> Conversion:
    return NO_CONVERSION if dtype is None else Conversion(dtype)


def _one_type(dtype: Any) -> Dtype:
    if any(dtype is each for each in _NO_TYPES):
        raise ArrayTypeError(f"dtype names {dtype!r}, which is no one type; name each, as float32")
    found = _dtypes.from_argument(dtype)
    _dtypes.native(found)
    return found
