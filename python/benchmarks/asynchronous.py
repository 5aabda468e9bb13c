"""The calls that return at once, beside the blocking ones. Needs a GPU."""

import functools
import queue
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import gpuferry

COUNT, SLACK, ROUNDS = 64 << 20, 4 << 20, 11

shuffler = random.Random(0)
on_gpu = torch.rand(COUNT + SLACK, device="cuda")
data, host = on_gpu.cpu().numpy().copy(), np.ones(COUNT, "f4")
remote = torch.empty(COUNT, device="cuda")

UPLOADS: dict[str, dict[str, Any]] = {
    "to_device": {},
    "to_device, torch": {"using": "torch"},
    "to_device, out": {"out": remote},
}


def blocking(call: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return call(), time.perf_counter() - started


def unattended(call: Callable[[], Any]) -> tuple[Any, float]:
    """Up to the callback, while this thread sleeps."""
    ends: queue.SimpleQueue[float] = queue.SimpleQueue()
    started = time.perf_counter()
    transfer = call()
    transfer.add_done_callback(lambda _: ends.put(time.perf_counter()))
    elapsed = ends.get() - started
    return transfer.result(), elapsed


def start_behind_kernel(call: Callable[[], Any]) -> tuple[Any, float]:
    torch.cuda._sleep(int(0.2 * 2e9))
    transfer, elapsed = blocking(call)
    return transfer.result(), elapsed


def compare(name: str, source: Any, settings: dict[str, Any], **more: Any) -> None:
    starts: Callable[..., Any]
    waits, starts = (
        (gpuferry.to_device, gpuferry.to_device_async)
        if source is data
        else (gpuferry.to_host, gpuferry.to_host_async)
    )
    starts = functools.partial(starts, **settings, **more)
    calls = {
        blocking: functools.partial(waits, **settings),
        unattended: starts,
        start_behind_kernel: starts,
    }
    times: dict[Any, list[float]] = {timer: [] for timer in calls}
    for _ in range(1 + ROUNDS):
        for timer in shuffler.sample(list(calls), len(calls)):
            start = shuffler.randrange(SLACK // 64) * 64
            part = slice(start, start + COUNT)
            call = functools.partial(calls[timer], source[part])
            torch.cuda.synchronize()
            # gpuferry's threads go to sleep, so that waking them counts.
            idle_since = time.perf_counter()
            while time.perf_counter() - idle_since < 500e-6:
                pass
            result, elapsed = timer(call)
            if not torch.equal(torch.as_tensor(result, device="cuda"), on_gpu[part]):
                raise SystemExit(f"{name} gave wrong bytes")
            times[timer].append(elapsed * 1e3)
            del result
    waited, alone, began = (statistics.median(each[1:]) for each in times.values())
    print(f"  {name:28} {waited:9.3f} {alone:10.3f} {waited / alone:6.2f} {began:8.3f}", flush=True)


if __name__ == "__main__":
    print("256 MiB, ms. The aims are 0.95 of the blocking rate, and a start in 0.3 ms.")
    print(f"  {'':28} {'blocking':>9} {'unattended':>10} {'rate':>6} {'start':>8}")
    for name, settings in UPLOADS.items():
        compare(name, data, settings)
    compare("to_host, out", on_gpu, {"out": host})
    compare("to_host, out, no snapshot", on_gpu, {"out": host}, snapshot=False)
    compare("to_host, reused pinned array", on_gpu, {})
    # This budget has room for staging, but not for a result.
    gpuferry.set_device(gpuferry.Device(pinned_budget=256 << 20))
    compare("to_host, new pageable array", on_gpu, {})
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(2)
    print(f"When idle, the process used {(time.process_time() - before) * 50:.3f}% of a core")
