"""Times contenders fairly, and prints the result."""

import dataclasses
import gc
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

OURS, PEERS = "gpuferry", ("torch", "cupy")


@dataclasses.dataclass
class Aim:
    """Bounds our rate as a multiple of one contender's, or of the faster peer's."""

    against: str
    least: float


@dataclasses.dataclass
class Case:
    name: str
    useful_bytes: int
    # Gives a run's arguments, and a check of its result. Every run gets other data.
    draw: Callable[[], tuple[Any, Callable[[Any], bool]]]
    contenders: dict[str, Callable[[Any], Any]]
    aim: Aim
    rounds: int = 9
    # Seconds before each run, in which gpuferry's workers go to sleep, so that waking them counts.
    idle: float = 500e-6


def measure(case: Case, collects: bool = True) -> dict[str, tuple[float, float]]:
    """Each contender's median and first time, in seconds. They take turns in a shuffled order."""
    times: dict[str, list[float]] = {name: [] for name in case.contenders}
    order, shuffler = list(case.contenders), random.Random(0)
    for _ in range(1 + case.rounds):
        for name in order:
            # The peers take most of the time, and vary least.
            if len(times[name]) > 3 and sum(times[name][1:]) > 0.4:
                continue
            arguments, is_right = case.draw()
            torch.cuda.synchronize()
            idle_since = time.perf_counter()
            while time.perf_counter() - idle_since < case.idle:
                pass
            started = time.perf_counter()
            result = case.contenders[name](arguments)
            torch.cuda.synchronize()
            times[name].append(time.perf_counter() - started)
            if not is_right(result):
                raise SystemExit(f"{case.name}: {name} gave wrong bytes")
            del result
        shuffler.shuffle(order)
    if collects:
        gc.collect()
    return {name: (statistics.median(each[1:]), each[0]) for name, each in times.items()}


def report(case: Case) -> None:
    times = measure(case)
    baselines = PEERS if case.aim.against == "peers" else (case.aim.against,)
    baseline = min(times[name][0] for name in baselines)
    print(f"\n{case.name}: aim {case.aim.least:.2f} × {case.aim.against}")
    for name, (median, first) in times.items():
        ratio = baseline / median
        verdict = ("met" if ratio >= case.aim.least else "missed") if name.startswith(OURS) else ""
        print(
            f"  {name:16} {case.useful_bytes / median / 1e9:7.2f} GB/s {median * 1e3:9.3f} ms"
            f" (first {first * 1e3:8.2f}) {ratio:6.2f} × {verdict}",
            flush=True,
        )
