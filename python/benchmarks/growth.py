"""What a fork costs after large downloads, and how calls grow with their number of arrays."""

import functools
import os
import statistics
import time
import warnings
from collections.abc import Callable

import numpy as np

import gpuferry

MIB, ROUNDS = 1 << 20, 7
generator = np.random.default_rng(0)


def fork() -> float:
    """Until the child runs, and has ended."""
    started = time.perf_counter()
    if os.fork() == 0:
        os._exit(0)
    os.wait()
    return time.perf_counter() - started


def forks() -> None:
    def median() -> float:
        return statistics.median(fork() for _ in range(ROUNDS)) * 1e3

    x = generator.integers(0, 256, 256 * MIB, "u1")
    d = gpuferry.to_device(x)
    before = median()
    results = [gpuferry.to_host(d) for _ in range(8)]
    live = median()
    if not all(np.array_equal(each, x) for each in results):
        raise SystemExit("a result has wrong bytes")
    del results
    dropped = median()
    print(f"A fork: {before:.1f} ms before 2 GiB of results, and {live:.1f} ms while they live")
    print(
        f"  {dropped:.1f} ms after they were dropped: {dropped / before:.2f} ×, aim 2", flush=True
    )


def pinned_arrays(count: int, are_idle: bool) -> float:
    if not are_idle:
        gpuferry.trim()
    started = time.perf_counter()
    arrays = [gpuferry.pinned_empty(4) for _ in range(count)]
    elapsed = time.perf_counter() - started
    if len({each.ctypes.data for each in arrays}) < count:
        raise SystemExit("two pinned arrays share their memory")
    del arrays
    gpuferry.get_device().synchronize()
    return elapsed


def operands(count: int) -> float:
    inputs = [generator.random((64, 16), "f4") for _ in range(count)]
    outs = [np.empty_like(each) for each in inputs]
    started = time.perf_counter()
    gpuferry.map_chunks(lambda *chunks: chunks, *inputs, out=outs, chunk=16)
    elapsed = time.perf_counter() - started
    if not np.array_equal(inputs, outs):
        raise SystemExit("map_chunks gave wrong bytes")
    return elapsed


def compare(name: str, measure: Callable[[int], float], count: int, rounds: int) -> None:
    pairs = [(measure(count // 10), measure(count)) for _ in range(1 + rounds)]
    small, large = (statistics.median(each[1:]) * 1e3 for each in zip(*pairs, strict=True))
    print(f"  {count:6} {name:32} {small:8.1f} {large:9.1f} {large / small:6.1f} ×", flush=True)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*fork")
    print(repr(gpuferry.get_device()))
    forks()
    print("A tenth and the whole, in ms. The aim is 12 ×.")
    compare("operands of map_chunks, each way", operands, 1000, ROUNDS)
    compare("pinned arrays, reused", functools.partial(pinned_arrays, are_idle=True), 30_000, 3)
    compare("pinned arrays, new", functools.partial(pinned_arrays, are_idle=False), 30_000, 1)
