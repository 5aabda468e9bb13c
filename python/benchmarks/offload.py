"""A training step with its activations on the device, and offloaded in two ways. Needs a GPU."""

import contextlib
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import gpuferry

LAYERS, WIDTH, BATCH, ROUNDS, AIM = 12, 8192, 8192, 9, 0.75

layers = [torch.nn.Linear(WIDTH, WIDTH, device="cuda", dtype=torch.bfloat16) for _ in range(LAYERS)]
model = torch.nn.Sequential(*layers)


def pinned_hooks() -> Any:
    """What people write by hand: copies to and from pinned memory, on the kernels' own stream."""

    def pack(tensor: Any) -> Any:
        if isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            return tensor
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return host.copy_(tensor, non_blocking=True)

    return torch.autograd.graph.saved_tensors_hooks(
        pack, lambda saved: saved.to("cuda", non_blocking=True)
    )


WAYS: dict[str, Callable[[], Any]] = {
    "no offload": contextlib.nullcontext,
    "pinned hooks": pinned_hooks,
    "gpuferry": gpuferry.torch.offload_activations,
}


def step(way: str, x: Any) -> tuple[float, int, list[Any]]:
    """Its time, the most device memory that it held, and its gradients, on the host."""
    # The gradients stay allocated, as when they are accumulated or reduced across GPUs.
    model.zero_grad(set_to_none=False)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    with WAYS[way]():
        y = model(x)
    y.sum().backward()
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - started
    peak = torch.cuda.max_memory_allocated() + gpuferry.get_device().memory_stats().device_in_use
    return (
        elapsed,
        peak,
        [gpuferry.to_host(each.grad.view(torch.int16)) for each in model.parameters()],
    )


if __name__ == "__main__":
    times: dict[str, list[float]] = {way: [] for way in WAYS}
    peaks, shuffler = dict.fromkeys(WAYS, 0), random.Random(0)
    for _ in range(1 + ROUNDS):
        x, expected = torch.randn(BATCH, WIDTH, device="cuda", dtype=torch.bfloat16), None
        for way in shuffler.sample(list(WAYS), len(WAYS)):
            elapsed, peaks[way], gradients = step(way, x)
            times[way].append(elapsed)
            expected = expected or gradients
            if not all((a == b).all() for a, b in zip(gradients, expected, strict=True)):
                raise SystemExit(f"{way} gave other gradients")
    medians = {way: statistics.median(each[1:]) for way, each in times.items()}
    print(f"A step of {LAYERS} layers: aim {AIM} × the time with pinned hooks")
    for way, median in medians.items():
        print(
            f"  {way:14} {median * 1e3:7.1f} ms (first {times[way][0] * 1e3:7.1f})"
            f" {median / medians['pinned hooks']:5.2f} ×, peak {peaks[way] >> 20} MiB"
        )
