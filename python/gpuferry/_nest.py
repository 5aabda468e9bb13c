"""Lists, tuples, dicts and dataclasses of arrays, at any depth."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np

from gpuferry._errors import ArgumentError
from gpuferry._native import DeviceArray

# Asking `Mapping` about each of thousands of arrays would take longer than their copy.
_PLAIN = frozenset({np.ndarray, DeviceArray})


def leaves(nest: Any) -> list[Any]:
    children = _children(nest)
    if children is None:
        return [nest]
    if _PLAIN.issuperset(map(type, children)):
        return list(children)
    return [leaf for child in children for leaf in leaves(child)]


def rebuild(nest: Any, new_leaves: list[Any]) -> Any:
    """A nest of the same types with other leaves."""
    return new_leaves[0] if type(nest) in _PLAIN else _rebuild(nest, iter(new_leaves).__next__)


def leaves_like(nest: Any, out: Any, path: str = "out") -> list[Any]:
    """The leaves of `out`, in the order of those of `nest`."""
    children, others = _children(nest), _children(out)
    if children is None and others is None:
        return [out]
    if children is None or others is None or set(_keys(nest)) != set(_keys(out)):
        raise ArgumentError(
            f"{path} is {_describe(out)} but its source is {_describe(nest)}; "
            "give both the same structure"
        )
    by_key = dict(zip(_keys(out), others, strict=True))
    return [
        leaf
        for key, child in zip(_keys(nest), children, strict=True)
        for leaf in leaves_like(child, by_key[key], f"{path}[{key!r}]")
    ]


def _children(nest: Any) -> Iterable[Any] | None:
    if type(nest) in _PLAIN:
        return None
    if isinstance(nest, list | tuple):
        return nest
    if isinstance(nest, Mapping):
        return nest.values()
    return [getattr(nest, key) for key in _keys(nest)] if _is_dataclass(nest) else None


def _is_dataclass(nest: Any) -> bool:
    """One that is an array itself is a leaf."""
    return hasattr(type(nest), "__dataclass_fields__") and not (
        hasattr(nest, "__dlpack__") or hasattr(nest, "__cuda_array_interface__")
    )


def _keys(nest: Any) -> list[Any]:
    if isinstance(nest, list | tuple):
        return list(range(len(nest)))
    if isinstance(nest, Mapping):
        return list(nest)
    return [field.name for field in dataclasses.fields(nest) if hasattr(nest, field.name)]


def _describe(nest: Any) -> str:
    kind = type(nest).__name__
    if _children(nest) is None:
        return f"one {kind}"
    if isinstance(nest, list | tuple):
        return f"a {kind} of {len(nest)}"
    return f"a {kind} with keys {_keys(nest)}"


def _rebuild(nest: Any, take: Callable[[], Any]) -> Any:
    children = _children(nest)
    if children is None:
        return take()
    values = [take() if type(child) in _PLAIN else _rebuild(child, take) for child in children]
    if isinstance(nest, MutableMapping) and (isinstance(nest, dict) or hasattr(nest, "__copy__")):
        # A copy keeps a subclass's other state, such as a default factory.
        rebuilt = copy.copy(nest)
        for key, value in zip(nest, values, strict=True):
            rebuilt[key] = value
        if getattr(nest, "__dict__", None) is nest:
            rebuilt.__dict__ = rebuilt  # type: ignore[assignment]
        return rebuilt
    if isinstance(nest, Mapping):
        return dict(zip(nest, values, strict=True))
    if not isinstance(nest, list | tuple):
        # Its constructor might check or convert the fields.
        rebuilt = copy.copy(nest)
        for key, value in zip(_keys(nest), values, strict=True):
            object.__setattr__(rebuilt, key, value)
        return rebuilt
    if hasattr(nest, "_make"):
        return nest._make(values)
    try:
        return type(nest)(values)
    except TypeError:
        return values if isinstance(nest, list) else tuple(values)
