"""Each size beside PyTorch's plain call: on few cores, and on cores that others keep busy.

It needs a GPU. Arguments pick the numbers of cores, or "busy".
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from contest import Aim, Case, measure, report

import gpuferry

KIB, MIB = 1 << 10, 1 << 20
SIZES = [4 * KIB << power for power in (0, 2, 4, 5, 6, 7, 8, 9, 10, 11, 12, 14, 16, 18)]
SLACK, IDLE = 16 * MIB, 2e-3
# Ours may take this share of the plain call's time, and these seconds more.
MOST_RATIO, MOST_EXTRA = 1.1, 10e-6

generator = np.random.default_rng(0)


class Data:
    def __init__(self, largest: int) -> None:
        self.on_gpu = torch.randint(256, (largest + SLACK,), dtype=torch.uint8, device="cuda")
        self.on_host, self.out = gpuferry.to_host(self.on_gpu).copy(), np.ones(largest, "u1")

    def case(
        self, name: str, size: int, pick: Callable[[slice], Any], **contenders: Callable[[Any], Any]
    ) -> Case:
        def draw() -> tuple[Any, Callable[[Any], bool]]:
            start = int(generator.integers(SLACK // 256)) * 256
            part = slice(start, start + size)
            return pick(part), lambda got: torch.equal(on_gpu(got), self.on_gpu[part])

        rounds = 41 if size <= 4 * MIB else 9 if size <= 64 * MIB else 3
        return Case(name, size, draw, contenders, Aim("torch", 1 / 1.2), rounds, IDLE)

    def upload(self, size: int) -> Case:
        return self.case(
            "up",
            size,
            self.on_host.__getitem__,
            gpuferry=lambda x: gpuferry.to_device(x, using="torch"),
            torch=lambda x: torch.from_numpy(x).cuda(),
        )

    def cases(self, size: int) -> Iterator[Case]:
        out, pick = self.out[:size], self.on_gpu.__getitem__
        yield self.upload(size)
        yield self.case(
            "down, new", size, pick, gpuferry=gpuferry.to_host, torch=lambda d: d.cpu().numpy()
        )
        yield self.case(
            "down, into out",
            size,
            pick,
            gpuferry=lambda d: gpuferry.to_host(d, out=out),
            torch=lambda d: torch.from_numpy(out).copy_(d),
        )


def on_gpu(array: Any) -> Any:
    return torch.as_tensor(array, device="cuda")


def compare_sizes() -> None:
    data, worst = Data(SIZES[-1]), 0.0
    print(f"\n{len(os.sched_getaffinity(0))} cores; µs for gpuferry / PyTorch, and * for a miss")
    for size in SIZES:
        print(f"{size // KIB:8} KiB", end="")
        for case in data.cases(size):
            times = measure(case, collects=False)
            ours, plain = times["gpuferry"][0], times["torch"][0]
            ratio = (ours - MOST_EXTRA) / plain
            worst, mark = max(worst, ratio), "*" if ratio > MOST_RATIO else " "
            print(f"   {case.name} {ours * 1e6:7.0f} / {plain * 1e6:6.0f}{mark}", end="")
        print(flush=True)
    print(f"At worst {worst:.2f} × PyTorch's time and 10 µs; the aim is {MOST_RATIO}")


@contextlib.contextmanager
def every_core_busy() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            command = [sys.executable, "-uSc", "print()\nwhile True: pass"]
            spinner = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(spinner.kill)
            assert spinner.stdout is not None and spinner.stdout.readline()
        yield


def compare_on_busy_cores() -> None:
    data = Data(256 * MIB)
    with every_core_busy():
        for size in 4 * MIB, 16 * MIB, 256 * MIB:
            case = data.upload(size)
            case.name = f"{size // MIB} MiB up, with every core busy"
            report(case)


if __name__ == "__main__":
    if sys.argv[1:] == ["--here"]:
        compare_sizes()
        sys.exit()
    for choice in sys.argv[1:] or ["1", "2", "4", "16", "busy"]:
        if choice == "busy":
            compare_on_busy_cores()
        else:
            cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[: int(choice)]))
            subprocess.run(["taskset", "-c", cores, sys.executable, __file__, "--here"], check=True)
