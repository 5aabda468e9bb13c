"""Checks the arguments of a transfer, and sorts its arrays into one job for each device."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuferry import _arrays, _dtypes, _libraries, _native, _pinned, _pytree
from gpuferry._arrays import Host
from gpuferry._device import Device, get_device
from gpuferry._errors import ArgumentError, ArrayTypeError
from gpuferry._native import DeviceArray, View
from gpuferry._stream import device_of, on_device


@dataclasses.dataclass(slots=True)
class Copies:
    """Copies between arrays of one device and host arrays."""

    # It comes after the owners' work on the device's arrays.
    stream: _native.Stream
    # As `in_order` notes them.
    owners: set[int]
    # Among the leaves.
    positions: list[int]
    on_device: list[DeviceArray | View]

    def on_host(self, arrays: list[Host]) -> list[Host]:
        """Their sides among the host arrays of all leaves."""
        return [arrays[position] for position in self.positions]

    def other_streams(self) -> list[_native.Stream]:
        """Where else than on `stream` later work on the device's arrays is likely to go."""
        device, own = self.stream.device, self.stream.handle
        streams = [device._borrow(each) for each in self.owners if each >= 0 and each != own]
        if min(self.owners) < 0:
            streams += [each for each in device._current_streams() if each.handle != own]
        return streams


def host_sources(x: Any) -> list[Host]:
    return [
        leaf if type(leaf) is np.ndarray else _arrays.host_array(leaf, "a source")
        for leaf in _pytree.leaves(x)
    ]


def for_upload(
    x: Any, sources: list[Host], out: Any, stream: Any, using: str | None, device: Any
) -> list[Copies]:
    """The copies into `out`. Those into the CPU device's host arrays are done here."""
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

    on_host, jobs = _sort(_pytree.leaves_like(x, out), locate, stream, writing=True)
    if on_host and (wanted or get_device()).ordinal is not None:
        raise ArrayTypeError("out is in host memory; give an array on the GPU")
    for position, destination in _by_position(on_host, jobs):
        _arrays.check_fit(sources[position], destination)
    for position, array in on_host.items():
        np.copyto(array, sources[position])
    return jobs


def for_download(
    d: Any, leaves: list[Any], out: Any, stream: Any, will_wait: bool
) -> tuple[list[Copies], list[Host]]:
    """The copies, and the host array of each leaf. Leaves that are on the host are copied here."""
    fallback = device_of(stream)
    on_host, jobs = _sort(
        leaves, lambda leaf: _arrays.device_of(leaf, "a source", fallback), stream
    )
    if out is not None:
        outs = [_arrays.host_array(leaf, "out", True) for leaf in _pytree.leaves_like(d, out)]
        for position, source in _by_position(on_host, jobs):
            _arrays.check_fit(source, outs[position])
        for position, array in on_host.items():
            np.copyto(outs[position], array)
        return jobs, outs

    results: list[Any] = [None] * len(leaves)
    for position, array in on_host.items():
        results[position] = np.array(array, _dtypes.native(array.dtype), order="C")
    for copies in jobs:
        if will_wait:
            # Then the device is likelier to be idle, and an earlier result's memory free.
            copies.stream._catch_up()
        arrays = _pinned.new_results(copies.stream.device, copies.on_device, will_wait)
        for position, array in zip(copies.positions, arrays, strict=True):
            results[position] = array
    return jobs, results


def _by_position(
    on_host: dict[int, Host], jobs: list[Copies]
) -> list[tuple[int, _arrays.Described]]:
    pairs = [pair for each in jobs for pair in zip(each.positions, each.on_device, strict=True)]
    return [*on_host.items(), *pairs]


def _sort(
    leaves: list[Any], locate: Callable[[Any], Device], stream: Any, writing: bool = False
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
        copies = known or jobs.setdefault(device, Copies(carrier, owners, [], []))
        copies.positions.append(position)
        copies.on_device.append(array)
        return copies

    rest: Any = range(len(leaves))
    positions, views = ([], []) if writing or len(leaves) < 2 else _arrays.plain_tensors(leaves)
    if positions:
        # They have one stream, so ordering the first orders them all.
        copies = add(positions[0])
        copies.positions, copies.on_device = positions, list(views)
        rest = sorted(set(rest).difference(positions)) if len(positions) < len(leaves) else ()
    for position in rest:
        if (array := _arrays.on_host(leaves[position], writing)) is None:
            add(position)
        else:
            on_host[position] = array
    for copies in jobs.values() if rest and positions else ():
        # Of two copies into one array, the later has to win.
        pairs = sorted(
            zip(copies.positions, copies.on_device, strict=True), key=lambda pair: pair[0]
        )
        copies.positions, copies.on_device = [at for at, _ in pairs], [each for _, each in pairs]
    return on_host, list(jobs.values())
