"""Loads a nested checkpoint as it was saved."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from gpuferry import (
    _arrangement,
    _arrays,
    _checkpoint_format,
    _dtypes,
    _libraries,
    _native,
    _pytree,
)
from gpuferry._checkpoint_format import ARRAY_KINDS, VALUE_KINDS, Keys, Node, StoredArray, path_of
from gpuferry._errors import ArgumentError, LibraryError, MissingTensorError, ModelFileError
from gpuferry._library import Library
from gpuferry._load_plan import LoadPlan, places_of


@dataclasses.dataclass(eq=False, slots=True)
class _Slot:
    """One place of the result that holds an array."""

    stored: StoredArray
    index: Any = None
    array: Any = None


def load_checkpoint(
    plan: LoadPlan,
    root: Node,
    indices: dict[str, Any] | None,
    out: Any,
    using: str | None,
    device: Any,
    progress: bool,
) -> Any:
    path, slots = str(plan.model.path), list[_Slot]()

    def add_slot(stored: StoredArray) -> _Slot:
        slots.append(_Slot(stored))
        return slots[-1]

    outline = _checkpoint_format.decode(root, path, add_slot)
    by_name, wanted = ({}, slots) if indices is None else _chosen(outline, indices, path)
    if out is not None:
        is_wanted = set(wanted)
        pairs = [each for each in _pairs(outline, out, (), path) if each[0] in is_wanted]
        _plan_into(plan, pairs, using, device)
    groups = _plan_new(plan, wanted, using, device)
    plan.run(progress)
    for library, members, arrays in groups:
        for tied in reversed(members):
            # Taking each out frees it once its copy in another order is made.
            array = _finished(arrays.pop(), tied[0], library, path)
            for slot in tied:
                slot.array = array
    remaining = iter(slots)
    tree = _checkpoint_format.decode(root, path, lambda _: next(remaining).array)
    if indices is None:
        return tree
    return {key: by_name[key].array if key in by_name else tree[key] for key in indices}


def _chosen(
    outline: Any, indices: dict[str, Any], path: str
) -> tuple[dict[str, _Slot], list[_Slot]]:
    """The slots that keys name as tensors, and all that are to be loaded."""
    entries, named = outline if isinstance(outline, dict) else {}, dict[str, _Slot]()
    for keys, slot in _slots_in(outline, ()) if set(indices) - set(entries) else ():
        # A tied tensor has only the first of its names in the file.
        named.setdefault(_checkpoint_format.tensor_name(keys), slot)
        named.setdefault(slot.stored.name, slot)
    by_name, wanted = dict[str, _Slot](), collections.Counter[_Slot]()
    for key, index in indices.items():
        if key not in entries and key not in named:
            known = ", ".join(
                map(repr, [each for each in entries or named if type(each) is str][:8])
            )
            raise MissingTensorError(
                f"{path} has no entry and no tensor {key!r}; choose among {known:.300}"
            )
        found = entries[key] if key in entries else by_name.setdefault(key, named[key])
        wanted.update(slot for _, slot in _slots_in(found, ()))
        if index is not None:
            if type(found) is not _Slot or found.stored.kind in VALUE_KINDS:
                raise ArgumentError(
                    f"keys gives an index for {key!r}, which is no array; give None"
                )
            found.index = index
    for slot, count in wanted.items():
        if count > 1 and slot.index is not None:
            raise ArgumentError(f"keys asks for {slot.stored.name!r} twice, once in part; drop one")
    return by_name, list(wanted)


def _slots_in(outline: Any, keys: Keys) -> Iterator[tuple[Keys, _Slot]]:
    if type(outline) is _Slot:
        yield keys, outline
    elif isinstance(outline, dict):
        for key, item in [*outline.items(), *getattr(outline, "__dict__", {}).items()]:
            yield from _slots_in(item, (*keys, key))
            yield from _slots_in(key, (*keys, key))
    elif isinstance(outline, list | tuple | set | frozenset):
        for position, item in enumerate(outline):
            yield from _slots_in(item, (*keys, position))


def _pairs(stored: Any, out: Any, keys: Keys, path: str) -> Iterator[tuple[_Slot, Any, Keys]]:
    """Each array of `out`, with the slot that the same keys lead to."""
    if type(stored) is _Slot and stored.stored.kind in VALUE_KINDS:
        stored = None
    if _checkpoint_format.comes_back_as_array(out):
        if type(stored) is not _Slot:
            raise MissingTensorError(
                f"{path} has no array for {path_of(keys, 'out')}; nest out as the checkpoint is, "
                'such as {"model": model.state_dict()}'
            )
        yield stored, out, keys
    elif isinstance(out, Mapping | list | tuple):
        # This refuses one that contains itself.
        if not keys:
            _pytree.flatten(out, "out")
        known = dict(enumerate(stored)) if isinstance(stored, list | tuple) else stored
        for key, item in out.items() if isinstance(out, Mapping) else enumerate(out):
            inner = known.get(key) if isinstance(known, dict) else None
            yield from _pairs(inner, item, (*keys, key), path)
    elif not keys or callable(out) or hasattr(out, "state_dict") or any(_slots_in(stored, ())):
        raise ArgumentError(
            f"{path_of(keys, 'out')} is of type {type(out).__name__}; give arrays, nested as in "
            'the checkpoint, such as {"model": model.state_dict()}'
        )


def _plan_into(
    plan: LoadPlan, pairs: list[tuple[_Slot, Any, Keys]], using: str | None, device: Any
) -> None:
    by_side = collections.defaultdict(list)
    for slot, array, keys in pairs:
        slot.array = array
        by_side[_arrays.on_host(array) is not None].append((slot, keys))
    for is_on_host, members in by_side.items():
        arrays, paths = [slot.array for slot, _ in members], [keys for _, keys in members]
        places = places_of(arrays, paths, *((None, "cpu") if is_on_host else (using, device)))
        plan.add_into([(slot.stored.name, slot.index) for slot, _ in members], places, paths)


def _plan_new(
    plan: LoadPlan, slots: list[_Slot], using: str | None, device: Any
) -> list[tuple[Library, list[list[_Slot]], list[Any]]]:
    """For each kind of array: its library, its slots with tied ones together, and their arrays."""
    given = {
        slot.stored: slot.array for slot in slots if slot.index is None and slot.array is not None
    }
    kinds: dict[str | None, dict[object, list[_Slot]]] = collections.defaultdict(dict)
    for slot in slots:
        if slot.array is None and slot.index is None:
            slot.array = given.get(slot.stored)
        if slot.array is None:
            tie = slot.stored if slot.index is None else slot
            kinds[slot.stored.kind].setdefault(tie, []).append(slot)
    groups = []
    for kind, ties in kinds.items():
        library, members = _library_for(kind, using, device), list(ties.values())
        parts = [(tied[0].stored.name, tied[0].index) for tied in members]
        groups.append((library, members, plan.add_new(parts, library, kind in ARRAY_KINDS)))
    return groups


def _library_for(kind: str | None, using: str | None, device: Any) -> Library:
    saved, is_on_host = ARRAY_KINDS.get(kind, ("numpy", True))
    try:
        if is_on_host:
            return _libraries.choose(using if using == "numpy" else saved, "cpu")
        return _libraries.choose(using or saved, device)
    except LibraryError as error:
        if using is None or is_on_host:
            error.args = (
                f'this checkpoint holds arrays of {saved}: {error}, or pass using="numpy" and '
                'device="cpu"',
            )
        raise


def _finished(array: Any, slot: _Slot, library: Library, path: str) -> Any:
    stored = slot.stored
    if stored.kind in VALUE_KINDS:
        return VALUE_KINDS[stored.kind](array)
    if stored.axes is None or slot.index is not None or not library.has_strided_arrays:
        return array
    if sorted(stored.axes) != list(range(len(array.shape))):
        raise ModelFileError(
            f"{path}: tensor {stored.name!r} has no axes {stored.axes!s:.200}; the file is "
            "damaged, so get it again"
        )
    [place] = places_of([array], [()], None, library.device)
    [turned] = library.copies([_native.transposed(place.memory, stored.axes)])
    if _dtypes.name_of(place.memory.dtype) != place.type_name:
        turned = turned.view(array.dtype)
    return library.transposed(turned, _arrangement.inverse(stored.axes))
