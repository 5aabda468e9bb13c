"""`keep_shared` and `order`: which arrays are copied, and with their axes in which order.

A copy delivers row-major order. To keep another, it gets the array with its axes sorted by their
strides, and its result is turned back.
"""

from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import numpy as np

from gpuferry import _native
from gpuferry._arrays import Described
from gpuferry._errors import ArgumentError

Order = Literal["C", "K"]
Axes = tuple[int, ...]
_A = TypeVar("_A", bound=Described)


def check(keep_shared: Any, order: Any) -> None:
    if not isinstance(keep_shared, bool | np.bool_):
        raise ArgumentError(f"keep_shared is {keep_shared!r}; give True or False")
    if not isinstance(order, str) or order not in ("C", "K"):
        raise ArgumentError(f'order is {order!r}; give "C" for row-major, or "K" to keep each one')


def transposed(array: Any, axes: Axes) -> Any:
    is_ours = isinstance(array, _native.DeviceArray | _native.View)
    return _native.transposed(array, axes) if is_ours else array.transpose(axes)


class Arrangement:
    """That of one call's arrays, each of which is known by its position among the leaves."""

    def __init__(self, keep_shared: bool, order: Order) -> None:
        self._keep_shared, self._keeps_order = keep_shared, order == "K"
        self.is_plain = not (self._keep_shared or self._keeps_order)
        # For an array that is not copied, the one whose result it shares.
        self._twins: dict[int, int] = {}
        self._axes_back: dict[int, Axes] = {}

    def apply(self, leaves: list[Any], arrays: Iterable[tuple[int, _A]]) -> dict[int, _A]:
        """The arrays to copy, by position."""
        chosen: dict[int, _A] = {}
        firsts: dict[object, int] = {}
        for position, array in arrays:
            if self._keep_shared:
                first = firsts.setdefault(id(leaves[position]), position)
                if first == position and array.nbytes:
                    first = firsts.setdefault(identity(array), position)
                if first != position:
                    self._twins[position] = self._twins.get(first, first)
                    continue
            if self._keeps_order and (axes := memory_order(array)):
                array = transposed(array, axes)
                self._axes_back[position] = inverse(axes)
            chosen[position] = array
        return chosen

    def restore(self, results: list[Any], transpose: Callable[[Any, Axes], Any]) -> list[Any]:
        """A result for each leaf, from those of the chosen arrays in the leaves' order."""
        if self.is_plain:
            return results
        whole, copied = [], iter(results)
        for position in range(len(results) + len(self._twins)):
            result = None if position in self._twins else next(copied)
            axes = self._axes_back.get(position)
            whole.append(result if axes is None else transpose(result, axes))
        return [whole[self._twins.get(position, position)] for position in range(len(whole))]


def identity(array: Described) -> object:
    """It is equal for tied weights, which are different objects with the same elements."""
    address, strides = _native.place_of(array)
    steps = [step for step, size in zip(strides, array.shape, strict=True) if size > 1]
    return address, array.dtype, array.shape, *steps


def memory_order(array: Described) -> Axes | None:
    """Its axes from the outermost in memory to the innermost. None for row-major order."""
    return _by_stride(array.shape, _native.place_of(array)[1]) if len(array.shape) > 1 else None


def inverse(axes: Axes) -> Axes:
    return tuple(map(axes.index, range(len(axes))))


def _by_stride(shape: tuple[int, ...], strides: tuple[int, ...]) -> Axes | None:
    if any(
        size == 0 or (size > 1 and step == 0) for size, step in zip(shape, strides, strict=True)
    ):
        return None
    # PyTorch tells channels-last from the strides of single channels too.
    axes = sorted(range(len(shape)), key=lambda axis: (-abs(strides[axis]), shape[axis] == 1))
    return None if axes == sorted(axes) else tuple(axes)
