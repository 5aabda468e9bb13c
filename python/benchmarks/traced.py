"""What a trace that is being recorded adds to a small copy."""

import contextlib
import random
import statistics
import time

import numpy as np

import gpuferry

ROUNDS, COPIES, SIZE = 51, 100, 4 << 10

generator, shuffler = np.random.default_rng(0), random.Random(0)
outs = [gpuferry.to_device(np.zeros(SIZE, np.uint8)) for _ in range(COPIES)]


def seconds_per_copy(is_traced: bool) -> float:
    sources = generator.integers(0, 256, (COPIES, SIZE), np.uint8)
    with gpuferry.trace() if is_traced else contextlib.nullcontext():
        started = time.perf_counter()
        for source, out in zip(sources, outs, strict=True):
            gpuferry.to_device(source, out=out)
        elapsed = time.perf_counter() - started
    if not np.array_equal(gpuferry.to_host(outs), sources):
        raise SystemExit("a copy gave wrong bytes")
    return elapsed / COPIES


times: dict[bool, list[float]] = {False: [], True: []}
for _ in range(1 + ROUNDS):
    for is_traced in shuffler.sample(list(times), 2):
        times[is_traced].append(seconds_per_copy(is_traced))
plain, traced = (statistics.median(each[1:]) * 1e6 for each in times.values())
print(repr(gpuferry.get_device()))
print(f"An upload of 4 KiB takes {plain:.1f} µs, and {traced:.1f} µs while it is traced")
