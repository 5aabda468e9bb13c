"""Stages a state dict on the host for `torch.distributed.checkpoint`."""

import concurrent.futures
import copy
import sys
from typing import Any

import numpy as np
import torch

from gpuferry import _dtypes, _pytree, _tensors
from gpuferry._arrays import is_sparse_or_masked
from gpuferry._async import to_host_async
from gpuferry._errors import ArrayTypeError
from gpuferry._future import Transfer


class CheckpointStager:
    """The `async_stager` of `torch.distributed.checkpoint.async_save`.

        saving = dcp.async_save(state, checkpoint_id=folder, async_stager=CheckpointStager())
        ...  # Training goes on at once.
        saving.upload_completion.result()

    The checkpoint gets the values as of the call. Tensors, and each rank's part of a `DTensor`, are
    copied within the device and then downloaded in the background, as by `to_host_async`.
    """

    # Later work can't change what is staged, so there is nothing to wait for.
    _synchronize_after_execute = False
    should_synchronize_after_execute = False

    def stage(self, state_dict: dict[str, Any]) -> "concurrent.futures.Future[dict[str, Any]]":
        """Starts the copy of `state_dict`, and returns a future of it."""
        sources, results, replacements = [], [], {}
        for leaf in _pytree.flatten(state_dict, "state_dict")[0]:
            local = leaf.detach().to_local() if _is_distributed(leaf) else leaf
            if id(leaf) not in replacements and (result := _new_on_host(local)) is not None:
                sources.append(local)
                results.append(result)
                # `from_local` would move it back to the mesh's device.
                replacements[id(leaf)] = (
                    result if local is leaf else type(leaf)(result, leaf._spec, requires_grad=False)
                )
        # All else, such as a step count in a list, is copied as Python does it.
        staged = copy.deepcopy(state_dict, replacements)
        future = concurrent.futures.Future[dict[str, Any]]()
        future.set_running_or_notify_cancel()

        def finish(transfer: Transfer[Any]) -> None:
            try:
                transfer.result()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(staged)

        to_host_async(sources, out=results).add_done_callback(finish)
        return future

    def synchronize_staging(self) -> None:
        """Part of PyTorch's protocol. The tensors may change as soon as `stage` has returned."""

    def close(self) -> None:
        """Part of PyTorch's protocol. It holds nothing between saves."""


def _is_distributed(leaf: Any) -> bool:
    return type(leaf) is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def _new_on_host(leaf: Any) -> Any:
    """An unwritten tensor like it. None unless it is a plain one that gpuferry can move."""
    is_plain = type(leaf) in (torch.Tensor, torch.nn.Parameter) and not is_sparse_or_masked(leaf)
    if not (is_plain and (leaf.is_cuda or leaf.is_cpu)):
        return None
    try:
        # NumPy asks for huge pages, which fill several times as fast.
        return _tensors.from_numpy(np.empty(leaf.shape, _dtypes.from_torch(leaf.dtype)))
    except ArrayTypeError:
        return None
