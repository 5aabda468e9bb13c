"""The arrays of `map_chunks` and `reduce_chunks`: their checks, and the tiles that suit them."""

import math
from collections.abc import Sequence
from typing import Any

from gpuferry import _arrays, _dtypes, _grid, _native, _overlap, _stores
from gpuferry._arrays import Host
from gpuferry._device import Device
from gpuferry._errors import ArgumentError, whole_number
from gpuferry._grid import Cut, Grid
from gpuferry._stores import Store

Operand = Host | Store


class Operands:
    def __init__(
        self, arrays: Sequence[Any], outs: Sequence[Any], budget: Any, **cutting: Any
    ) -> None:
        """`cutting` has the other arguments of `cuts_of`."""
        if not arrays:
            raise ArgumentError("there are no arrays; give at least one after fn")
        self._budget = None if budget is None else whole_number("device_budget", budget, 1)
        self.inputs = [
            _stores.host_array_or_store(array, f"array {at}", False)
            for at, array in enumerate(arrays)
        ]
        self.outs = [_stores.host_array_or_store(out, "out", True) for out in outs]
        shapes = [[each.shape for each in side] for side in (self.inputs, self.outs)]
        self.cuts = _grid.cuts_of(*shapes, **cutting)
        for each in self.inputs + self.outs:
            _dtypes.native(each.dtype)
        self.has_halo = any(cut.halo for cut in self.cuts)
        self.has_stores = any(isinstance(each, Store) for each in self.inputs + self.outs)
        self._keep_arrays_apart()
        self._is_store_in_place = self._find_store_in_place()

    def plan(self, device: Device, cuts: list[Cut], outs: list[Operand]) -> _native.Tiles:
        axes = [
            (
                *cut[1:4],
                (cut.scale.numerator, cut.scale.denominator),
                abs(self.inputs[0].strides[cut.axis]),
                self._store_chunks(cut),
            )
            for cut in cuts
        ]
        cell_bytes = [[self.cell_bytes(each) for each in side] for side in (self.inputs, outs)]
        arguments = device, axes, cell_bytes, self.has_stores, self._budget
        return device._allocate(_native.Tiles, *arguments)

    def check_order(self, grid: Grid) -> None:
        """Refuses tiles that would read what others have overwritten."""
        if self._is_store_in_place and grid.reach() > _stores.TILES_READ_AHEAD:
            raise ArgumentError(
                "out is also an input, and a later chunk's halo would read results; write to "
                "another array, or cut along one axis into chunks no shorter than the halo"
            )

    def cell_bytes(self, array: Operand) -> int:
        """Its size for one index along all axes that are cut."""
        shape = list(array.shape)
        for cut in self.cuts:
            shape[cut.axis] = 1
        return math.prod(shape) * array.dtype.itemsize

    def _store_chunks(self, cut: Cut) -> list[int]:
        """In the inputs' indices. Those of `out` come first, since a partial write also reads."""
        written, read = (
            [each.chunks[cut.axis] for each in side if isinstance(each, Store) and each.chunks]
            for side in (self.outs, self.inputs)
        )
        return [(chunk / cut.scale).numerator for chunk in written] + read

    def _keep_arrays_apart(self) -> None:
        """Copies an input in memory if a result could overwrite it before it is read."""
        read = {at: each for at, each in enumerate(self.inputs) if not isinstance(each, Store)}
        written = {at: each for at, each in enumerate(self.outs) if not isinstance(each, Store)}
        for each in written.values():
            _arrays.check_writable(each, "out")
        positions, at_risk = [*read, *written], set()
        overlaps = _overlap.sharing([*read.values()], [*written.values()]) if written else []
        for first, second, is_exact in overlaps:
            if first >= len(read):
                raise _shared_out(positions[second])
            if self.has_halo or not is_exact or self._is_scaled():
                at_risk.add(positions[first])
        for position in at_risk:
            self.inputs[position] = read[position].copy()

    def _find_store_in_place(self) -> bool:
        written = {at: each for at, each in enumerate(self.outs) if isinstance(each, Store)}
        for position, out in written.items():
            if any(out.is_same_as(other) for at, other in written.items() if at < position):
                raise _shared_out(position)
        read = [each for each in self.inputs if isinstance(each, Store)]
        return any(out.is_same_as(each) for out in written.values() for each in read)

    def _is_scaled(self) -> bool:
        return any(cut.scale != 1 for cut in self.cuts)


def _shared_out(position: int) -> ArgumentError:
    return ArgumentError(f"out[{position}] shares memory with an earlier one; keep them apart")
