"""Which host arrays share memory, through two mappings of one file too."""

import bisect
import collections
import math
import types
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuferry import _native
from gpuferry._arrays import Host

# NumPy's exact test gives up after this much work, and then says that they may share.
_MOST_WORK = 10_000
# A smaller array is copied in less time than it takes to read the process's mappings.
_LEAST_LOOKED_UP = 4 << 20
# Where a file's first byte is imagined, so that it lies at no null address.
_FILE_START = 1 << 12


class Overlap(NamedTuple):
    # Among the arrays that are read and then those that are written. The second is written.
    first: int
    second: int
    # Whether each element of one is the same element of the other.
    is_exact: bool


def sharing(read: list[Host], written: list[Host]) -> list[Overlap]:
    """The pairs that may share memory, of which at least one is written."""
    arrays, count = [*read, *written], len(read)
    found = []
    for members in _by_backing(arrays, count).values():
        for first, second in _candidates(members, count):
            one, other = members[first], members[second]
            if np.may_share_memory(one, other, max_work=_MOST_WORK):  # type: ignore[arg-type]
                found.append(Overlap(first, second, _place(one) == _place(other)))
    return found


def unshared(source: Host, out: Host) -> Host:
    """`source`, or a copy of it if writing `out` may change it."""
    is_small = source.nbytes < _LEAST_LOOKED_UP
    is_unknown = is_small and _may_be_mapped(source) and _may_be_mapped(out)
    return source.copy() if is_unknown or sharing([source], [out]) else source


def _place(array: Host) -> tuple[object, ...]:
    return _native.place_of(array), array.shape, array.itemsize


def _by_backing(arrays: list[Host], count: int) -> dict[object, dict[int, Host]]:
    """The arrays at their addresses, and those of each file at their offsets. None is ever read."""
    filled = {at: array for at, array in enumerate(arrays) if array.size}
    groups: dict[object, dict[int, Host]] = collections.defaultdict(dict, {None: filled})
    mapped = [at for at, array in filled.items() if _may_be_mapped(array)]
    if len(mapped) < 2 or mapped[-1] < count:
        return groups
    mappings = _file_mappings()
    for at in mapped:
        address = _native.place_of(arrays[at])[0]
        index = bisect.bisect(mappings, address, key=lambda each: each.start) - 1
        # What is written to a private mapping never reaches the file.
        if index >= 0 and address < (own := mappings[index]).end and (own.is_shared or at < count):
            data = (_FILE_START + own.offset + address - own.start, True)
            shape, strides, kind = arrays[at].shape, arrays[at].strides, f"|V{arrays[at].itemsize}"
            interface = {"data": data, "shape": shape, "strides": strides, "typestr": kind}
            groups[own.file][at] = np.asarray(types.SimpleNamespace(__array_interface__=interface))
    return groups


def _may_be_mapped(array: Host) -> bool:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return not (array.flags.owndata or isinstance(array.base, _native.PinnedMemory | bytes))


class _Mapping(NamedTuple):
    start: int
    end: int
    is_shared: bool
    offset: int
    file: object


def _file_mappings() -> list[_Mapping]:
    """Only the kernel knows them all, whatever made them and whatever views lie in between."""
    mappings = []
    with open("/proc/self/maps", "rb") as lines:
        for line in lines:
            span, rights, offset, disk, inode = line.split()[:5]
            if inode != b"0" or b"/SYSV" in line:
                start, end = (int(each, 16) for each in span.split(b"-"))
                mappings.append(
                    _Mapping(start, end, b"s" in rights, int(offset, 16), (disk, inode))
                )
    return mappings


def _candidates(members: dict[int, Host], count: int) -> Iterator[tuple[int, int]]:
    """The pairs whose bounds meet, without a look at all the others."""
    spans = sorted((*_bounds(array, 0), at) for at, array in members.items())
    cluster: list[int] = []
    reach = 0
    for start, end, at in [*spans, (math.inf, 0, -1)]:
        if start >= reach:
            if len(cluster) > 1 and max(cluster) >= count:
                yield from _meeting(_within_rows({each: members[each] for each in cluster}), count)
            cluster = []
        cluster.append(at)
        reach = max(reach, end)


def _within_rows(cluster: dict[int, Host]) -> list[tuple[int, int, int]]:
    """Their bounds. The columns of a table all meet, so theirs are taken within one row."""
    pitches = {abs(array.strides[0]) if array.ndim else 0 for array in cluster.values()}
    pitch, spans = pitches.pop(), []
    rows = [(*_bounds(array, 1), at) for at, array in cluster.items()]
    if pitches or any(end - start >= pitch for start, end, _ in rows):
        return [(*_bounds(array, 0), at) for at, array in cluster.items()]
    for start, end, at in rows:
        first, last = start % pitch, start % pitch + end - start
        spans += [(first, last, at), (first - pitch, last - pitch, at)][: 1 + (last > pitch)]
    return spans


def _meeting(spans: list[tuple[int, int, int]], count: int) -> set[tuple[int, int]]:
    pairs: set[tuple[int, int]] = set()
    read: list[tuple[int, int]] = []
    written: list[tuple[int, int]] = []
    for start, end, at in sorted(spans):
        for others in (written, read) if at >= count else (written,):
            others[:] = [each for each in others if each[0] > start]
            pairs.update((min(at, other), max(at, other)) for _, other in others)
        (written if at >= count else read).append((end, at))
    return pairs


def _bounds(array: Host, first_axis: int) -> tuple[int, int]:
    address, strides = _native.place_of(array)
    start, end = address, address + array.itemsize
    for size, step in zip(array.shape[first_axis:], strides[first_axis:], strict=True):
        start, end = start + min(0, (size - 1) * step), end + max(0, (size - 1) * step)
    return start, end
