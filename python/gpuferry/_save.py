"""Saves arrays, and the values around them, in a safetensors file."""

import collections
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from gpuferry import (
    _arrangement,
    _arrays,
    _checkpoint_format,
    _completions,
    _native,
    _stored,
    _tensors,
)
from gpuferry._arrays import Described
from gpuferry._checkpoint_format import Keys, Leaf, Node, Paths, is_text, path_of
from gpuferry._dtypes import Dtype
from gpuferry._errors import ArgumentError, ArrayTypeError
from gpuferry._future import HostResult, Transfer
from gpuferry._job_group import JobGroup
from gpuferry._operands import Copies, sort_sources

# No tensor can have the format's name for the metadata.
_RESERVED_NAME = "__metadata__"


def save(
    path: str | os.PathLike[str], tree: Any, *, metadata: Mapping[str, str] | None = None
) -> None:
    """Writes a checkpoint to a safetensors file, and waits until the disk has it.

    An error, Ctrl-C or a kill leaves any earlier file of that name as it was.

    Args:
        path: The file's name. Its folder has to exist.
        tree: A dict of arrays by name gives a plain file. Any other tree of dicts, lists, tuples,
            arrays, numbers and strings comes back from `load` as it was. The arrays may be on the
            host and on any devices.
        metadata: Strings by name, for the file's header.
    """
    _native.save(_stored.path_of(path), _prepare(tree, metadata)[0])


def save_async(
    path: str | os.PathLike[str],
    tree: Any,
    *,
    metadata: Mapping[str, str] | None = None,
    snapshot_on_host: bool = False,
) -> Transfer[None]:
    """Starts what `save` does, and returns at once, even if the device is busy.

    The file gets the values as of this call, so training can go on and change them. For that, the
    arrays are first copied within their device, which takes as much memory again until they are
    written. If that would be over half of the free memory, or with `snapshot_on_host`, the call
    waits for a download instead.

    The transfer ends once the disk has the file. Saves to one path take effect in order.
    """
    _completions.start()
    name, (contents, by_device, leaves) = _stored.path_of(path), _prepare(tree, metadata)
    if not isinstance(snapshot_on_host, bool):
        raise ArgumentError(f"snapshot_on_host is {snapshot_on_host!r}; give True or False")
    sources = [
        (each.stream, each.other_streams(), each.on_device if _may_be_held(each, leaves) else None)
        for each in by_device
    ]
    saving, holders = _native.start_save(name, contents, snapshot_on_host, sources)
    # A group of their own lets go of the arrays long before the file is written.
    JobGroup(holders)
    return Transfer([saving], HostResult(None))


@dataclasses.dataclass
class _Contents:
    """As the extension's `save.rs` describes them."""

    tensors: list[tuple[str, str, Described, _native.Stream | None]]
    metadata: dict[str, str]
    structure: list[Node] | None


def _prepare(tree: Any, metadata: Any) -> tuple[_Contents, list[Copies], list[Leaf]]:
    checked = _checked_metadata(metadata)
    is_plain = _is_plain(tree)
    root, leaves = _checkpoint_format.encode(dict(tree) if is_plain else tree)
    viewed = [_tensors.as_integers(leaf.value) for leaf in leaves]
    paths = Paths([leaf.keys for leaf in leaves])
    on_host, by_device = sort_sources(paths, [array for array, _ in viewed])
    places: dict[int, tuple[Described, _native.Stream | None]]
    places = {position: (array, None) for position, array in on_host.items()}
    for copies in by_device:
        for position, source in zip(copies.positions, copies.on_device, strict=True):
            places[position] = source, copies.stream
    contents, names = _Contents([], checked, None if is_plain else [root]), _Names()
    saved: dict[object, str] = {}
    for position, leaf in enumerate(leaves):
        array, stream = places[position]
        dtype = _type_of(viewed[position][1] or array.dtype, leaf)
        # Other readers of a plain file know nothing of ties.
        tie = position if is_plain else _tie_of(leaf, array, dtype)
        if tie not in saved:
            saved[tie] = names.new(leaf.keys)
            contents.tensors.append((saved[tie], dtype, array, stream))
        if not is_plain:
            leaf.refer_to(saved[tie], stream is None, _arrangement.memory_order(array))
    return contents, by_device, leaves


def _may_be_held(copies: Copies, leaves: list[Leaf]) -> bool:
    """Whether the call can return while the copies of these arrays are still to come.

    Libraries on the CPU know no streams. JAX can't donate an array that we hold, and a training
    step usually donates its state.
    """
    values = (leaves[position].value for position in copies.positions)
    return copies.stream.device.ordinal is not None and not any(
        _arrays.is_instance(value, "jax", "Array") for value in values
    )


def _is_plain(tree: Any) -> bool:
    """Whether it is nothing but arrays by name."""
    return (
        type(tree) in (dict, collections.OrderedDict)
        and _RESERVED_NAME not in tree
        and all(type(name) is str for name in tree)
        and all(map(_checkpoint_format.comes_back_as_array, tree.values()))
    )


def _tie_of(leaf: Leaf, array: Described, dtype: str) -> object:
    """Empty arrays may all have one address."""
    return dtype, _arrangement.identity(array) if array.nbytes else id(leaf.value)


class _Names:
    def __init__(self) -> None:
        # For each name, the last number that was tried after it.
        self._taken = {_RESERVED_NAME: 1}

    def new(self, keys: Keys) -> str:
        """The keys with dots between them, and a number if that name is taken."""
        name = stem = _checkpoint_format.tensor_name(keys)
        while name in self._taken:
            self._taken[stem] += 1
            name = f"{stem}#{self._taken[stem]}"
        self._taken[name] = 1
        return name


def _type_of(dtype: Dtype, leaf: Leaf) -> str:
    try:
        return _stored.format_name(dtype)
    except ArrayTypeError as error:
        error.args = (f"{path_of(leaf.keys)}: {error}",)
        raise


def _checked_metadata(metadata: Any) -> dict[str, str]:
    remedy = "give a dict of strings, and put other values into the tree"
    if not isinstance(metadata, Mapping | None):
        raise ArgumentError(f"metadata is of type {type(metadata).__name__}; {remedy}")
    for key, value in (metadata or {}).items():
        if not (is_text(key) and is_text(value)):
            raise ArgumentError(f"metadata holds {key!r}: {value!r:.80}; {remedy}")
    return dict(metadata or {})
