"""Moves arrays to and from an NVIDIA GPU at the speed of the link.

    on_gpu = gpuferry.to_device(x, using="torch")    # for torch.from_numpy(x).cuda()
    y = gpuferry.to_host(on_gpu)                     # for on_gpu.cpu().numpy()

`to_device_async` and `to_host_async` return at once. `map_chunks` and `reduce_chunks` take arrays
of any size through a function on the GPU, and `prefetch` uploads the next batches while you work on
this one. `load` reads a model from safetensors files, `save_async` writes a checkpoint while
training goes on, and `trace` says where the time went. With no GPU, all runs on a CPU device.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from gpuferry import _dtypes, _errors, _export, _native
from gpuferry._chunks import reduce_chunks
from gpuferry._device import Device, MemoryStats, get_device, set_device, trim
from gpuferry._errors import (
    ArgumentError,
    ArrayTypeError,
    DeviceError,
    DeviceLostError,
    Error,
    ExportError,
    ForkError,
    LibraryError,
    MissingTensorError,
    ModelFileError,
    NoDeviceError,
    NoGpuWarning,
    OutOfMemoryError,
    PytreeWarning,
    RowIndexError,
    SourceInterruptedError,
    StreamCapturedError,
    TransferTimeoutError,
    TransferWarning,
)
from gpuferry._future import Transfer
from gpuferry._gpus import device_count
from gpuferry._grid import ChunkInfo
from gpuferry._load import load
from gpuferry._native import DeviceArray, Event
from gpuferry._pinned import pinned_empty
from gpuferry._prefetch import Prefetcher, prefetch
from gpuferry._registration import Registration, pin
from gpuferry._save import save, save_async
from gpuferry._stream import Stream
from gpuferry._trace import Span, Trace, Verdict, trace

if TYPE_CHECKING:
    from gpuferry._typed_transfers import (
        map_chunks,
        to_device,
        to_device_async,
        to_host,
        to_host_async,
    )
else:
    from gpuferry._async import to_device_async, to_host_async
    from gpuferry._chunks import map_chunks
    from gpuferry._transfer import to_device, to_host

_native.configure(_errors, _dtypes.native, _dtypes.from_dlpack)
_export.add_protocols()

__version__: str = _native.VERSION

__all__ = [
    "ArgumentError",
    "ArrayTypeError",
    "ChunkInfo",
    "Device",
    "DeviceArray",
    "DeviceError",
    "DeviceLostError",
    "Error",
    "Event",
    "ExportError",
    "ForkError",
    "LibraryError",
    "MemoryStats",
    "MissingTensorError",
    "ModelFileError",
    "NoDeviceError",
    "NoGpuWarning",
    "OutOfMemoryError",
    "Prefetcher",
    "PytreeWarning",
    "Registration",
    "RowIndexError",
    "SourceInterruptedError",
    "Span",
    "Stream",
    "StreamCapturedError",
    "Trace",
    "Transfer",
    "TransferTimeoutError",
    "TransferWarning",
    "Verdict",
    "device_count",
    "get_device",
    "load",
    "map_chunks",
    "pin",
    "pinned_empty",
    "prefetch",
    "reduce_chunks",
    "save",
    "save_async",
    "set_device",
    "to_device",
    "to_device_async",
    "to_host",
    "to_host_async",
    "trace",
    "trim",
]

# Tracebacks, reprs and pickles then name the public module.
for _name in __all__:
    if globals()[_name].__module__ != __name__:
        globals()[_name].__module__ = __name__


def __getattr__(name: str) -> ModuleType:
    """These import PyTorch and Dask, so they are loaded only when they are used."""
    if name in ("dask", "torch"):
        return importlib.import_module(f"gpuferry.{name}")
    raise AttributeError(f"module 'gpuferry' has no attribute {name!r}")
