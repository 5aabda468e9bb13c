"""Reads and writes h5py's datasets through pinned memory that is reused.

h5py makes one call at a time, so its thread sets the rate. New arrays would cost it page faults.
"""

import math
import sys
from typing import Any

import numpy as np

from gpuferry import _native, _pinned
from gpuferry._arrays import Host
from gpuferry._device import Device
from gpuferry._dtypes import Dtype
from gpuferry._errors import OutOfMemoryError
from gpuferry._grid import Index, Shape, shape_of


class PinnedParts:
    """For one run. Each method gives None where a new, pageable array has to serve."""

    def __init__(self, device: Device) -> None:
        self._device, self._was_refused = device, False

    def empty(self, store: Any, shape: Shape, dtype: Dtype) -> Host | None:
        size = math.prod(shape) * dtype.itemsize
        # Only gpuferry may copy this memory on the GPU, and another store could keep it for that.
        if not _is_dataset(store) or self._was_refused or size < _pinned.LEAST_PINNED_RESULT:
            return None
        try:
            memory = _native.PinnedMemory(self._device, size, zeroed=False, shared=False)
        except OutOfMemoryError:
            self._was_refused = True
            return None
        return np.asarray(memory).view(dtype).reshape(shape)

    def read(self, store: Any, index: Index, shape: Shape, dtype: Dtype) -> Host | None:
        if not (_is_dataset(store) and _gives_every_element(store)):
            return None
        # It may have shrunk, and then h5py would repeat the rows that are left.
        if shape_of(store.shape, index) != shape:
            return None
        if (part := self.empty(store, shape, dtype)) is not None:
            store.read_direct(part, index)
        return part


def _is_dataset(store: Any) -> bool:
    """A subclass may slice in a way of its own."""
    return type(store) is getattr(sys.modules.get("h5py"), "Dataset", None)


def _gives_every_element(dataset: Any) -> bool:
    """Without a fill value, HDF5 skips what was never written, where slicing gives zeros."""
    h5d, settings = sys.modules["h5py"].h5d, dataset.id.get_create_plist()
    return bool(
        settings.get_layout() != h5d.VIRTUAL
        and settings.get_fill_time() != h5d.FILL_TIME_NEVER
        and settings.fill_value_defined() != h5d.FILL_VALUE_UNDEFINED
    )
