"""Python's values as a checkpoint's structure, and back.

`docs/reference/models.md` lists the types.
The nodes are those of the extension's `structure.rs`. Only the types that are named here are ever
made, so a file can't run code.
"""

import collections
import dataclasses
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpuferry import _arrays
from gpuferry._errors import ArgumentError, ArrayTypeError, Error, ModelFileError
from gpuferry._native import MAX_CHECKPOINT_DEPTH
from gpuferry._pytree import show_path

Node = Any
Keys = tuple[Any, ...]

# By an array's kind, its library and whether it is on the host. The kind None is a `DeviceArray`.
ARRAY_KINDS: dict[str | None, tuple[str | None, bool]] = {
    None: (None, False),
    "torch": ("torch", False),
    "cupy": ("cupy", False),
    "jax": ("jax", False),
    "numpy": ("numpy", True),
    "torch.cpu": ("torch", True),
    "jax.cpu": ("jax", True),
}
# Values that are stored as arrays, and how each is made from one of NumPy's.
VALUE_KINDS: dict[str | None, Callable[[Any], Any]] = {
    "bytes": lambda array: array.tobytes(),
    "bytearray": lambda array: bytearray(array.tobytes()),
    "numpy.scalar": lambda array: array[()],
}
# The type of an array's node that also gives the order of its axes in memory.
_PERMUTED = "permuted"
# The type of the key that stands for this attribute of a `state_dict`.
_METADATA = "_metadata"
_SEQUENCES = {each.__name__: each for each in (tuple, set, frozenset)}
_MAPPINGS: dict[str, Callable[[], Any]] = {
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
    **{
        f"defaultdict({each.__name__})": functools.partial(collections.defaultdict, each)
        for each in (dict, list, set, int, float)
    },
}


@dataclasses.dataclass(slots=True)
class Leaf:
    """An array that is being saved. Its node is empty until `refer_to`."""

    value: Any
    keys: Keys
    node: list[Any]

    def refer_to(self, name: str, is_on_host: bool, axes: tuple[int, ...] | None) -> None:
        node, kind = ["tensor", name], _kind_of(self.value, is_on_host)
        if axes and kind in ARRAY_KINDS:
            _check_depth(self.keys)
            inner = node if kind is None else ["typed", kind, node]
            self.node += ["typed", _PERMUTED, ["list", [inner, *axes]]]
        else:
            self.node += node if kind is None else ["typed", kind, node]


@dataclasses.dataclass(frozen=True, slots=True)
class StoredArray:
    """An array that is being loaded. Equal ones were tied."""

    name: str
    kind: str | None
    # From the outermost in memory to the innermost, unless that is their own order.
    axes: tuple[int, ...] | None = None


@dataclasses.dataclass
class Paths:
    """Those of some arrays, for errors."""

    keys: list[Keys]

    def locate(self, error: Error, position: int, name: str | None = None) -> None:
        error.args = (f"{path_of(self.keys[position], name or 'tree')}: {error}",)


def encode(tree: Any) -> tuple[Node, list[Leaf]]:
    leaves: list[Leaf] = []
    return _encode(tree, (), leaves), leaves


def path_of(keys: Keys, name: str = "tree") -> str:
    return show_path(name, [(key, False) for key in keys])


def tensor_name(keys: Keys) -> str:
    return ".".join(map(_name_of_key, keys))


def _name_of_key(key: Any) -> str:
    is_short = type(key) is not int or abs(key) < 1 << 63
    return str(key) if is_short and isinstance(key, str | int | float | np.generic) else "_"


def comes_back_as_array(value: Any) -> bool:
    return _arrays.is_array(value) and not isinstance(value, np.generic | bytes | bytearray)


def is_text(value: Any) -> bool:
    """Whether it is a string that UTF-8 can hold, as a file's name in another encoding is not."""
    return isinstance(value, str) and value.encode(errors="ignore").decode() == value


def _encode(value: Any, keys: Keys, leaves: list[Leaf]) -> Node:
    kind = type(value)
    if value is None or kind in (bool, float) or (kind is str and is_text(value)):
        return value
    if kind is int:
        return value if -(1 << 63) <= value < 1 << 63 else ["typed", "int", hex(value)]
    if kind is complex:
        _check_depth(keys)
        return ["typed", "complex", ["list", [value.real, value.imag]]]
    name = _container_name(value)
    if name is None:
        if not _arrays.is_array(value):
            raise ArrayTypeError(f"{path_of(keys)} {_refusal(value)}")
        leaves.append(Leaf(value, keys, []))
        return leaves[-1].node
    _check_depth(keys)
    if isinstance(value, dict):
        items = []
        for key, item in value.items():
            inner = (*keys, key)
            items += [_encode(key, inner, leaves), _encode(item, inner, leaves)]
        if (metadata := getattr(value, _METADATA, None)) is not None:
            items += [["typed", _METADATA, None], _encode(metadata, (*keys, _METADATA), leaves)]
        node = ["map", items]
    else:
        node = ["list", [_encode(item, (*keys, at), leaves) for at, item in enumerate(value)]]
    return node if kind in (dict, list) else ["typed", name, node]


def _container_name(value: Any) -> str | None:
    kind = type(value)
    if kind in (dict, list, tuple, set, frozenset, collections.OrderedDict, collections.Counter):
        return kind.__name__
    if kind is collections.defaultdict and value.default_factory in (dict, list, set, int, float):
        return f"defaultdict({value.default_factory.__name__})"
    return "torch.Size" if kind is getattr(sys.modules.get("torch"), "Size", None) else None


def _check_depth(keys: Keys) -> None:
    if len(keys) >= MAX_CHECKPOINT_DEPTH:
        raise ArgumentError(
            f"{path_of(keys)} is nested more than {MAX_CHECKPOINT_DEPTH} levels deep, or contains "
            "itself; flatten it"
        )


def _refusal(value: Any) -> str:
    if type(value) is str:
        return "is a string that is no valid Unicode; save its os.fsencode()"
    if hasattr(value, "state_dict"):
        remedy = "save its state_dict()"
    elif isinstance(value, str | os.PathLike) or type(value).__name__ in ("dtype", "device"):
        remedy = "save its str()"
    elif dataclasses.is_dataclass(value) or hasattr(value, "_asdict"):
        remedy = "save a dict of its fields"
    else:
        remedy = "convert it to arrays, numbers, strings, lists or dicts"
    return f"is of type {type(value).__name__}, which a checkpoint can't hold; {remedy}"


def _kind_of(value: Any, is_on_host: bool) -> str | None:
    if isinstance(value, np.generic):
        return "numpy.scalar"
    if isinstance(value, bytes | bytearray):
        return "bytes" if isinstance(value, bytes) else "bytearray"
    for library, name in ("torch", "Tensor"), ("cupy", "ndarray"), ("jax", "Array"):
        if _arrays.is_instance(value, library, name):
            return f"{library}.cpu" if is_on_host else library
    return "numpy" if is_on_host else None


def decode(node: Node, path: str, array_for: Callable[[StoredArray], Any]) -> Any:
    """The value of a node in this file. It asks for the arrays in the same order each time."""
    try:
        return _decode(node, array_for)
    except Error:
        raise
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise ModelFileError(
            f"{path}: its checkpoint structure is not valid ({str(error)[:200]}); update gpuferry, "
            "or get the file again"
        ) from None


def _in_pairs(items: list[Node]) -> Iterable[tuple[Node, Node]]:
    return zip(items[::2], items[1::2], strict=True)


def _decode(node: Node, array_for: Callable[[StoredArray], Any]) -> Any:
    if type(node) is not list:
        return node
    if array := _stored_array(node):
        return array_for(array)
    match node:
        case ["list", items]:
            return [_decode(item, array_for) for item in items]
        case ["map", items]:
            return _filled({}, items, array_for)
        case ["typed", name, ["map", items]] if name in _MAPPINGS:
            return _filled(_MAPPINGS[name](), items, array_for)
        case ["typed", name, ["list", _] as items] if name in _SEQUENCES:
            return _SEQUENCES[name](_decode(items, array_for))
        case ["typed", "torch.Size", ["list", items]]:
            return _torch_size(items)
        case ["typed", "int", str(digits)]:
            return int(digits, 16)
        case ["typed", "complex", ["list", [float(real), float(imaginary)]]]:
            return complex(real, imaginary)
    raise ValueError(f"the type {node[1]!r} is unknown, or has the wrong contents")


def _stored_array(node: Node) -> StoredArray | None:
    match node:
        case ["tensor", name]:
            return StoredArray(name, None)
        case ["typed", kind, ["tensor", name]] if kind in ARRAY_KINDS or kind in VALUE_KINDS:
            return StoredArray(name, kind)
        case ["typed", kind, ["list", [inner, *axes]]] if kind == _PERMUTED:
            array, are_numbers = _stored_array(inner), set(map(type, axes)) == {int}
            if array and array.kind in ARRAY_KINDS and are_numbers:
                return StoredArray(array.name, array.kind, tuple(axes))
    return None


def _filled(mapping: Any, items: list[Node], array_for: Callable[[StoredArray], Any]) -> Any:
    for key, item in _in_pairs(items):
        if key == ["typed", _METADATA, None] and type(mapping) in (
            collections.OrderedDict,
            collections.Counter,
        ):
            setattr(mapping, _METADATA, _decode(item, array_for))
        else:
            decoded = _decode(key, array_for)
            mapping[decoded] = _decode(item, array_for)
    return mapping


def _torch_size(extents: Iterable[Any]) -> Any:
    try:
        return importlib.import_module("torch").Size(extents)
    except ImportError:
        return tuple(extents)
