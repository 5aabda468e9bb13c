"""Lists, tuples, dicts and dataclasses of arrays, at any depth."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np

from gpuferry._errors import ArgumentError
from gpuferry._native import DeviceArray

# Asking `Mapping` about each of thousands of arrays would take longer than their copy. The classes
# of PyTorch's and CuPy's arrays are added when they are first seen.
_PLAIN: set[type] = {np.ndarray, DeviceArray}
_ARRAY_MODULES = ("torch", "torch.nn.parameter", "cupy")


def leaves(tree: Any) -> list[Any]:
    children = _children(tree)
    if children is None:
        return [tree]
    if _PLAIN.issuperset(map(type, children)):
        return list(children)
    return [leaf for child in children for leaf in leaves(child)]


def rebuild(tree: Any, new_leaves: list[Any]) -> Any:
    """A pytree of the same types with other leaves."""
    return new_leaves[0] if type(tree) in _PLAIN else _rebuild(tree, iter(new_leaves).__next__)


def leaves_like(tree: Any, out: Any, path: str = "out") -> list[Any]:
    """The leaves of `out`, in the order of those of `tree`."""
    children, others = _children(tree), _children(out)
    if children is None and others is None:
        return [out]
    if children is None or others is None or set(_keys(tree)) != set(_keys(out)):
        raise ArgumentError(
            f"{path} is {_describe(out)} but its source is {_describe(tree)}; "
            "give both the same structure"
        )
    by_key = dict(zip(_keys(out), others, strict=True))
    return [
        leaf
        for key, child in zip(_keys(tree), children, strict=True)
        for leaf in leaves_like(child, by_key[key], f"{path}[{key!r}]")
    ]


def _children(tree: Any) -> Iterable[Any] | None:
    if type(tree) in _PLAIN:
        return None
    if isinstance(tree, list | tuple):
        return tree
    if isinstance(tree, Mapping):
        return tree.values()
    if type(tree).__module__ in _ARRAY_MODULES and hasattr(tree, "__dlpack__"):
        _PLAIN.add(type(tree))
    return [getattr(tree, key) for key in _keys(tree)] if _is_dataclass(tree) else None


def _is_dataclass(tree: Any) -> bool:
    """One that is an array itself is a leaf."""
    return hasattr(type(tree), "__dataclass_fields__") and not (
        hasattr(tree, "__dlpack__") or hasattr(tree, "__cuda_array_interface__")
    )


def _keys(tree: Any) -> list[Any]:
    if isinstance(tree, list | tuple):
        return list(range(len(tree)))
    if isinstance(tree, Mapping):
        return list(tree)
    return [field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name)]


def _describe(tree: Any) -> str:
    kind = type(tree).__name__
    if _children(tree) is None:
        return f"one {kind}"
    if isinstance(tree, list | tuple):
        return f"a {kind} of {len(tree)}"
    return f"a {kind} with keys {_keys(tree)}"


def _rebuild(tree: Any, take: Callable[[], Any]) -> Any:
    children = _children(tree)
    if children is None:
        return take()
    values = [take() if type(child) in _PLAIN else _rebuild(child, take) for child in children]
    if isinstance(tree, MutableMapping) and (isinstance(tree, dict) or hasattr(tree, "__copy__")):
        # A copy keeps a subclass's other state, such as a default factory.
        rebuilt = copy.copy(tree)
        for key, value in zip(tree, values, strict=True):
            rebuilt[key] = value
        if getattr(tree, "__dict__", None) is tree:
            rebuilt.__dict__ = rebuilt  # type: ignore[assignment]
        return rebuilt
    if isinstance(tree, Mapping):
        return dict(zip(tree, values, strict=True))
    if not isinstance(tree, list | tuple):
        # Its constructor might check or convert the fields.
        rebuilt = copy.copy(tree)
        for key, value in zip(_keys(tree), values, strict=True):
            object.__setattr__(rebuilt, key, value)
        return rebuilt
    if hasattr(tree, "_make"):
        return tree._make(values)
    try:
        return type(tree)(values)
    except TypeError:
        return values if isinstance(tree, list) else tuple(values)
