"""Reads and writes h5py's datasets through pinned memory that is reused.

h5py makes one call at a time, so its thread sets the rate. New arrays would cost it page faults.
"""

import math
import sys
from typing import Any

from gpuferry import _pinned
from gpuferry._arrays import Host
from gpuferry._device import Device
from gpuferry._dtypes import Dtype
from gpuferry._errors import OutOfMemoryError
from gpuferry._grid import Index, Shape, shape_of


class PinnedParts:
    """For one run, which stops asking for pinned memory once that has been refused."""

    def __init__(self, device: Device) -> None:
        self._device, self._was_refused = device, False

    def take(self, store: Any, shape: Shape, dtype: Dtype, zeroed: bool) -> Host | None:
        """None where a new, pageable array has to serve."""
        # Another store, or a subclass, could slice in its own way, or keep the values it is given.
        if type(store) is not getattr(sys.modules.get("h5py"), "Dataset", None):
            return None
        size = math.prod(shape) * dtype.itemsize
        if self._was_refused or size < _pinned.LEAST_PINNED_RESULT:
            return None
        try:
            return _pinned.pinned_array(self._device, shape, dtype, zeroed=zeroed, shared=False)
        except OutOfMemoryError:
            self._was_refused = True
            return None


def read_into(dataset: Any, index: Index, zeros: Host) -> bool:
    """Whether `zeros` now holds what slicing gives. HDF5 may skip what was never written."""
    # If the dataset has shrunk, h5py raises this, or else repeats the one row that is left.
    try:
        dataset.read_direct(zeros, index)
    except TypeError:
        return False
    return shape_of(dataset.shape, index) == zeros.shape
