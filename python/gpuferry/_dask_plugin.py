"""Gives each of Dask's workers a GPU and a share of its machine's cores."""

import errno
import itertools
import socket
import uuid
from typing import Any

import dask.system
from distributed import WorkerPlugin

from gpuferry._device import Device, set_device
from gpuferry._errors import whole_number
from gpuferry._gpus import device_count


class GpuPlugin(WorkerPlugin):  # type: ignore[misc]
    """Shares out each machine's GPUs and cores among its workers, also those that join or restart.

        client.register_plugin(gpuferry.dask.GpuPlugin())

    A machine without a GPU gets the CPU device.

    Args:
        workers_per_machine: The cores are divided by this. By default it is the number of GPUs,
            or of the machine's workers at the time if that is larger.
    """

    name = "gpuferry"

    def __init__(self, *, workers_per_machine: int | None = None) -> None:
        self._workers_per_machine = (
            None
            if workers_per_machine is None
            else whole_number("workers_per_machine", workers_per_machine, 1)
        )
        self._cluster = uuid.uuid4().hex
        self._claim: socket.socket | None = None

    async def setup(self, worker: Any) -> None:
        """Dask calls it on each worker."""
        (place, self._claim), gpus = _claim_place(self._cluster), device_count()
        workers = (await worker.scheduler.identity(n_workers=-1))["workers"].values()
        neighbours = sum(each["host"] == worker.ip for each in workers)
        shares = self._workers_per_machine or max(gpus, neighbours, place + 1)
        cores = max(dask.system.CPU_COUNT // shares, 1)
        set_device(Device(place % gpus if gpus else "cpu", workers=cores))

    def teardown(self, worker: Any) -> None:
        """Dask calls it when a worker closes, or when the plugin is removed."""
        set_device(None)
        if self._claim is not None:
            self._claim.close()


def _claim_place(cluster: str) -> tuple[int, socket.socket]:
    """The lowest number that no living worker of this machine has.

    A socket's abstract name serves as the lock, and never listens. The kernel frees it when its
    process dies, so the worker that replaces a killed one gets the same GPU.
    """
    claim, places = socket.socket(socket.AF_UNIX), itertools.count()
    while True:
        try:
            claim.bind(f"\0gpuferry-{cluster}-{(place := next(places))}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return place, claim
