"""Whether host arrays share memory, through two mappings of one file too."""

import os
import types

import numpy as np

from gpuferry._arrays import Host


def may_share(first: Host, second: Host) -> bool:
    return np.may_share_memory(_beside(first, second), second, max_work=10_000)  # type: ignore[arg-type]


def coincide(first: Host, second: Host) -> bool:
    """Whether each element of one is the same element of the other."""
    places = [
        (each.ctypes.data, each.shape, each.strides, each.itemsize)
        for each in (_beside(first, second), second)
    ]
    return places[0] == places[1]


def _beside(array: Host, other: Host) -> Host:
    """`array`, at the addresses that it would have in `other`'s mapping. It is never read."""
    own, others = _mapping(array), _mapping(other)
    if own is None or others is None or own[0] != others[0]:
        return array
    data = (array.ctypes.data - own[1] + others[1], True)
    interface = {**array.__array_interface__, "data": data}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _mapping(array: Host) -> tuple[object, int] | None:
    """The file of a `numpy.memmap`'s view, and the address that its first byte would have."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if not isinstance(array, np.memmap) or array.filename is None:
        return None
    try:
        status = os.stat(array.filename)
        file: object = status.st_dev, status.st_ino
    except OSError:
        file = array.filename
    return file, array.ctypes.data - array.offset
