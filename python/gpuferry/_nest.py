"""Lists, tuples and dicts of arrays, at any depth."""

import copy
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
    return [
        leaf for key in _keys(nest) for leaf in leaves_like(nest[key], out[key], f"{path}[{key!r}]")
    ]


def _children(nest: Any) -> Iterable[Any] | None:
    if type(nest) in _PLAIN:
        return None
    if isinstance(nest, list | tuple):
        return nest
    return nest.values() if isinstance(nest, Mapping) else None


def _keys(nest: Any) -> list[Any]:
    return list(nest if isinstance(nest, Mapping) else range(len(nest)))


def _describe(nest: Any) -> str:
    kind = type(nest).__name__
    if _children(nest) is None:
        return f"one {kind}"
    return (
        f"a {kind} with keys {_keys(nest)}"
        if isinstance(nest, Mapping)
        else f"a {kind} of {len(nest)}"
    )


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
        return rebuilt
    if isinstance(nest, Mapping):
        return dict(zip(nest, values, strict=True))
    if hasattr(nest, "_make"):
        return nest._make(values)
    try:
        return type(nest)(values)
    except TypeError:
        return values if isinstance(nest, list) else tuple(values)
