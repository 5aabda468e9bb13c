"""What PyTorch and CuPy are doing, if the program has imported them. Nothing here imports them."""

import sys
from typing import Any

LEGACY_STREAM = 1


def torch_stream(torch: Any, ordinal: int) -> int:
    # The public call builds a Stream object each time.
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return (
        raw(ordinal) if raw else torch.cuda.current_stream(ordinal).cuda_stream
    ) or LEGACY_STREAM


def cupy_stream(cupy: Any, ordinal: int) -> int:
    return cupy.cuda.get_current_stream(ordinal).ptr or LEGACY_STREAM


def empty_caches(ordinal: int) -> None:
    """Has their allocators give the device memory back that no array uses."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if cupy is not None:
        with cupy.cuda.Device(ordinal):
            cupy.get_default_memory_pool().free_all_blocks()


def current_streams(ordinal: int) -> set[int]:
    streams, torch, cupy = set(), sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and torch.cuda.is_initialized():
        streams.add(torch_stream(torch, ordinal))
    if cupy is not None:
        streams.add(cupy_stream(cupy, ordinal))
    return streams


def streams_that_may_capture(ordinal: int) -> set[int]:
    """CUDA can't be asked whether any stream is capturing a graph, so these are the likely ones.

    The legacy stream answers for every blocking stream.
    """
    streams, torch = {LEGACY_STREAM, *current_streams(ordinal)}, sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        usual = getattr(torch.cuda.graph, "default_capture_stream", None)
        if usual is not None and usual.device_index == ordinal:
            streams.add(usual.cuda_stream)
    return streams
