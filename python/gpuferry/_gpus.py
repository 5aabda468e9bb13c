"""Which GPUs this process can use, and which of them a user's value names."""

import contextlib
import functools
import os
import sys
from typing import Any

from gpuferry import _native
from gpuferry._errors import ForkError, NoGpuWarning, warn, whole_number

_count_or_reason = functools.cache(_native.gpu_count)
_driver_owner: int | None = None
_has_warned = False


def claim_driver() -> None:
    """Refuses a forked child, in which the driver that its parent started doesn't work."""
    global _driver_owner
    if _driver_owner not in (None, os.getpid()):
        raise ForkError(
            "the GPU was in use before this process was forked; start processes with the "
            "`spawn` method, or move the data in the parent"
        )
    if _count_or_reason()[0] > 0:
        _driver_owner = os.getpid()


def device_count() -> int:
    """The number of usable GPUs."""
    # A child can use none once another library has started the driver in its parent.
    with contextlib.suppress(ForkError):
        if _driver_owner is None:
            claim_driver()
        return _count_or_reason()[0]
    return 0


def ordinal_of(which: Any) -> int | None:
    """The GPU's number, or None for the CPU device."""
    if type(which) is int:
        return whole_number("device", which, 0)
    if isinstance(which, _native.Device):
        return which.ordinal
    if hasattr(which, "local_hardware_id"):
        return None if which.platform == "cpu" else int(which.local_hardware_id)
    # Those were JAX's devices. PyTorch's print as "cuda:1", and CuPy's have an id.
    text = str(getattr(which, "id", which))
    torch = sys.modules.get("torch")
    if text.strip().lower() == "cuda" and torch and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    named = _native.parse_device(text)
    if named is None:
        return 0 if _has_gpu_or_warn() else None
    return named if isinstance(named, int) else None


def _has_gpu_or_warn() -> bool:
    global _has_warned
    count, reason = _count_or_reason()
    if count == 0 and not _has_warned:
        _has_warned = True
        warn(
            f"{reason}. The CPU device stands in; set GPUFERRY_DEVICE=cpu to choose it.",
            NoGpuWarning,
        )
    return count > 0
