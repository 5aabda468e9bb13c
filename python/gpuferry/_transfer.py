"""Whole arrays, up and down."""

from typing import Any

import numpy as np

from gpuferry import _arrays, _dtypes, _libraries, _native, _pytree, _pinned
from gpuferry._arrays import Described, Host
from gpuferry._device import Device, get_device
from gpuferry._errors import ArgumentError, ArrayTypeError
from gpuferry._stream import device_of, on_device


def to_device(
    x: Any, *, out: Any = None, stream: Any = None, using: str | None = None, device: Any = None
) -> Any:
    """Copies host arrays to the device. On return `x` is free to change.

    Args:
        x: A NumPy array of booleans or numbers with any layout, a buffer or a CPU tensor; or lists,
            tuples, dicts and dataclasses of them, which move as one batch.
        out: Device arrays of the same structure, shapes and types to write into, after their
            library's pending work.
        stream: A gpuferry, PyTorch or CuPy stream, which lends the copy its priority. A copy into
            `out` comes after its earlier work.
        using: "torch", "cupy" or "jax" for that library's arrays, or "numpy" on the CPU device.
        device: What `Device` takes. By default it is that of `out` or of `stream`, the one that you
            chose, or the current GPU of the `using` library.

    Returns:
        `out`, or contiguous arrays in the structure of `x`, by default `DeviceArray`s.
    """
    if type(x) is np.ndarray and out is None and stream is None:
        # The usual call, without the microsecond that the rest would add to a small copy.
        return _libraries.choose(using, device).upload([x], None)[0]
    sources = [
        leaf if type(leaf) is np.ndarray else _arrays.host_array(leaf, "a source")
        for leaf in _pytree.leaves(x)
    ]
    if device is None:
        device = device_of(stream)
    if out is None:
        library = _libraries.choose(using, device)
        return _pytree.rebuild(x, library.upload(sources, on_device(stream, library.device)))

    if using is not None:
        _libraries.choose(using, device)
    wanted = None if device is None else Device(device)
    copies = []
    for source, leaf in zip(sources, _pytree.leaves_like(x, out), strict=True):
        destination, carrier = _out_on_device(leaf, wanted, stream)
        _arrays.check_fit(source, destination)
        copies.append((carrier, source, destination))
    for carrier, source, destination in copies:
        copy(carrier, source, destination)
    return out


def to_host(d: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Copies device arrays to the host, after their library's pending work, and waits for that.

    Args:
        d: An array with DLPack or `__cuda_array_interface__`, of any layout; or a pytree of
            them, as for `to_device`. One that is on the host already is copied there.
        out: Host arrays of the same structure, shapes and types to write into.
        stream: A gpuferry, PyTorch or CuPy stream that the copy comes after as well.

    Returns:
        `out`, or new, writable NumPy arrays in the structure of `d`. Large ones are pinned while
        the device's budget lasts.
    """
    sources = [_source(leaf, stream) for leaf in _pytree.leaves(d)]
    if out is None:
        return _pytree.rebuild(d, [_download(*source) for source in sources])

    outs = [_arrays.host_array(leaf, "out", writing=True) for leaf in _pytree.leaves_like(d, out)]
    for (source, _), destination in zip(sources, outs, strict=True):
        _arrays.check_fit(source, destination)
    for (source, carrier), destination in zip(sources, outs, strict=True):
        copy(carrier, source, destination)
    return out


def copy(stream: _native.Stream | None, source: Described, destination: Described) -> None:
    """Copies and waits. Only two host arrays need no stream."""
    if isinstance(source, np.ndarray) and isinstance(destination, np.ndarray):
        np.copyto(destination, source)
    else:
        assert stream is not None
        _native.copy(stream, source, destination)


def _source(array: Any, stream: Any) -> tuple[Described, _native.Stream | None]:
    if (host := _arrays.on_host(array)) is not None:
        return host, None
    device = _arrays.device_of(array, "a source", device_of(stream))
    return _arrays.in_order(array, device, on_device(stream, device))


def _download(source: Described, stream: _native.Stream | None) -> Host:
    dtype = _dtypes.native(source.dtype)
    if stream is None:
        return np.array(source, dtype, order="C")
    # Then the device is likelier to be idle, and an earlier result's memory free.
    stream._catch_up()
    result = _pinned.new_result(stream.device, source.shape, dtype)
    _native.copy(stream, source, result)
    return result


def _out_on_device(
    array: Any, wanted: Device | None, stream: Any
) -> tuple[Described, _native.Stream | None]:
    if (host := _arrays.on_host(array, writing=True)) is not None:
        # The CPU device's arrays are host arrays.
        if (wanted or get_device()).ordinal is not None:
            raise ArrayTypeError("out is in host memory; give an array on the GPU")
        return host, None
    device = _arrays.device_of(array, "out", wanted)
    if wanted is not None and device is not wanted:
        raise ArgumentError(f"out is on {device}, and the copy is for {wanted}; make them equal")
    return _arrays.in_order(array, device, on_device(stream, device), writing=True)
