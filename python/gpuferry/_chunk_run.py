"""Takes the tiles of `map_chunks` and `reduce_chunks` through the user's function."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuferry import _arrays, _dtypes, _grid, _native, _pinned
from gpuferry._arrays import Described, Host
from gpuferry._chunk_operands import Operand, Operands
from gpuferry._errors import ArgumentError, ArrayTypeError, DeviceError
from gpuferry._grid import Grid, Index, Tile
from gpuferry._hdf5 import PinnedParts
from gpuferry._library import Library
from gpuferry._native import View
from gpuferry._stores import Store, StoreThread

# Without `out`, the first chunk shows the results' types, so nothing overlaps it. By default it is
# this short, if the arrays are in memory and cut along one axis.
_FIRST_CHUNK_BYTES = 2 << 20


class Run:
    def __init__(
        self,
        fn: Callable[..., Any],
        with_info: bool,
        operands: Operands,
        library: Library,
        level: int | None,
        stores: StoreThread,
        count_done: Callable[[int], object],
    ) -> None:
        self._fn, self._with_info, self._operands = fn, with_info, operands
        self._library, self._stream, self._level = library, library.stream(), level
        self._stores, self._count_done = stores, count_done
        self._pinned_parts, self._calls = PinnedParts(library.device), 0
        # For each new result, its extents along the axes that are cut. None with `out`.
        self._new_extents: list[list[int]] | None = None

    def into_out(self) -> None:
        operands = self._operands
        if all(cut.extent for cut in operands.cuts):
            tiles = operands.plan(self._library.device, operands.cuts, operands.outs)
            grid = Grid(operands.cuts, tiles.extents)
            operands.check_order(grid)
            self._run(tiles, grid, 0, operands.outs)

    def into_new(self) -> Host | tuple[Host, ...]:
        operands, device, cuts = self._operands, self._library.device, self._operands.cuts
        # Until they are known, the results count as being like the inputs.
        extents = operands.plan(device, cuts, operands.inputs).extents
        is_short = len(cuts) == 1 and cuts[0].chunk is None and not operands.has_stores
        if is_short:
            rows = _FIRST_CHUNK_BYTES // max(sum(map(operands.cell_bytes, operands.inputs)), 1)
            step = cuts[0].scale.denominator
            extents = [min(extents[0], max(rows // step, 1) * step)]
        grid = Grid(cuts, extents)
        try:
            results, is_tuple = self._run_first(grid)
        except BaseException:
            with contextlib.suppress(DeviceError):
                self._stream.synchronize()
            raise
        if grid.count > 1 and is_short:
            tiles = operands.plan(device, cuts, results)
            self._run(tiles, Grid(cuts, tiles.extents, extents[0]), 0, results)
        elif grid.count > 1:
            fixed = [cut._replace(chunk=extent) for cut, extent in zip(cuts, extents, strict=True)]
            self._run(operands.plan(device, fixed, results), grid, 1, results)
        whole = list(map(self._without_unused_bins, results, self._new_extents or ()))
        return tuple(whole) if is_tuple else whole[0]

    def for_each(self, take: Callable[[Any], None]) -> None:
        """Gives `take` what the function returns for each tile."""
        operands = self._operands
        tiles = operands.plan(self._library.device, operands.cuts, [])
        self._run(tiles, Grid(operands.cuts, tiles.extents), 0, [], take)

    def _run_first(self, grid: Grid) -> tuple[list[Any], bool]:
        """Works on the first tile, and makes whole results of the kind that the function gave."""
        tile, device = grid.tile(0), self._library.device
        # It carries this tile's copies, which no pipeline does.
        urgent = None if self._level == 0 else _native.Stream(device, self._level)
        chunks = self._library.upload(list(self._read(grid, 0)), urgent)
        returned = self._stream._run(lambda: self._call(chunks, tile))
        extents = [span.cut.result_extents(span.cut.extent)[-1] for span in tile]
        results, self._new_extents = [], []
        for position, array in enumerate(as_sequence(returned)):
            whole = self._in_order(array, tile)
            shape = list(whole.shape)
            for span, extent in zip(tile, extents, strict=True):
                shape[span.cut.axis] = extent
            results.append(_pinned.new_result(device, tuple(shape), _dtypes.native(whole.dtype)))
            self._new_extents.append(list(extents))
            place = results[-1][_result_index(results[-1], tile)]
            source, target = self._own_parts(whole, place, tile, position)
            if isinstance(source, np.ndarray):
                np.copyto(target, source)
            else:
                if urgent:
                    urgent.wait_event(self._stream.record())
                _native.copy(urgent or self._stream, source, target)
        self._count_done(self._input_bytes(tile))
        return results, isinstance(returned, tuple | list)

    def _run(
        self,
        tiles: _native.Tiles,
        grid: Grid,
        skipped: int,
        outs: Sequence[Operand],
        take: Callable[[Any], None] | None = None,
    ) -> None:
        # By tile: its place, its inputs and outputs, and the outputs that have yet to be assigned.
        active: dict[int, tuple[Tile, list[Host], list[Host], list[tuple[Any, Index, Host]]]] = {}
        # Results stay referenced until the copies from them have ended.
        recent: collections.deque[object] = collections.deque(maxlen=tiles.depth)

        def load(number: int) -> list[list[Host]]:
            tile, inputs = grid.tile(skipped + number), self._read(grid, skipped + number)
            outputs, writes = [], []
            for out in outs:
                index = _result_index(out, tile)
                if not isinstance(out, Store) and _native.fits_pipeline(out[index]):
                    outputs.append(out[index])
                else:
                    target = out.array if isinstance(out, Store) else out
                    shape = _grid.shape_of(out.shape, index)
                    part = self._pinned_parts.take(target, shape, out.dtype, zeroed=False)
                    outputs.append(np.empty(shape, out.dtype) if part is None else part)
                    writes.append((target, index, outputs[-1]))
            active[number] = tile, inputs, outputs, writes
            return [inputs, outputs]

        def compute(number: int, addresses: list[int]) -> None:
            tile, inputs, outputs, _ = active[number]
            packed = list(map(_packed, inputs + outputs, addresses))
            returned = self._call(self._copy_inputs(packed[: len(inputs)]), tile)
            if take is not None:
                take(returned)
            else:
                recent.append(self._pass_on(as_sequence(returned), packed[len(inputs) :], tile))

        def deliver(number: int) -> None:
            tile, _, _, writes = active.pop(number)
            for write in writes:
                self._stores.write(*write)
            self._count_done(self._input_bytes(tile))

        tiles.run(self._stream, grid.count - skipped, self._level, (load, compute, deliver))

    def _copy_inputs(self, inputs: list[View]) -> list[Any]:
        """Copies them out of the pipeline's memory, in the order of our stream."""
        current = self._library.stream()
        if current.handle == self._stream.handle:
            return self._library.copies(inputs)
        # `fn` has left another stream current, so the library copies on that one.
        current.wait_event(self._stream.record())
        copies = self._library.copies(inputs)
        self._stream.wait_event(current.record())
        return copies

    def _read(self, grid: Grid, number: int) -> list[Host]:
        if self._operands.has_stores:
            return self._stores.read(number, grid.count, lambda later: self._reader(grid, later))
        return self._reader(grid, number)()

    def _reader(self, grid: Grid, number: int) -> Callable[[], list[Host]]:
        operands, tile, readers = self._operands, grid.tile(number), []
        must_own = operands.has_halo and bool(operands.outs)
        for array in operands.inputs:
            index = _grid.index_of(len(array.shape), tile, (span.with_halo for span in tile))
            if isinstance(array, Store):
                readers.append(array.reader(index, must_own, self._pinned_parts))
            else:
                readers.append(functools.partial(array.__getitem__, index))
        return lambda: [_fitting_pipeline(read()) for read in readers]

    def _call(self, chunks: list[Any], tile: Tile) -> Any:
        shape, number = self._operands.inputs[0].shape, self._calls
        self._calls += 1
        keywords = {"info": _grid.info_of(number, shape, tile)} if self._with_info else {}
        try:
            return self._fn(*chunks, **keywords)
        except (TypeError, AttributeError) as error:
            if "DeviceArray" in str(error):
                error.add_note('Pass using="torch", "cupy" or "jax" to compute on chunks.')
            raise

    def _pass_on(self, returned: Sequence[Any], places: list[View], tile: Tile) -> list[Described]:
        """Copies the results into their places on the device, and gives what those copies read."""
        if len(returned) != len(places):
            raise ArgumentError(
                f"fn returned {len(returned)} arrays where {len(places)} are due; "
                "return one for each of out, and as many for every chunk"
            )
        sources = []
        for position, (array, place) in enumerate(zip(returned, places, strict=True)):
            source, target = self._own_parts(self._in_order(array, tile), place, tile, position)
            _arrays.check_fit(source, target, "a chunk of out, or of the result so far,")
            if isinstance(source, View) and self._library.keeps_order(array):
                _native.queue_copy(self._stream, source, target)
            else:
                _native.copy(self._stream, source, target)
            sources.append(source)
        return sources

    def _in_order(self, array: Any, tile: Tile) -> Described:
        """A result, ready in the order of our stream."""
        if array is None:
            raise ArrayTypeError("fn's result is a NoneType; end fn with a return statement")
        device = self._library.device
        source: Described | None = _arrays.on_host(array)
        if source is None:
            if (holder := _arrays.device_of(array, "fn's result", device)) is not device:
                raise ArrayTypeError(f"fn's result is on {holder}; return it on {device}")
            source, _ = _arrays.in_order(array, device, self._stream)
        # The shape of `out` leaves no doubt.
        if self._calls == 1 and not self._operands.outs:
            shapes = [each.shape for each in self._operands.inputs]
            _grid.check_axes_stay(shapes, source.shape, tile)
        extents = _grid.extents_in(source.shape, [span.cut.axis for span in tile])
        for span, extent in zip(tile, extents or [-1] * len(tile), strict=True):
            if extent not in (due := span.result_extents()):
                raise ArgumentError(
                    f"fn got {len(span.with_halo)} rows along axis {span.cut.axis} and returned "
                    f"shape {source.shape}; return {due[0]}, those of the halo included, or say by "
                    "scale= how the sizes relate"
                )
        return source

    def _own_parts(self, source: Described, place: Any, tile: Tile, position: int) -> list[Any]:
        """A result without its halo, and as much of its place as that fills."""
        parts = []
        for at, span in enumerate(tile):
            start = span.scaled(span.own.start - span.with_halo.start)
            due = place.shape[span.cut.axis]
            parts.append(range(start, min(start + due, source.shape[span.cut.axis])))
            if len(parts[-1]) < due and self._new_extents is None:
                raise ArgumentError(
                    f"out has room for a last, partial bin along axis {span.cut.axis}, which fn "
                    "drops; make out one shorter"
                )
            if len(parts[-1]) < due and self._new_extents is not None:
                self._new_extents[position][at] = span.scaled(span.own.start) + len(parts[-1])
        return [_part_of(source, tile, parts), _part_of(place, tile, map(range, map(len, parts)))]

    def _without_unused_bins(self, result: Host, extents: list[int]) -> Host:
        index = [slice(None)] * result.ndim
        for cut, extent in zip(self._operands.cuts, extents, strict=True):
            index[cut.axis] = slice(extent)
        used = result[tuple(index)]
        return result if used.shape == result.shape else used

    def _input_bytes(self, tile: Tile) -> int:
        cell_bytes = sum(map(self._operands.cell_bytes, self._operands.inputs))
        return cell_bytes * math.prod(len(span.own) for span in tile)


def as_sequence(arrays: Any) -> Sequence[Any]:
    return arrays if isinstance(arrays, tuple | list) else [arrays]


def _fitting_pipeline(part: Host) -> Host:
    return part if _native.fits_pipeline(part) else part.copy()


def _packed(like: Host, address: int) -> View:
    return View(None, address, like.shape, None, _dtypes.native(like.dtype))


def _result_index(result: Operand, tile: Tile) -> Index:
    parts = (span.in_result(result.shape[span.cut.axis]) for span in tile)
    return _grid.index_of(len(result.shape), tile, parts)


def _part_of(array: Described, tile: Tile, parts: Any) -> Host | View:
    index = _grid.index_of(len(array.shape), tile, parts)
    if isinstance(array, np.ndarray):
        return array[index]
    address, strides = _native.place_of(array)
    address += sum((part.start or 0) * stride for part, stride in zip(index, strides, strict=True))
    return View(array, address, _grid.shape_of(array.shape, index), strides, array.dtype)
