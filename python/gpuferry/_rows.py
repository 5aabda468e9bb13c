"""`rows`: which rows of a table a copy gathers or scatters into."""

from typing import Any

import numpy as np

from gpuferry import _arrays, _native
from gpuferry._arrays import Host
from gpuferry._errors import ArgumentError, ArrayTypeError, RowIndexError
from gpuferry._native import View


class Rows:
    """Indices along the first axis, a mask of booleans for it, or a slice of it."""

    def __init__(self, rows: Any) -> None:
        self._rows = rows if isinstance(rows, slice) else _indices(rows)

    def of(self, table: Host) -> Host | View:
        """What a copy takes in place of the table."""
        index = self.index_for(table)
        return table[index] if isinstance(index, slice) else _native.taken_rows(table, index)

    def index_for(self, table: Host) -> Host | slice:
        """What NumPy takes for the same rows."""
        rows = self._rows
        if not table.ndim:
            raise ArgumentError("rows is given for an array without axes; give a table")
        if isinstance(rows, slice):
            try:
                rows.indices(len(table))
            except (TypeError, ValueError) as error:
                raise ArgumentError(f"rows is {rows} ({error}); give a valid slice") from error
        elif rows.dtype == bool:
            if rows.shape != (len(table),):
                raise RowIndexError(
                    f"rows is a mask of shape {rows.shape}, and the table has {len(table)} rows; "
                    "give one boolean for each"
                )
            return np.flatnonzero(rows)
        return rows


def _indices(rows: Any) -> Host:
    if isinstance(rows, tuple):
        raise ArgumentError(
            "rows is a tuple, which NumPy would take as one index for each axis; give a list"
        )
    found = None if isinstance(rows, bytes) else _arrays.on_host(rows)
    if found is None and hasattr(rows, "__cuda_array_interface__") | hasattr(rows, "__dlpack__"):
        raise ArrayTypeError("rows is on the device, and the host needs it; pass to_host(rows)")
    if found is None:
        try:
            found = np.asarray(rows)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"rows is no array ({error}); give one of integers") from error
        # An empty list has no type of its own.
        found = found if found.size else found.astype(np.int64)
    if found.dtype == bool:
        return found
    if found.dtype.kind not in "iu":
        raise ArrayTypeError(
            f"rows holds {found.dtype}; give an array of integers of up to 64 bits, or of booleans"
        )
    wide = np.uint64 if found.dtype.kind == "u" else np.int64
    indices = np.asarray(found, wide, order="C")
    return indices if indices.flags.aligned else indices.copy()
