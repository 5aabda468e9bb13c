"""The containers of a pytree: what each holds, and how one like it is made with other contents.

PyTorch's and JAX's walkers take a subclass for a leaf, and drop a `state_dict`'s attributes. So
they are asked only about the types that are registered with them.
"""

import collections
import contextlib
import copy
import dataclasses
import operator
import sys
import types
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any, NamedTuple

from gpuferry._errors import ArrayTypeError, PytreeWarning, warn

# Makes the new container from its contents. The old one may have changed by then.
Builder = Callable[[list[Any]], Any]

_SEQUENCES = (list, tuple, collections.deque)
_STANDARD = {*_SEQUENCES, dict, collections.OrderedDict, collections.defaultdict}


class Contents(NamedTuple):
    keys: Sequence[Any]
    children: Sequence[Any]
    are_attributes: bool = False
    # That of the library with which the container's type is registered.
    unflatten: Builder | None = None


def contents_of(tree: Any) -> Contents | None:
    """None for a leaf."""
    kind = type(tree)
    if kind not in _STANDARD:
        if isinstance(tree, tuple) and hasattr(kind, "_fields"):
            keys = [at for at in range(len(tree)) if not _stays_on_host(tree, at)]
            return Contents(keys, [tree[at] for at in keys])
        if not hasattr(kind, "__dataclass_fields__"):
            if registered := _registered_with_torch(tree) or _registered_with_jax(tree):
                return registered
        elif not isinstance(tree, (*_SEQUENCES, Mapping)):
            if hasattr(tree, "__dlpack__") or hasattr(tree, "__cuda_array_interface__"):
                return None
            names = [each.name for each in dataclasses.fields(tree) if hasattr(tree, each.name)]
            return Contents(names, [getattr(tree, name) for name in names], are_attributes=True)
    if isinstance(tree, _SEQUENCES):
        children = list(tree)
        return Contents(range(len(children)), children)
    return Contents(list(tree), list(tree.values())) if isinstance(tree, Mapping) else None


def builder_of(tree: Any, contents: Contents, replaced: Sequence[int]) -> Builder | None:
    """For a container with other children at these positions. None if it stays as it is."""
    kind, keys = type(tree), contents.keys
    if kind is list or kind is tuple:
        return kind
    if kind is dict:
        return lambda values: dict(zip(keys, values, strict=True))
    if contents.unflatten is not None:
        return _keeping_attributes(tree, contents.unflatten) if replaced else None
    if not replaced and isinstance(tree, tuple):
        return None
    positions = {id(contents.children[at]): at for at in replaced}
    for make in _from_base_class, _from_attributes, _from_copy:
        # A class that is written in C may refuse any of them.
        with contextlib.suppress(TypeError):
            if builder := make(tree, contents, positions):
                return builder
    if not replaced:
        return None
    if not isinstance(tree, Mapping) or isinstance(tree, MutableMapping):
        raise ArrayTypeError(
            f"can't make a {kind.__name__} with other contents; give a dict or a list, or register "
            "its type with PyTorch or JAX"
        )
    warn(
        f"a {kind.__name__} doesn't hold its values, so they come as a dict; pass dict(...) of it",
        PytreeWarning,
    )
    return lambda values: dict(zip(keys, values, strict=True))


def updated(tree: Any, contents: Contents, changes: dict[int, Any]) -> Any:
    """The container with other children at these positions: itself if it can be changed."""
    with contextlib.suppress(TypeError, AttributeError):
        if contents.unflatten is None or isinstance(tree, MutableMapping | MutableSequence):
            assign: Any = setattr if contents.are_attributes else operator.setitem
            for at, child in changes.items():
                assign(tree, contents.keys[at], child)
            return tree
    builder = builder_of(tree, contents, list(changes))
    assert builder is not None
    return builder([changes.get(at, child) for at, child in enumerate(contents.children)])


def _stays_on_host(tree: tuple[Any, ...], position: int) -> bool:
    """As in a `PackedSequence`'s own `to`, since PyTorch's kernels want its batch sizes there."""
    packed = getattr(sys.modules.get("torch.nn.utils.rnn"), "PackedSequence", ())
    return position == 1 and isinstance(tree, packed)


def _registered_with_torch(tree: Any) -> Contents | None:
    node = getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {}).get(type(tree))
    if node is None:
        return None
    children, context = node.flatten_fn(tree)
    entries = [None] * len(children)
    with contextlib.suppress(TypeError, AttributeError, NotImplementedError):
        entries = [entry for entry, _ in node.flatten_with_keys_fn(tree)[0]]
    return _keyed(entries, list(children), lambda values: node.unflatten_fn(values, context))


def _registered_with_jax(tree: Any) -> Contents | None:
    flatten = getattr(sys.modules.get("jax.tree_util"), "tree_flatten_with_path", None)
    if flatten is None:
        return None
    # Only the first question is about the container itself.
    answers = iter([False])
    pairs, structure = flatten(tree, lambda _: next(answers, True))
    if structure.node_data() is None:
        return None
    return _keyed([path[0] for path, _ in pairs], [each for _, each in pairs], structure.unflatten)


def _keyed(entries: list[Any], children: list[Any], unflatten: Builder) -> Contents:
    keys = [getattr(each, "key", getattr(each, "name", at)) for at, each in enumerate(entries)]
    return Contents(keys, children, any(hasattr(each, "name") for each in entries), unflatten)


def _from_base_class(tree: Any, contents: Contents, positions: dict[int, int]) -> Builder | None:
    """No code of a subclass runs, as its constructor may take anything, or convert arrays."""
    kind, keys = type(tree), contents.keys
    if kind is types.MappingProxyType:
        return lambda values: kind(dict(zip(keys, values, strict=True)))
    bases = (collections.OrderedDict, collections.defaultdict, dict, *_SEQUENCES, object)
    base: Any = next(each for each in bases if isinstance(tree, each))
    if isinstance(tree, Mapping) and (base is object or kind.values is not base.values):
        return None
    has_own_storage = getattr(kind, "__setitem__", None) is not getattr(base, "__setitem__", None)
    set_attributes = _AttributeCopier(positions, has_own_storage).of(tree)
    if base is tuple:
        kept = [(at, each) for at, each in enumerate(tree) if _stays_on_host(tree, at)]
        is_in_c = hasattr(kind, "n_sequence_fields")

        def new_tuple(values: list[Any]) -> Any:
            items = list(values)
            for at, each in kept:
                items.insert(at, each)
            return set_attributes(kind(items) if is_in_c else tuple.__new__(kind, items), values)

        return new_tuple
    new = base.__new__(kind)
    if base is collections.defaultdict:
        base.__init__(new, tree.default_factory)
    is_own_namespace = isinstance(tree, dict) and getattr(tree, "__dict__", None) is tree
    limit = [tree.maxlen] if base is collections.deque else []

    def fill(values: list[Any]) -> Any:
        if is_own_namespace:
            object.__setattr__(new, "__dict__", new)
        else:
            set_attributes(new, values)
        if base in _SEQUENCES:
            base.__init__(new, values, *limit)
        else:
            assign = object.__setattr__ if base is object else base.__setitem__
            for key, value in zip(keys, values, strict=True):
                assign(new, key, value)
        return new

    return fill


def _from_attributes(tree: Any, contents: Contents, positions: dict[int, int]) -> Builder | None:
    """For a mapping that keeps its values in its attributes."""
    if isinstance(tree, dict) or not isinstance(tree, Mapping) or not positions:
        return None
    copier = _AttributeCopier(positions, copies_containers=True)
    set_attributes = copier.of(tree)
    if len(copier.found) < len(positions):
        return None
    new = object.__new__(type(tree))
    return lambda values: set_attributes(new, values)


def _from_copy(tree: Any, contents: Contents, positions: dict[int, int]) -> Builder | None:
    """Without a `__copy__`, a mapping's copy would write into the original's storage."""
    if isinstance(tree, Mapping):
        may_copy = isinstance(tree, MutableMapping) and hasattr(type(tree), "__copy__")
        if not (may_copy or isinstance(tree, dict)):
            return None
    elif not contents.are_attributes:
        return None
    new, keys = copy.copy(tree), contents.keys
    assign: Any = object.__setattr__ if contents.are_attributes else operator.setitem

    def fill(values: list[Any]) -> Any:
        for key, value in zip(keys, values, strict=True):
            assign(new, key, value)
        return new

    return None if new is tree else _keeping_attributes(tree, fill)


def _keeping_attributes(tree: Any, build: Builder) -> Builder:
    """Adds those that `build` leaves out."""
    kind, (in_dict, in_slots) = type(tree), _attributes(tree)

    def build_and_add(values: list[Any]) -> Any:
        new = build(values)
        if type(new) is kind:
            has_in_dict, has_in_slots = _attributes(new)
            _set_attributes(new, in_dict | has_in_dict, in_slots | has_in_slots)
        return new

    return build_and_add


class _AttributeCopier:
    """Copies an object's attributes, with the new child wherever they hold an old one."""

    def __init__(self, positions: dict[int, int], copies_containers: bool) -> None:
        self._positions, self._copies_containers = positions, copies_containers
        self._within: set[int] = set()
        self.found: set[int] = set()

    def of(self, tree: Any) -> Callable[[Any, list[Any]], Any]:
        """A function that gives them to a new object with these children, and returns that."""
        self._within.add(id(tree))
        parts = [{key: self._part(each) for key, each in own.items()} for own in _attributes(tree)]

        def set_all(new: Any, values: list[Any]) -> Any:
            _set_attributes(new, *({key: get(values) for key, get in own.items()} for own in parts))
            return new

        return set_all

    def _part(self, value: Any) -> Builder:
        if (position := self._positions.get(id(value))) is not None:
            self.found.add(position)
            return operator.itemgetter(position)
        is_container = issubclass(type(value), (*_SEQUENCES, Mapping))
        if not (self._copies_containers and is_container) or id(value) in self._within:
            return lambda _: value
        kind, found_before = type(value), len(self.found)
        if isinstance(value, (*_SEQUENCES, dict, types.MappingProxyType)):
            self._within.add(id(value))
            contents = contents_of(value)
            assert contents is not None
            parts = [self._part(child) for child in contents.children]
            self._within.remove(id(value))
            held = [at for at, each in enumerate(contents.children) if id(each) in self._positions]
            nested = [at for at, each in enumerate(contents.children) if type(each) in _STANDARD]
            if builder := builder_of(value, contents, held + nested):
                return lambda values: builder([part(values) for part in parts])
        else:
            set_all = self.of(value)
            if len(self.found) > found_before:
                return lambda values: set_all(object.__new__(kind), values)
        return lambda _: value


def _attributes(tree: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those in its `__dict__`, and those in its slots."""
    state: Any = object.__getstate__(tree)
    in_dict, in_slots = state if type(state) is tuple else (state, None)
    return dict(in_dict or ()), dict(in_slots or ())


def _set_attributes(new: Any, in_dict: dict[str, Any], in_slots: dict[str, Any]) -> None:
    if in_dict:
        object.__getattribute__(new, "__dict__").update(in_dict)
    for name, value in in_slots.items():
        object.__setattr__(new, name, value)
