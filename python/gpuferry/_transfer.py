"""Whole arrays, up and down, in calls that wait."""

from typing import Any

import numpy as np

from gpuferry import _arrays, _dtypes, _libraries, _native, _pinned
from gpuferry._arrangement import Order
from gpuferry._operands import Download, Upload
from gpuferry._stream import device_of, on_device


def to_device(
    x: Any,
    *,
    out: Any = None,
    stream: Any = None,
    using: str | None = None,
    device: Any = None,
    keep_shared: bool = False,
    order: Order = "C",
    dtype: Any = None,
    rows: Any = None,
) -> Any:
    """Copies host arrays to the device. On return `x` is free to change.

    Args:
        x: A NumPy array of booleans or numbers with any layout, a buffer or a CPU tensor; or a
            pytree of them, such as a `state_dict`, which moves as one batch. Its other leaves, such
            as numbers, strings and None, pass through.
        out: Device arrays of the same structure, shapes and types to write into, after their
            library's pending work.
        stream: A gpuferry, PyTorch or CuPy stream, which lends the copy its priority. A copy into
            `out` comes after its earlier work.
        using: "torch", "cupy" or "jax" for that library's arrays, or "numpy" on the CPU device.
        device: What `Device` takes. By default it is that of `out` or of `stream`, the one that you
            chose, or the current GPU of the `using` library.
        keep_shared: Arrays that are the same, as tied weights are, move once and give one object.
        order: "C" for row-major results, or "K" to keep each array's order, such as channels-last.
        dtype: A type to convert each array to on the way, as `astype` would; or a mapping from type
            to type, which leaves the other types as they are. A float beyond an integer type's
            range gives its nearest limit, and a NaN gives 0.
        rows: Indices along the first axis, to move `x[rows]` without making that on the host.

    Returns:
        `out`, or new arrays in containers like those of `x`, by default `DeviceArray`s.
    """
    is_usual = stream is dtype is rows is None and keep_shared is False and order == "C"
    if is_usual and type(x) is np.ndarray:
        # The usual calls, without the microseconds that the rest would add to a small copy.
        if out is None:
            return _libraries.choose(using, device).upload_one(x)
        if using is device is None and (found := _arrays.one_on_device(out, "out", True)):
            view, carrier = found
            _arrays.check_fit(x, view)
            _native.copy(carrier, x, view)
            return out
    upload = Upload(x, keep_shared, order, dtype, rows)
    if device is None:
        device = device_of(stream)
    if out is None:
        library = _libraries.choose(using, device)
        given = on_device(stream, library.device)
        arrays, assemble = upload.to_new(library, lambda each: library.upload(each, given))
        return assemble(arrays)
    for copies in upload.into(out, stream, using, device):
        copies.run(
            upload.structure, _native.copy_all, copies.stream, copies.on_host, copies.on_device
        )
    return upload.structure.pass_through_to(out)


def to_host(
    d: Any,
    *,
    out: Any = None,
    stream: Any = None,
    using: str | None = None,
    keep_shared: bool = False,
    order: Order = "C",
    dtype: Any = None,
    rows: Any = None,
) -> Any:
    """Copies device arrays to the host, after their library's pending work, and waits for that.

    Args:
        d: An array with DLPack or `__cuda_array_interface__`, of any layout; or a pytree of
            them, as for `to_device`, which moves as one job. One that is on the host already is
            copied there.
        out: Host arrays of the same structure, shapes and types to write into.
        stream: A gpuferry, PyTorch or CuPy stream that the copy comes after as well.
        using: "torch" for CPU tensors in place of NumPy arrays.
        keep_shared: As for `to_device`.
        order: As for `to_device`.
        dtype: As for `to_device`.
        rows: Indices along the first axis of `out`, for the effect of `out[rows] = d`.

    Returns:
        `out`, or new, writable arrays in containers like those of `d`. Large ones are pinned while
        the device's budget lasts.
    """
    is_usual = stream is using is dtype is rows is None and keep_shared is False and order == "C"
    is_usual &= out is None or type(out) is np.ndarray
    if is_usual and (found := _arrays.one_on_device(d, "a source")):
        # As in `to_device`.
        source, carrier = found
        if (result := out) is None:
            if source.nbytes >= _pinned.LEAST_PINNED_RESULT:
                # Then the device is likelier to be idle, and an earlier result's memory free.
                carrier._catch_up()
            result = _pinned.new_result(carrier.device, source.shape, _dtypes.native(source.dtype))
        else:
            _arrays.check_fit(source, out)
        _native.copy(carrier, source, result, False, out is None)
        return result
    download = Download(d, out, stream, using, keep_shared, order, dtype, rows, will_wait=True)
    for copies in download.jobs:
        sides = copies.conversion.of_all(copies.on_device), copies.on_host
        copies.run(download.structure, _native.copy_all, copies.stream, *sides, out is None)
    return download.result()
