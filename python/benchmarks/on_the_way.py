"""`dtype=`, `rows=` and `pin`, and flat uploads beside the link. Needs a GPU.

Arguments pick the cases whose names hold them.
"""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from contest import Aim, Case, report

import gpuferry

KIB, MIB = 1 << 10, 1 << 20
SLACK, TABLE_BYTES = 16 * MIB, 2048 * MIB
Check = Callable[[Any], bool]

generator = np.random.default_rng(0)
pinned = torch.empty(256 * MIB + SLACK, dtype=torch.uint8, pin_memory=True)


def random(size: int, dtype: torch.dtype) -> tuple[Any, Any]:
    """The same values on the GPU, and in pageable memory."""
    values = (256 * torch.rand(size // dtype.itemsize, device="cuda", dtype=torch.float64)).to(
        dtype
    )
    on_host = np.empty(len(values), str(dtype).removeprefix("torch."))
    return values, gpuferry.to_host(values, out=on_host)


def some(size: int, dtype: torch.dtype) -> slice:
    start = int(generator.integers(SLACK // 256)) * 256
    return slice(start // dtype.itemsize, (start + size) // dtype.itemsize)


def up(x: Any, **options: Any) -> Any:
    return gpuferry.to_device(x, using="torch", **options)


def flat(name: str, size: int, least: float, pins: bool = False, **settings: Any) -> Iterator[Case]:
    on_gpu, on_host = random(size + SLACK, torch.uint8)
    pinned[: len(on_gpu)].copy_(on_gpu)
    device = gpuferry.Device(gpuferry.get_device(), **settings)

    def draw() -> tuple[Any, Check]:
        part = some(size, torch.uint8)
        return part, lambda result: torch.equal(result, on_gpu[part])

    contenders: dict[str, Callable[[Any], Any]] = {
        "gpuferry": lambda part: up(on_host[part], device=device),
        "link": lambda part: pinned[part].cuda(non_blocking=True),
    }
    cores = os.sched_getaffinity(0)
    with gpuferry.pin(on_host if pins else on_host[:0], device=device):
        os.sched_setaffinity(0, sorted(cores)[:1] if pins else cores)
        yield Case(name, size, draw, contenders, Aim("link", least), 31)
    os.sched_setaffinity(0, cores)


def pinned_once(name: str, size: int) -> Iterator[Case]:
    on_gpu, on_host = random(size + SLACK, torch.uint8)

    def draw() -> tuple[Any, Check]:
        part = some(size, torch.uint8)
        return on_host[part], lambda result: torch.equal(result, on_gpu[part])

    def under_pin(x: Any) -> Any:
        with gpuferry.pin(x):
            return up(x)

    yield Case(name, size, draw, {"gpuferry": up, "pin": under_pin}, Aim("pin", 1))


def converted(name: str, old: torch.dtype, new: torch.dtype, least: float) -> Iterator[Case]:
    size = 256 * MIB if old == torch.uint8 else 1024 * MIB
    on_gpu, on_host = random(size + SLACK, old)

    def draw() -> tuple[Any, Check]:
        part = some(size, old)
        return on_host[part], lambda result: torch.equal(result, on_gpu[part].to(result.dtype))

    contenders: dict[str, Callable[[Any], Any]] = {
        "gpuferry": lambda x: up(x, dtype=new),
        "unconverted": up,
        "torch": lambda x: torch.from_numpy(x).to("cuda", new),
    }
    yield Case(name, size, draw, contenders, Aim("unconverted", least), 15)


def gathered(name: str, count: int, width: int, aim: Aim) -> Iterator[Case]:
    on_gpu, table = (each.reshape(-1, width // 4) for each in random(TABLE_BYTES, torch.float32))
    staging = pinned[: count * width].view(torch.float32).view(count, -1)

    def draw() -> tuple[Any, Check]:
        ids = generator.integers(len(table), size=count)
        expected = on_gpu[torch.from_numpy(ids).cuda()]
        if aim.against == "link":
            staging.copy_(expected)
        return ids, lambda result: torch.equal(result, expected)

    def by_hand(ids: Any) -> Any:
        torch.index_select(torch.from_numpy(table), 0, torch.from_numpy(ids), out=staging)
        return staging.cuda(non_blocking=True)

    baselines = {"link": lambda _: staging.cuda(non_blocking=True), "index_select": by_hand}
    contenders = {"gpuferry": lambda ids: up(table, rows=ids), aim.against: baselines[aim.against]}
    # PyTorch's threads spin for some milliseconds after `index_select`, on the workers' cores.
    yield Case(name, count * width, draw, contenders, aim, 21, idle=50e-3)


CASES: dict[str, Callable[[str], Iterator[Case]]] = {
    "16 MiB up": lambda name: flat(name, 16 * MIB, 0.70),
    "64 MiB up": lambda name: flat(name, 64 * MIB, 0.82),
    "256 MiB up": lambda name: flat(name, 256 * MIB, 0.92),
    "256 MiB up, 4 workers": lambda name: flat(name, 256 * MIB, 0.60, workers=4),
    "256 MiB under pin, on one core": lambda name: flat(name, 256 * MIB, 0.97, True, workers=1),
    "256 MiB, beside pinning it for one copy": lambda name: pinned_once(name, 256 * MIB),
    "float64 as float32": lambda name: converted(name, torch.float64, torch.float32, 1.25),
    "float32 as bfloat16": lambda name: converted(name, torch.float32, torch.bfloat16, 1.25),
    "uint8 as float32": lambda name: converted(name, torch.uint8, torch.float32, 0.9),
    "65,536 rows of 4 KiB": lambda name: gathered(name, 65536, 4 * KIB, Aim("link", 0.7)),
    "131,072 rows of 512 B": lambda name: gathered(name, 131072, 512, Aim("index_select", 1 / 0.7)),
}

if __name__ == "__main__":
    print(f"{gpuferry.get_device()!r}, PyTorch {torch.__version__}")
    for name, cases in CASES.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            for case in cases(name):
                report(case)
