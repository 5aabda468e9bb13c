"""Where the chunks of `map_chunks` and `reduce_chunks` lie."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from gpuferry._errors import ArgumentError, whole_number

Shape = tuple[int, ...]
Index = tuple[slice, ...]

# A float stands for a fraction with at most this denominator. No scale is larger either.
_LARGEST_FACTOR = 1 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChunkInfo:
    """Where a chunk lies. Each index has a slice for every axis of the first array.

    Attributes:
        index: The chunk's number, from 0.
        region: Its own part of the array, so `array[info.region]`.
        region_with_halo: The part of the array that the function got.
        inner: Its own part of what the function got, so `chunk[info.inner]`.
    """

    index: int
    region: Index
    region_with_halo: Index
    inner: Index


class Cut(NamedTuple):
    """An axis along which the arrays are cut."""

    # As the user gave it. A negative one counts from each array's own end.
    axis: int
    extent: int
    halo: int
    chunk: int | None
    scale: Fraction

    def result_extents(self, extent: int) -> range:
        """Those that a result can have, as a last bin may be dropped or kept."""
        whole, rest = divmod(extent * self.scale.numerator, self.scale.denominator)
        return range(whole, whole + 1 + (rest > 0))


class Span(NamedTuple):
    """A chunk along one axis."""

    cut: Cut
    own: range
    with_halo: range

    def scaled(self, index: int) -> int:
        return index * self.cut.scale.numerator // self.cut.scale.denominator

    def result_extents(self) -> range:
        """Those that its result can have, with the halo."""
        return self.cut.result_extents(len(self.with_halo))

    def in_result(self, extent: int) -> range:
        """Its own part of a whole result of this extent."""
        is_last = self.own.stop == self.cut.extent
        return range(self.scaled(self.own.start), extent if is_last else self.scaled(self.own.stop))


Tile = list[Span]


class Grid:
    """The tiles in row-major order. Those of the first axis begin at `start`."""

    def __init__(self, cuts: list[Cut], extents: Sequence[int], start: int = 0) -> None:
        self._cuts, self._starts = cuts, list[range]()
        for cut, extent in zip(cuts, extents, strict=True):
            # A remainder that is too short for a bin goes to the tile before it.
            end = max(cut.extent - cut.scale.denominator + 1, start + 1)
            self._starts.append(range(start, end, extent))
            start = 0
        self.count = math.prod(map(len, self._starts))

    def tile(self, index: int) -> Tile:
        spans = []
        for cut, starts in zip(self._cuts[::-1], self._starts[::-1], strict=True):
            index, at = divmod(index, len(starts))
            own = range(starts[at], starts[at + 1] if at + 1 < len(starts) else cut.extent)
            with_halo = range(max(own.start - cut.halo, 0), min(own.stop + cut.halo, cut.extent))
            spans.append(Span(cut, own, with_halo))
        return spans[::-1]

    def reach(self) -> int:
        """How many tiles later one may still have a part of an earlier one in its halo."""
        reach = 0
        for cut, starts in zip(self._cuts, self._starts, strict=True):
            reach = reach * len(starts) + min(-(-cut.halo // starts.step), len(starts) - 1)
        return reach


def index_of(rank: int, tile: Tile, parts: Iterable[range]) -> Index:
    """Picks these parts along the tile's axes, and all of the other axes."""
    index = [slice(None)] * rank
    for span, part in zip(tile, parts, strict=True):
        index[span.cut.axis] = slice(part.start, part.stop)
    return tuple(index)


def shape_of(shape: Shape, index: Index) -> Shape:
    return tuple(len(range(extent)[part]) for extent, part in zip(shape, index, strict=True))


def info_of(number: int, shape: Shape, tile: Tile) -> ChunkInfo:
    def index(parts: Iterable[range]) -> Index:
        pairs = zip(index_of(len(shape), tile, parts), shape, strict=True)
        return tuple(slice(0, extent) if part.stop is None else part for part, extent in pairs)

    before = [span.own.start - span.with_halo.start for span in tile]
    return ChunkInfo(
        index=number,
        region=index(span.own for span in tile),
        region_with_halo=index(span.with_halo for span in tile),
        inner=index(range(at, at + len(span.own)) for at, span in zip(before, tile, strict=True)),
    )


def extents_in(shape: Shape, axes: Sequence[int]) -> list[int] | None:
    """None if it lacks one of the axes, or two of them are the same."""
    rank = len(shape)
    found = {axis % rank for axis in axes if -rank <= axis < rank}
    return [shape[axis] for axis in axes] if len(found) == len(axes) else None


def cuts_of(
    inputs: list[Shape], outs: list[Shape], axis: Any, halo: Any, chunk: Any, scale: Any
) -> list[Cut]:
    """Checks the arguments, and the shapes against them."""
    axes = [whole_number("axis", each, -64, 63) for each in (axis if _is_list(axis) else [axis])]
    extents = extents_in(inputs[0], axes)
    if not axes or extents is None or any(extents_in(each, axes) != extents for each in inputs):
        raise _unequal(inputs + outs, axes, "")
    columns = {"halo": halo, "chunk": chunk, "scale": scale}
    values = [_for_each_axis(name, value, len(axes)) for name, value in columns.items()]
    cuts = list(map(_cut, axes, extents, *values))
    for shape in outs:
        own = extents_in(shape, axes) or [-1] * len(cuts)
        if any(own[at] not in cut.result_extents(cut.extent) for at, cut in enumerate(cuts)):
            raise _unequal(inputs + outs, axes, ", or say by scale= how much larger out is")
    return cuts


def _cut(axis: int, extent: int, halo: Any, chunk: Any, scale: Any) -> Cut:
    sizes = {"halo": whole_number("halo", halo, 0)}
    if chunk is not None:
        sizes["chunk"] = whole_number("chunk", chunk, 1)
    factor = _fraction(scale)
    for name, size in sizes.items():
        if size % factor.denominator and size < extent:
            raise ArgumentError(
                f"{name} is {size}, which would split a bin; with a scale of {factor}, give a "
                f"multiple of {factor.denominator}"
            )
    return Cut(axis, extent, sizes["halo"], sizes.get("chunk"), factor)


def _fraction(scale: Any) -> Fraction:
    is_number = isinstance(scale, numbers.Real) and not isinstance(scale, bool)
    if is_number and 1 / _LARGEST_FACTOR <= scale <= _LARGEST_FACTOR:
        # A small denominator is tried first, so that a float32 is understood too.
        for largest in 1000, _LARGEST_FACTOR:
            fraction = Fraction(float(scale)).limit_denominator(largest)
            if math.isclose(fraction, scale, rel_tol=1e-7):
                return fraction
    raise ArgumentError(
        f"scale is {scale!r}; give the results' extent as a multiple of the inputs', such as 2 or "
        f"1/3, and at most {_LARGEST_FACTOR} times as large or small"
    )


def _is_list(value: Any) -> bool:
    return isinstance(value, tuple | list | range) or (
        isinstance(value, np.ndarray) and value.ndim > 0
    )


def _for_each_axis(name: str, value: Any, count: int) -> list[Any]:
    if not _is_list(value):
        return [value] * count
    if len(value) != count:
        raise ArgumentError(
            f"{name} has {len(value)} values, and axis has {count}; give one for each, or one "
            "for all"
        )
    return list(value)


def _unequal(shapes: list[Shape], axes: list[int], remedy: str) -> ArgumentError:
    wanted = f"an equal axis {axes[0]}" if len(axes) == 1 else f"the distinct axes {axes}, equal"
    return ArgumentError(
        f"the arrays have shapes {', '.join(map(str, shapes))}; give all {wanted}{remedy}"
    )


def check_axes_stay(inputs: list[Shape], result: Sequence[int], tile: Tile) -> None:
    """Refuses a tile's result that may have gained or lost an axis before one that is cut.

    Another of its axes may happen to be as long as the tile, and would be taken for that one.
    """
    rank = len(inputs[0])
    # Further axes may be those of another input.
    if len(result) > rank and any(_is_like(shape, result, tile) for shape in inputs):
        return
    taken = {span.cut.axis + len(result) * (span.cut.axis < 0) for span in tile}
    for span in tile:
        axis, moved = span.cut.axis, span.cut.axis + len(result) - rank
        # The first release cut only axis 0, and took any result that was long enough there.
        may_move = axis > 0 and len(span.own) < span.cut.extent
        if (
            may_move
            and moved >= 0
            and moved not in taken
            and result[moved] in span.result_extents()
        ):
            raise ArgumentError(
                f"fn got {rank} axes and returned shape {tuple(result)}, so axis {axis} may have "
                f"moved; if so, count it from the end, as {axis - rank}, and if not, pass out or "
                "choose another chunk"
            )


def _is_like(shape: Shape, result: Sequence[int], tile: Tile) -> bool:
    """Whether a tile's result has an input's shape on the axes that are not cut."""
    cut = {span.cut.axis % len(shape) for span in tile}
    return len(result) == len(shape) and all(
        axis in cut or result[axis] == extent for axis, extent in enumerate(shape)
    )
