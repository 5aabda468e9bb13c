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

COUNT, SLACK, ROUNDS = 64 << 20, 4 << 20, 15

shuffler = random.Random(0)
on_gpu = torch.rand(COUNT + SLACK, device="cuda")
data, host = on_gpu.cpu().numpy().copy(), np.ones(COUNT, "f4")
remote = torch.empty(COUNT, device="cuda")

# Each takes the call to make, and a part of the data.
Form = Callable[[Callable[..., Any], slice], Any]
UPLOADS: dict[str, Form] = {
    "to_device": lambda call, part: call(data[part]),
    "to_device, torch": lambda call, part: call(data[part], using="torch"),
    "to_device, out": lambda call, part: call(data[part], out=remote),
}
DOWNLOADS: dict[str, Form] = {
    "to_host": lambda call, part: call(on_gpu[part]),
    "to_host, out": lambda call, part: call(on_gpu[part], out=host),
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


def compare(name: str, form: Form, waits: Callable[..., Any], starts: Callable[..., Any]) -> None:
    calls = {blocking: waits, unattended: starts, start_behind_kernel: starts}
    times: dict[Any, list[float]] = {timer: [] for timer in calls}
    for _ in range(1 + ROUNDS):
        for timer in shuffler.sample(list(calls), len(calls)):
            start = shuffler.randrange(SLACK // 64) * 64
            part = slice(start, start + COUNT)
            torch.cuda.synchronize()
            # gpuferry's threads go to sleep, so that waking them counts.
            idle_since = time.perf_counter()
            while time.perf_counter() - idle_since < 500e-6:
                pass
            result, elapsed = timer(functools.partial(form, calls[timer], part))
            if not torch.equal(torch.as_tensor(result, device="cuda"), on_gpu[part]):
                raise SystemExit(f"{name} gave wrong bytes")
            times[timer].append(elapsed * 1e3)
            del result
    waited, alone, began = (statistics.median(each[1:]) for each in times.values())
    print(f"  {name:28} {waited:9.3f} {alone:10.3f} {waited / alone:6.2f} {began:8.3f}", flush=True)


if __name__ == "__main__":
    print("256 MiB, ms. The aims are 0.95 of the blocking rate, and a start in 0.3 ms.")
    print(f"  {'':28} {'blocking':>9} {'unattended':>10} {'rate':>6} {'start':>8}")
    for name, form in UPLOADS.items():
        compare(name, form, gpuferry.to_device, gpuferry.to_device_async)
    for name, form in DOWNLOADS.items():
        compare(name, form, gpuferry.to_host, gpuferry.to_host_async)
        in_place = functools.partial(gpuferry.to_host_async, snapshot=False)
        compare(f"{name}, no snapshot", form, gpuferry.to_host, in_place)
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(2)
    print(f"When idle, the process used {(time.process_time() - before) * 50:.3f}% of a core")
