"""One of two ranks, which save DTensors through the stager and load them again.

Arguments: the rank, and a folder.
"""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import gpuferry
from gpuferry.torch import CheckpointStager

rank, folder = int(sys.argv[1]), sys.argv[2]
device = torch.device(str(gpuferry.get_device()))
if device.type == "cuda":
    # Both ranks share one GPU, which NCCL would refuse.
    torch.cuda.set_device(device)
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
whole = torch.arange(1001 * 600.0).reshape(1001, 600)


def state_of(values, step):
    def spread(placement, local):
        layout = {"shape": values.shape, "stride": values.stride()}
        return DTensor.from_local(local.clone().to(device), mesh, [placement], **layout)

    return {
        "rows": spread(Shard(0), values.chunk(2)[rank]),
        "model": {
            "columns": spread(Shard(1), values.chunk(2, 1)[rank].bfloat16()),
            "everywhere": spread(Replicate(), values),
        },
        "plain": values[:9].clone().to(device),
        "on_host": torch.tensor(step),
        "steps": [step],
    }


def tensors_in(state):
    parts = [state["rows"], *state["model"].values()]
    return [*map(DTensor.to_local, parts), state["plain"], state["on_host"]]


state, expected = state_of(whole, 7), state_of(whole, 7)
saving = dcp.async_save(state, checkpoint_id=f"{folder}/saved", async_stager=CheckpointStager())
state["steps"][0] = 8
for tensor in tensors_in(state):
    tensor.zero_()
saving.upload_completion.result()

dcp.load(state, checkpoint_id=f"{folder}/saved")
assert all(map(torch.equal, tensors_in(state), tensors_in(expected))) and state["steps"] == [7]
if rank == 0:
    together = {"rows": torch.zeros_like(whole)}
    dcp.load(together, checkpoint_id=f"{folder}/saved", no_dist=True)
    assert torch.equal(together["rows"], whole)
dist.destroy_process_group()
