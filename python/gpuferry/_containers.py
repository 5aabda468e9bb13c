"""Which objects are the containers of a pytree, and what each holds.

PyTorch's and JAX's walkers take a subclass for a leaf, and drop a `state_dict`'s attributes. So
they are asked only about the types that are registered with them.
"""

import collections
import contextlib
import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

# Makes the new container from its contents. The old one may have changed by then.
Builder = Callable[[list[Any]], Any]

SEQUENCES = (list, tuple, collections.deque)
_STANDARD = {*SEQUENCES, dict, collections.OrderedDict, collections.defaultdict}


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
            keys = [at for at in range(len(tree)) if not stays_on_host(tree, at)]
            return Contents(keys, [tree[at] for at in keys])
        if not hasattr(kind, "__dataclass_fields__"):
            if registered := _registered(tree):
                return registered
        elif not isinstance(tree, (*SEQUENCES, Mapping)):
            if hasattr(tree, "__dlpack__") or hasattr(tree, "__cuda_array_interface__"):
                return None
            names = _dynamic_fields(tree)
            return Contents(names, [getattr(tree, name) for name in names], are_attributes=True)
    if isinstance(tree, (*SEQUENCES, collections.UserList)):
        children = list(tree)
        return Contents(range(len(children)), children)
    if kind is dict:
        return Contents(list(tree), list(tree.values()))
    if not isinstance(tree, Mapping):
        return None
    items = list(tree.items())
    return Contents([key for key, _ in items], [child for _, child in items])


def stays_on_host(tree: tuple[Any, ...], position: int) -> bool:
    """As in a `PackedSequence`'s own `to`, since PyTorch's kernels want its batch sizes there."""
    packed = getattr(sys.modules.get("torch.nn.utils.rnn"), "PackedSequence", ())
    return position == 1 and isinstance(tree, packed)


def _dynamic_fields(tree: Any) -> list[str]:
    """Those of a dataclass, without the ones that its registration with a library calls static."""
    names = [each.name for each in dataclasses.fields(tree) if hasattr(tree, each.name)]
    if registered := _registered(tree):
        children = set(map(id, registered.children))
        dynamic = [name for name in names if id(getattr(tree, name)) in children]
        if children == {id(getattr(tree, name)) for name in dynamic}:
            return list(registered.keys) if set(registered.keys) <= set(names) else dynamic
    return names


def _registered(tree: Any) -> Contents | None:
    return _registered_with_torch(tree) or _registered_with_jax(tree)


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
