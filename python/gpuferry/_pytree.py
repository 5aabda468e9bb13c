"""Arrays within containers, at any depth. The arrays move, and all other leaves pass through."""

import dataclasses
import itertools
import numbers
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from gpuferry import _arrays, _builders, _containers
from gpuferry._arrays import ARRAY_TYPES
from gpuferry._containers import Builder, Contents
from gpuferry._errors import ArgumentError, ArrayTypeError, Error

_T = TypeVar("_T")
# Each step is a key, and whether that is an attribute's name.
_Path = list[tuple[Any, bool]]

# In a structure, where an array was.
_ARRAY = object()
_SCALARS = {type(None), bool, int, float, complex, str}
# A message shows this many steps at each end of a path, and this many keys.
_MOST_SHOWN = 4

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
_brief.maxlist = _MOST_SHOWN


@dataclasses.dataclass(slots=True)
class _Node:
    kind: type
    keys: Sequence[Any]
    are_attributes: bool
    # Each is a node, `_ARRAY`, or a leaf that passes through. None if all are arrays.
    children: list[Any] | None
    build: Builder

    def steps(self) -> Iterator[tuple[tuple[Any, bool], Any]]:
        children = [_ARRAY] * len(self.keys) if self.children is None else self.children
        for key, child in zip(self.keys, children, strict=True):
            yield (key, self.are_attributes), child


class Structure:
    """A pytree without its arrays, as it was when `flatten` saw it. Errors call it `name`."""

    def __init__(self, root: Any, name: str) -> None:
        self._root, self._name = root, name

    def unflatten(self, arrays: list[Any]) -> Any:
        """The pytree with these arrays in place of its own."""
        return arrays[0] if self._root is _ARRAY else self._build(self._root, iter(arrays), [])

    def path(self, position: int, name: str | None = None) -> str:
        """To one of its arrays, as a Python expression."""
        paths = _array_paths(self._root, [])
        return show_path(
            name or self._name, next(p for at, p in enumerate(paths) if at == position)
        )

    def locate(self, error: Error, position: int, name: str | None = None) -> None:
        """Adds the path to the array that an error is about."""
        if self._root is not _ARRAY:
            error.args = (f"{self.path(position, name)}: {error}",)

    def map(self, fn: Callable[..., _T], *columns: list[Any], name: str | None = None) -> list[_T]:
        """The built-in one, over lists with an entry for each array. An error gets its path."""
        results: list[_T] = []
        try:
            results.extend(map(fn, *columns))
        except Error as error:
            self.locate(error, len(results), name)
            raise
        return results

    def check_is_no_mistake(self) -> None:
        """Whoever gives something bare, or a list of numbers, has taken it for an array."""
        root = self._root
        if type(root) is not _Node:
            if root is not _ARRAY and _contents(root) is None:
                raise ArrayTypeError(
                    f"{self._name} is of type {type(root).__name__}, which is no array; "
                    "give an array, or a list or a dict of arrays"
                )
        elif kinds := _numbers_in(root):
            raise ArrayTypeError(
                f"{self._name} is a {root.kind.__name__} of numbers of type {kinds[0].__name__}; "
                "make an array of it with numpy.array"
            )

    def arrays_in(self, out: Any) -> list[Any]:
        """What `out` has in place of the arrays."""
        found: list[Any] = []
        self._match(self._root, out, [], found)
        return found

    def pass_through_to(self, out: Any) -> Any:
        """Gives `out`, which matches, the other leaves. What can't be changed is made anew."""
        return _with_leaves(self._root, out)

    def _build(self, node: Any, arrays: Iterator[Any], path: _Path) -> Any:
        if type(node) is not _Node:
            return next(arrays) if node is _ARRAY else node
        values = list(itertools.islice(arrays, len(node.keys))) if node.children is None else []
        for step, child in node.steps() if node.children else ():
            path.append(step)
            values.append(self._build(child, arrays, path))
            path.pop()
        try:
            return node.build(values)
        except (TypeError, ValueError, AttributeError, AssertionError) as error:
            raise ArrayTypeError(
                f"{show_path(self._name, path)}: a {node.kind.__name__} refuses the moved arrays "
                f"({error}); ask for its library's with using=, or give a dict"
            ) from error

    def _match(self, node: Any, out: Any, path: _Path, found: list[Any]) -> None:
        contents = _contents(out)
        if type(node) is not _Node:
            if node is _ARRAY and contents is None:
                return found.append(out)
            if node is not _ARRAY and not flatten(out, "out")[0]:
                return None
        elif contents is not None:
            children = dict(zip(contents.keys, contents.children, strict=True))
            if children.keys() == set(node.keys):
                for step, child in node.steps():
                    path.append(step)
                    self._match(child, children[step[0]], path, found)
                    path.pop()
                return None
        raise ArgumentError(
            f"{show_path('out', path)} {_difference(node, out, contents)}; give both the same "
            "structure"
        )


def flatten(tree: Any, name: str) -> tuple[list[Any], Structure]:
    """Its arrays, those that can't move among them, and all the rest."""
    if type(tree) in ARRAY_TYPES:
        return [tree], Structure(_ARRAY, name)
    arrays: list[Any] = []
    path: _Path = []
    try:
        return arrays, Structure(_take_apart(tree, arrays, path, set()), name)
    except RecursionError:
        raise ArgumentError(f"{show_path(name, path)} is nested too deeply; flatten it") from None
    except Error as error:
        error.args = (f"{show_path(name, path)}: {error}",)
        raise


def _contents(tree: Any) -> Contents | None:
    is_leaf = type(tree) in ARRAY_TYPES or type(tree) in _SCALARS
    return None if is_leaf else _containers.contents_of(tree)


def _take_apart(tree: Any, arrays: list[Any], path: _Path, within: set[int]) -> Any:
    if (contents := _contents(tree)) is None:
        if type(tree) in _SCALARS or not _arrays.is_array(tree):
            return tree
        arrays.append(tree)
        return _ARRAY
    children: list[Any] | None = None
    replaced: Sequence[int] = range(len(contents.keys))
    if ARRAY_TYPES.issuperset(map(type, contents.children)):
        arrays += contents.children
    elif id(tree) in within:
        raise ArgumentError(f"this {type(tree).__name__} contains itself; take that reference out")
    else:
        within.add(id(tree))
        children, count = [], len(arrays)
        for key, child in zip(contents.keys, contents.children, strict=True):
            path.append((key, contents.are_attributes))
            children.append(_take_apart(child, arrays, path, within))
            path.pop()
        within.remove(id(tree))
        replaced = [at for at in replaced if children[at] is not contents.children[at]]
        if len(arrays) == count and contents.unflatten is not None:
            return tree
    if (build := _builders.builder_of(tree, contents, replaced)) is None:
        return tree
    return _Node(type(tree), contents.keys, contents.are_attributes, children, build)


def _array_paths(node: Any, path: _Path) -> Iterator[_Path]:
    if node is _ARRAY:
        yield path
    for step, child in node.steps() if type(node) is _Node else ():
        yield from _array_paths(child, [*path, step])


def _numbers_in(node: Any) -> list[type] | None:
    """The types of its leaves, if it is nothing but lists and tuples of numbers."""
    if type(node) is not _Node:
        return [type(node)] if isinstance(node, numbers.Number) else None
    if not issubclass(node.kind, list | tuple):
        return None
    kinds: list[type] = []
    for child in [_ARRAY] * bool(node.keys) if node.children is None else node.children:
        if (found := _numbers_in(child)) is None:
            return None
        kinds += found
    return kinds


def _with_leaves(node: Any, out: Any) -> Any:
    if type(node) is not _Node:
        is_equal = type(node) is type(out) and type(node) in _SCALARS and repr(node) == repr(out)
        return out if node is _ARRAY or is_equal else node
    if node.children is None:
        return out
    contents, sources = _contents(out), dict(zip(node.keys, node.children, strict=True))
    assert contents is not None
    changes = {}
    for at, (key, child) in enumerate(zip(contents.keys, contents.children, strict=True)):
        if (new := _with_leaves(sources[key], child)) is not child:
            changes[at] = new
    return _builders.updated(out, contents, changes) if changes else out


def _difference(node: Any, out: Any, contents: Contents | None) -> str:
    if type(node) is _Node and contents and not isinstance(node.keys, range):
        has, wanted = set(contents.keys), set(node.keys)
        extra = [key for key in contents.keys if key not in wanted]
        missing = [key for key in node.keys if key not in has]
        parts = [("has the further", extra), ("lacks its source's", missing)]
        return " and ".join(f"{verb} keys {_brief.repr(keys)}" for verb, keys in parts if keys)
    kind = type(out).__name__
    given = f"one {kind}" if contents is None else f"a {kind} of {len(contents.keys)}"
    if type(node) is _Node:
        return f"is {given} but its source is a {node.kind.__name__} of {len(node.keys)}"
    return f"is {given} but its source is one {'array' if node is _ARRAY else type(node).__name__}"


def show_path(name: str, path: _Path) -> str:
    if len(path) > 2 * _MOST_SHOWN:
        return f"{show_path(name, path[:_MOST_SHOWN])}{show_path('...', path[-_MOST_SHOWN:])}"
    steps = (f".{key}" if is_attribute else f"[{_brief.repr(key)}]" for key, is_attribute in path)
    return name + "".join(steps)
