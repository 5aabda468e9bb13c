"""Checks the arguments of a transfer, and sorts its arrays into one job for each device."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from gpuferry import (
    _arrangement,
    _arrays,
    _dtypes,
    _libraries,
    _native,
    _overlap,
    _pinned,
    _pytree,
    _tensors,
)
from gpuferry._arrangement import Arrangement, Order
from gpuferry._arrays import Described, Host, OnHost
from gpuferry._conversion import NO_CONVERSION, Conversion, conversion_to
from gpuferry._device import Device, get_device
from gpuferry._errors import ArgumentError, ArrayTypeError, Error
from gpuferry._library import Library
from gpuferry._native import DeviceArray, View
from gpuferry._pytree import Structure
from gpuferry._rows import Rows
from gpuferry._stream import device_of, on_device

_T = TypeVar("_T")


class _Paths(Protocol):
    def locate(self, error: Error, position: int, name: str | None = None) -> None:
        """Adds the path to the array that an error is about."""


@dataclasses.dataclass(slots=True)
class Copies:
    """Copies between arrays of one device and host arrays."""

    # It comes after the owners' work on the device's arrays.
    stream: _native.Stream
    # As `in_order` notes them.
    owners: set[int]
    # Among the pytree's arrays.
    positions: list[int]
    on_device: list[DeviceArray | View]
    on_host: list[OnHost] = dataclasses.field(default_factory=list)
    # What a download does with `on_device`.
    conversion: Conversion = NO_CONVERSION

    def other_streams(self) -> list[_native.Stream]:
        """Where else than on `stream` later work on the device's arrays is likely to go."""
        device, own = self.stream.device, self.stream.handle
        streams = [device._borrow(each) for each in self.owners if each >= 0 and each != own]
        if min(self.owners) < 0:
            streams += [each for each in device._current_streams() if each.handle != own]
        return streams

    def run(self, structure: Structure, call: Callable[..., _T], *arguments: Any) -> _T:
        """Makes the extension's call for them. If that refuses one, the error gets its path."""
        try:
            return call(*arguments)
        except Error as error:
            if (index := vars(error).pop("_index", None)) is not None:
                structure.locate(error, self.positions[index])
            raise


class Upload:
    """The host arrays of a pytree, and then their copies."""

    def __init__(self, x: Any, keep_shared: bool, order: Order, dtype: Any, rows: Any) -> None:
        _arrangement.check(keep_shared, order)
        # Another order would move the axis that has the rows.
        self._keep_shared, self._order = keep_shared, order if rows is None else "C"
        self._conversion, self._rows = conversion_to(dtype), None if rows is None else Rows(rows)
        self._leaves, self.structure = _pytree.flatten(x, "x")
        self.structure.check_is_no_mistake()
        self._arrays = self._leaves
        if not {np.ndarray}.issuperset(map(type, self._leaves)):
            self._arrays = self.structure.map(_source, self._leaves)
        self._sources: list[OnHost] = self._arrays
        if dtype is not None or rows is not None:
            self._sources = self.structure.map(self._source_for, self._arrays)

    def _source_for(self, array: Host) -> OnHost:
        taken: OnHost = array if self._rows is None else self._rows.of(array)
        return self._conversion.of(taken)

    def to_new(
        self, library: Library, upload: Callable[[list[OnHost]], _T]
    ) -> tuple[_T, Callable[[list[Any]], Any]]:
        """What `upload` gives for the arrays, and a function that makes a pytree of the copies."""
        structure, sources = self.structure, self._sources
        arrangement = library.arrangement(self._keep_shared, self._order)
        if not arrangement.is_plain:
            chosen = arrangement.apply(self._leaves, enumerate(self._arrays))
            sources = [
                sources[at] if array is self._arrays[at] else self._conversion.of(array)
                for at, array in chosen.items()
            ]
        try:
            copied = upload(sources)
        except ArrayTypeError as error:
            refusal = error
        else:
            return copied, lambda new: structure.unflatten(
                arrangement.restore(new, library.transposed)
            )
        # Only now is it worth finding out which one it was.
        structure.map(library.check_dtype, self._sources)
        raise refusal

    def into(self, out: Any, stream: Any, using: str | None, device: Any) -> list[Copies]:
        """The copies into `out`. Those into the CPU device's host arrays are done here."""
        structure = self.structure
        on_host, jobs = sort_destinations(
            structure, structure.arrays_in(out), stream, using, device
        )
        structure.map(_arrays.check_fit, self._sources, _in_order(on_host, jobs), name="out")
        sources = [_source(self._arrays[position]) for position in on_host]
        if self._rows is not None:
            sources = [np.asarray(each[self._rows.index_for(each)]) for each in sources]
        for source, array in zip(sources, on_host.values(), strict=True):
            _copy_on_host(self._conversion.on_host(source), array)
        for copies in jobs:
            copies.on_host = [self._sources[position] for position in copies.positions]
        return jobs


class Download:
    """The copies of a pytree's device arrays. Its host arrays are copied when this is made."""

    def __init__(
        self,
        d: Any,
        out: Any,
        stream: Any,
        using: str | None,
        keep_shared: bool,
        order: Order,
        dtype: Any,
        rows: Any,
        *,
        will_wait: bool,
    ) -> None:
        _arrangement.check(keep_shared, order)
        if rows is not None and out is None:
            raise ArgumentError(
                "rows says where in out the result goes, and there is no out; give the table as "
                "out, or index the array on the device"
            )
        self._conversion = conversion = conversion_to(dtype)
        self._wants_tensors = _libraries.means_cpu_tensors(using)
        (leaves, self.structure), self._out = _pytree.flatten(d, "d"), out
        self.structure.check_is_no_mistake()
        on_host, self.jobs = sort_sources(self.structure, leaves, stream)
        for copies in self.jobs:
            copies.conversion = conversion
        if out is not None:
            self._prepare_out(on_host, None if rows is None else Rows(rows))
            return
        if self._wants_tensors or not conversion.is_plain:
            dtypes = [each.dtype for each in self._converted(on_host)]
        if self._wants_tensors:
            self.structure.map(lambda dtype: _dtypes.to_torch(_dtypes.native(dtype)), dtypes)
        self._arrangement = Arrangement(keep_shared, order)
        if not self._arrangement.is_plain:
            on_host = self._arrangement.apply(leaves, on_host.items())
            for copies in self.jobs:
                pairs = zip(copies.positions, copies.on_device, strict=True)
                chosen = self._arrangement.apply(leaves, pairs)
                copies.positions, copies.on_device = list(chosen), list(chosen.values())
        self._allocate(on_host, will_wait)

    def result(self) -> Any:
        """Once the copies have ended, since a container's own code may look at the arrays."""
        if self._out is not None:
            return self.structure.pass_through_to(self._out)
        if not self._wants_tensors:
            arrays = self._arrangement.restore(self._results, _arrangement.transposed)
        else:
            tensors = list(map(_tensors.from_numpy, self._results))
            arrays = self._arrangement.restore(tensors, _tensors.transposed)
        return self.structure.unflatten(arrays)

    def _converted(self, on_host: dict[int, Host]) -> list[Described]:
        """All its arrays, as their copies take them."""
        sources, conversion = _in_order(on_host, self.jobs), self._conversion
        return sources if conversion.is_plain else self.structure.map(conversion.of, sources)

    def _prepare_out(self, on_host: dict[int, Host], rows: Rows | None) -> None:
        structure = self.structure
        tables = structure.map(_destination, structure.arrays_in(self._out), name="out")
        outs: list[Any] = tables
        if rows is not None:
            structure.map(lambda table: _arrays.check_writable(table, "out"), tables, name="out")
            outs = structure.map(rows.of, tables, name="out")
        structure.map(_arrays.check_fit, self._converted(on_host), outs, name="out")
        # One of the tables may hold the indices.
        indices = {at: copy.copy(rows.index_for(tables[at])) for at in on_host} if rows else {}
        for position, array in on_host.items():
            source, table = self._conversion.on_host(array), tables[position]
            if rows is None:
                _copy_on_host(source, table)
            else:
                table[indices[position]] = source.copy()
        for copies in self.jobs:
            copies.on_host = [outs[position] for position in copies.positions]

    def _allocate(self, on_host: dict[int, Host], will_wait: bool) -> None:
        conversion, results = self._conversion, {}
        for position, array in on_host.items():
            source = conversion.on_host(array)
            results[position] = np.array(source, self._result_type(array), order="C")
        for copies in self.jobs:
            if will_wait:
                # Then the device is likelier to be idle, and an earlier result's memory free.
                copies.stream._catch_up()
            sources = conversion.of_all(copies.on_device)
            new = _pinned.new_results(copies.stream.device, sources, will_wait)
            if not conversion.is_plain:
                pairs = zip(new, copies.on_device, strict=True)
                new = [result.view(self._result_type(source)) for result, source in pairs]
            copies.on_host = list(new)
            results.update(zip(copies.positions, new, strict=True))
        self._results = list(map(results.__getitem__, sorted(results)))

    def _result_type(self, source: Described) -> _dtypes.Dtype:
        dtype = self._conversion.result_type(source.dtype)
        return _dtypes.native(dtype) if self._wants_tensors else dtype


def sort_sources(
    structure: _Paths, leaves: list[Any], stream: Any = None
) -> tuple[dict[int, Host], list[Copies]]:
    """A download's sources: those on the host by position, and the others by device."""
    fallback = device_of(stream)
    return _sort(
        structure, leaves, lambda each: _arrays.device_of(each, "a source", fallback), stream
    )


def sort_destinations(
    structure: _Paths, leaves: list[Any], stream: Any, using: str | None, device: Any
) -> tuple[dict[int, Host], list[Copies]]:
    """An upload's destinations: the CPU device's host arrays by position, and others by device."""
    if using is not None:
        _libraries.choose(using, device)
    wanted = None if device is None else Device(device)

    def locate(leaf: Any) -> Device:
        holder = _arrays.device_of(leaf, "out", wanted)
        if wanted is not None and holder is not wanted:
            raise ArgumentError(
                f"out is on {holder}, and the copy is for {wanted}; make them equal"
            )
        return holder

    on_host, jobs = _sort(structure, leaves, locate, stream, writing=True)
    if on_host and (wanted or get_device()).ordinal is not None:
        error = ArrayTypeError("out is in host memory; give an array on the GPU")
        structure.locate(error, min(on_host), "out")
        raise error
    return on_host, jobs


def _source(leaf: Any) -> Host:
    return _arrays.host_array(leaf, "a source")


def _destination(leaf: Any) -> Host:
    return _arrays.host_array(leaf, "out", writing=True)


def _copy_on_host(source: Host, out: Host) -> None:
    """NumPy sees an overlap only within one mapping of a file."""
    np.copyto(out, _overlap.unshared(source, out))


def _in_order(on_host: dict[int, Host], jobs: list[Copies]) -> list[Described]:
    arrays: dict[int, Described] = dict(on_host)
    for copies in jobs:
        arrays.update(zip(copies.positions, copies.on_device, strict=True))
    return [arrays[position] for position in range(len(arrays))]


def _sort(
    structure: _Paths,
    leaves: list[Any],
    locate: Callable[[Any], Device],
    stream: Any,
    writing: bool = False,
) -> tuple[dict[int, Host], list[Copies]]:
    """The leaves that are on the host, by position, and the others by device."""
    on_host: dict[int, Host] = {}
    jobs: dict[Device, Copies] = {}

    def add(position: int) -> Copies:
        device = locate(leaves[position])
        known = jobs.get(device)
        carrier, owners = (
            (known.stream, known.owners) if known else (on_device(stream, device), set())
        )
        array, carrier = _arrays.in_order(leaves[position], device, carrier, writing, owners)
        _dtypes.native(array.dtype)
        copies = known or jobs.setdefault(device, Copies(carrier, owners, [], []))
        copies.positions.append(position)
        copies.on_device.append(array)
        return copies

    rest: Any = range(len(leaves))
    are_few = writing or len(leaves) < 2
    positions, views = ([], []) if are_few else _tensors.contiguous_on_gpu(leaves)
    if positions:
        # They have one stream, so ordering the first orders them all.
        copies = add(positions[0])
        copies.positions, copies.on_device = positions, list(views)
        rest = sorted(set(rest).difference(positions)) if len(positions) < len(leaves) else ()
    for position in rest:
        try:
            if (array := _arrays.on_host(leaves[position], writing)) is None:
                add(position)
            else:
                _dtypes.native(array.dtype)
                on_host[position] = array
        except Error as error:
            structure.locate(error, position, "out" if writing else None)
            raise
    for copies in jobs.values() if rest and positions else ():
        # Of two copies into one array, the later has to win.
        pairs = sorted(
            zip(copies.positions, copies.on_device, strict=True), key=lambda pair: pair[0]
        )
        copies.positions, copies.on_device = [at for at, _ in pairs], [each for _, each in pairs]
    return on_host, list(jobs.values())
