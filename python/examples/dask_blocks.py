"""Runs `map_chunks` on each block of a Dask array, with a GPU for each worker.

For several machines, start a scheduler, and on each machine one worker process for each of its
GPUs: `dask worker SCHEDULER --nworkers 8 --nthreads 1`. Then pass the scheduler's address to this
script. With no address it starts a cluster on this machine.
"""

import sys
from typing import Any

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import gpuferry


def claim_device(places: dict[str, int], dask_worker: Any) -> str:
    """Runs on a worker, and gives it the GPU of its place among its machine's workers."""
    count = gpuferry.device_count()
    gpuferry.set_device(places[dask_worker.address] % count if count else "cpu")
    return str(gpuferry.get_device())


def assign_devices(client: Client) -> dict[str, str]:
    """Returns each worker's device. Call it again if workers join or restart."""
    workers = client.scheduler_info(n_workers=-1)["workers"]
    places = {}
    for address, worker in workers.items():
        neighbours = sorted(other for other in workers if workers[other]["host"] == worker["host"])
        places[address] = neighbours.index(address)
    return dict(client.run(claim_device, places))


def magnitude(x: Any, y: Any) -> Any:
    return (x * x + y * y) ** 0.5


def on_block(x: Any, y: Any) -> Any:
    using = "numpy" if gpuferry.get_device().ordinal is None else "cupy"
    return gpuferry.map_chunks(magnitude, x, y, using=using)


def main(cluster: Any) -> None:
    with Client(cluster) as client:
        print(assign_devices(client))
        x, y = da.random.default_rng(0).random((2, 4096, 1024), np.float32, chunks=(1, 1024, -1))
        # Without `meta`, Dask would try the function in this process.
        result = da.map_blocks(on_block, x, y, meta=np.empty((0, 0), np.float32))
        print("largest error:", abs(result - magnitude(x, y)).max().compute())


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(sys.argv[1])
    else:
        size = max(gpuferry.device_count(), 2)
        with LocalCluster(n_workers=size, threads_per_worker=1, dashboard_address=None) as local:
            main(local)
