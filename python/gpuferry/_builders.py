"""How a container like a given one is made, with its class and attributes and new children."""

import collections
import contextlib
import copy
import operator
import types
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any, NamedTuple

from gpuferry._arrays import is_array, is_instance
from gpuferry._containers import SEQUENCES, Builder, Contents, contents_of, stays_on_host
from gpuferry._errors import ArrayTypeError, PytreeWarning, warn

# These keep their children in their attributes.
_WRAPPERS = (Mapping, collections.UserList)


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
    for make in _from_base_class, _from_attributes, _from_copy:
        # A class that is written in C may refuse any of them.
        with contextlib.suppress(TypeError):
            if builder := make(tree, contents, replaced):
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


def _from_base_class(tree: Any, contents: Contents, replaced: Sequence[int]) -> Builder | None:
    """No code of a subclass runs, as its constructor may take anything, or convert arrays."""
    kind, keys = type(tree), contents.keys
    if kind is types.MappingProxyType:
        return lambda values: kind(dict(zip(keys, values, strict=True)))
    bases = (collections.OrderedDict, collections.defaultdict, dict, *SEQUENCES, object)
    base: Any = next(each for each in bases if isinstance(tree, each))
    if isinstance(tree, Mapping) and (base is object or kind.items is not base.items):
        return None
    if isinstance(tree, collections.UserList):
        return None
    has_own_storage = getattr(kind, "__setitem__", None) is not getattr(base, "__setitem__", None)
    # A sequence's constructor may have sorted its items into other containers too.
    looks_inside = has_own_storage or base in SEQUENCES
    set_attributes = _AttributeCopier(contents, replaced, looks_inside, has_own_storage).of(tree)
    if base is tuple:
        kept = [(at, each) for at, each in enumerate(tree) if stays_on_host(tree, at)]
        is_in_c = hasattr(kind, "n_sequence_fields") or is_instance(tree, "torch", "Size")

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
        if base in SEQUENCES:
            base.__init__(new, values, *limit)
        else:
            assign = object.__setattr__ if base is object else base.__setitem__
            for key, value in zip(keys, values, strict=True):
                assign(new, key, value)
        return new

    return fill


def _from_attributes(tree: Any, contents: Contents, replaced: Sequence[int]) -> Builder | None:
    """For a container that keeps its children in its attributes."""
    if isinstance(tree, dict) or not isinstance(tree, _WRAPPERS):
        return None
    copier = _AttributeCopier(contents, replaced, looks_inside=True, copies_all=True)
    set_attributes = copier.of(tree)
    if len(copier.found) < len(replaced):
        return None
    # It may only have remembered values that it makes on demand, or stand for an open file.
    keys, children = contents.keys, contents.children
    if any(tree[keys[at]] is not children[at] for at in replaced or range(len(keys))):
        return None
    if not replaced and hasattr(type(tree), "__del__"):
        return None
    new = object.__new__(type(tree))
    return lambda values: set_attributes(new, values)


def _from_copy(tree: Any, contents: Contents, replaced: Sequence[int]) -> Builder | None:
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
    """Adds the public ones that `build` leaves out. Private ones may cache the old children."""
    kind = type(tree)
    in_dict, in_slots = (
        {name: each for name, each in own.items() if not str(name).startswith("_")}
        for own in _attributes(tree)
    )

    def build_and_add(values: list[Any]) -> Any:
        new = build(values)
        if type(new) is kind:
            has_in_dict, has_in_slots = _attributes(new)
            _set_attributes(new, in_dict | has_in_dict, in_slots | has_in_slots)
        return new

    return build_and_add


class _AttributeCopier:
    """Copies an object's attributes, with the new child wherever they hold an old one."""

    def __init__(
        self, contents: Contents, replaced: Sequence[int], looks_inside: bool, copies_all: bool
    ) -> None:
        # Whether containers among them are searched, and copied even if they hold no child.
        self._looks_inside, self._copies_all = looks_inside, copies_all
        self._by_key = {(id(contents.children[at]), contents.keys[at]): at for at in replaced}
        # Numbers and None are the same object everywhere, so only their key tells.
        self._by_identity: dict[int, collections.deque[int]] = {}
        for at in replaced:
            if is_array(child := contents.children[at]) or contents_of(child) is not None:
                self._by_identity.setdefault(id(child), collections.deque()).append(at)
        self._old = {identity for identity, _ in self._by_key}
        self._within: set[int] = set()
        self.found: set[int] = set()

    def of(self, tree: Any) -> Callable[[Any, list[Any]], Any]:
        """A function that gives them to a new object with these children, and returns that."""
        return self._of(tree)[0]

    def _of(self, tree: Any) -> tuple[Callable[[Any, list[Any]], Any], bool]:
        self._within.add(id(tree))
        parts = [
            {key: self._part(key, each) for key, each in own.items()} for own in _attributes(tree)
        ]

        def set_all(new: Any, values: list[Any]) -> Any:
            _set_attributes(
                new, *({key: part.get(values) for key, part in own.items()} for own in parts)
            )
            return new

        return set_all, any(part.holds_a_child for own in parts for part in own.values())

    def _part(self, key: Any, value: Any) -> "_Part":
        position = self._by_key.get((id(value), key))
        if position is None and (positions := self._by_identity.get(id(value))):
            # One array may be several children, which then come in their order.
            position = positions[0]
            positions.rotate(-1)
        if position is not None:
            self.found.add(position)
            return _Part(operator.itemgetter(position), True)
        kind, same = type(value), _Part(lambda _: value, False)
        if not self._looks_inside or id(value) in self._within:
            return same
        if issubclass(kind, (*SEQUENCES, dict, types.MappingProxyType)):
            return self._container(value) or same
        if issubclass(kind, _WRAPPERS):
            set_all, holds_a_child = self._of(value)
            if holds_a_child:
                return _Part(lambda values: set_all(object.__new__(kind), values), True)
        return same

    def _container(self, value: Any) -> "_Part | None":
        if (contents := contents_of(value)) is None:
            return None
        keys, children = contents.keys, list(contents.children)
        kinds = {
            each for each in set(map(type, children)) if issubclass(each, (*SEQUENCES, *_WRAPPERS))
        }
        self._within.add(id(value))
        parts = {
            at: self._part(keys[at], child)
            for at, child in enumerate(children)
            if type(child) in kinds or id(child) in self._old
        }
        self._within.remove(id(value))
        held = [at for at, part in parts.items() if part.holds_a_child]
        build = builder_of(value, contents, held) if held or self._copies_all else None
        if build is None:
            return None
        for at in parts:
            children[at] = None

        def get(values: list[Any]) -> Any:
            return build(
                [parts[at].get(values) if at in parts else each for at, each in enumerate(children)]
            )

        return _Part(get, bool(held))


class _Part(NamedTuple):
    """An attribute, or something within one."""

    # Its copy, given the new children.
    get: Builder
    holds_a_child: bool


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
