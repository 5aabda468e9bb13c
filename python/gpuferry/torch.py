"""Helpers for PyTorch. `import gpuferry` doesn't import this module, nor PyTorch."""

import contextlib
from typing import Any

from gpuferry._errors import whole_number
from gpuferry._offload import OffloadBlock, Offloader
from gpuferry._stager import CheckpointStager

__all__ = ["CheckpointStager", "offload_activations"]

CheckpointStager.__module__ = __name__


def offload_activations(
    *, min_bytes: int = 1 << 20, window_bytes: int = 256 << 20
) -> contextlib.AbstractContextManager[Any]:
    """Keeps the tensors that autograd saves on the host until the backward pass needs them.

        with gpuferry.torch.offload_activations():
            loss = model(x).sum()
        loss.backward()

    The downloads overlap the forward pass, and each upload starts ahead of its use. The gradients
    are the same as without it, bit for bit, unless a saved tensor is changed through `.data` or
    NumPy. Parameters and their views stay where they are.

    Args:
        min_bytes: Smaller tensors stay on the device.
        window_bytes: About this much is on its way at a time, and so still takes device memory.
            With more, the kernels wait less for the link.
    """
    offloader = Offloader(
        whole_number("min_bytes", min_bytes, 0), whole_number("window_bytes", window_bytes, 0)
    )
    return OffloadBlock(offloader)
