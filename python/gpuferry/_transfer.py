"""Whole arrays, up and down, in calls that wait."""

from typing import Any

import numpy as np

from gpuferry import _arrays, _dtypes, _libraries, _native, _operands, _pinned, _pytree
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
    sources = _operands.host_sources(x)
    if device is None:
        device = device_of(stream)
    if out is None:
        library = _libraries.choose(using, device)
        return _pytree.rebuild(x, library.upload(sources, on_device(stream, library.device)))
    for copies in _operands.for_upload(x, sources, out, stream, using, device):
        _native.copy_all(copies.stream, copies.on_host(sources), copies.on_device)
    return out


def to_host(d: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Copies device arrays to the host, after their library's pending work, and waits for that.

    Args:
        d: An array with DLPack or `__cuda_array_interface__`, of any layout; or a pytree of
            them, as for `to_device`, which moves as one job. One that is on the host already is
            copied there.
        out: Host arrays of the same structure, shapes and types to write into.
        stream: A gpuferry, PyTorch or CuPy stream that the copy comes after as well.

    Returns:
        `out`, or new, writable NumPy arrays in the structure of `d`. Large ones are pinned while
        the device's budget lasts.
    """
    leaves = _pytree.leaves(d)
    if out is None and stream is None and len(leaves) == 1 and _arrays.on_host(leaves[0]) is None:
        # The usual call, without the microseconds that the rest would add to a small copy.
        device = _arrays.device_of(leaves[0], "a source", None)
        source, carrier = _arrays.in_order(leaves[0], device, None)
        carrier._catch_up()
        result = _pinned.new_result(carrier.device, source.shape, _dtypes.native(source.dtype))
        _native.copy(carrier, source, result, False, True)
        return _pytree.rebuild(d, [result])
    jobs, results = _operands.for_download(d, leaves, out, stream, will_wait=True)
    for copies in jobs:
        _native.copy_all(copies.stream, copies.on_device, copies.on_host(results), out is None)
    return _pytree.rebuild(d, results) if out is None else out
