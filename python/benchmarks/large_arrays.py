"""Times `map_chunks` along any axis and over stores, and `reduce_chunks`. Needs a GPU."""

import argparse
import functools
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy
import dask.array
import h5py
import numpy as np
import zarr

import gpuferry

SIDE, STORE_CHUNKS = 512, (32, 128, 128)

generator = np.random.default_rng(0)
# Sums of these are exact, and they compress about as well as a camera's counts.
volume = generator.integers(0, 4, (SIDE,) * 3, np.uint8).astype(np.float32)


def stencil(x: Any, axes: tuple[int, ...]) -> Any:
    """Adds each element's neighbours along each axis."""
    result = x.copy()
    for axis in axes:
        # Slices keep CuPy's accesses coalesced. With `swapaxes`, its kernels are the limit.
        later, earlier = ((slice(None),) * axis + (part,) for part in np.s_[1:, :-1])
        result[later] += x[earlier]
        result[earlier] += x[later]
    return result


def medians(
    title: str, ways: dict[str, Callable[[], Callable[[], bool]]], rounds: int
) -> dict[str, float]:
    """Each way gives a check of its result. They take turns, each on other data."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(1 + rounds):
        for name in random.sample(list(ways), len(ways)):
            volume[generator.integers(SIDE)] = generator.integers(4)
            started = time.perf_counter()
            is_right = ways[name]()
            times[name].append(time.perf_counter() - started)
            if not is_right():
                raise SystemExit(f"{title}: {name} gave wrong bytes")
    found = {name: statistics.median(each[1:]) for name, each in times.items()}
    print(f"\n{title}")
    for name, median in found.items():
        print(f"  {name:24} {median * 1e3:9.1f} ms", flush=True)
    return found


def judge(what: str, ratio: float, most: float) -> None:
    print(f"  {what}: {ratio:.2f}, aim {most:.2f}, {'met' if ratio <= most else 'missed'}")


def equals(result: Any, expected: Any) -> bool:
    return bool((cupy.asarray(result[...]) == expected).all())


def axes() -> None:
    out = np.zeros_like(volume)

    def along(axis: tuple[int, ...], chunk: int | None = None) -> Callable[[], bool]:
        fn = functools.partial(stencil, axes=axis)
        gpuferry.map_chunks(fn, volume, out=out, axis=axis, halo=1, chunk=chunk, using="cupy")
        return lambda: equals(out, fn(cupy.asarray(volume)))

    ways: dict[str, Callable[[], Callable[[], bool]]] = {
        "axis 0": lambda: along((0,)),
        "the last axis": lambda: along((2,)),
        "default tiles": lambda: along((0, 1, 2)),
        "cubic tiles": lambda: along((0, 1, 2), SIDE // 4),
    }
    times = medians("A stencil over 512 MiB", ways, 5)
    for name in list(ways)[1:]:
        judge(f"{name} beside axis 0", times[name] / times["axis 0"], 2)


def total() -> None:
    values = np.concatenate([volume, volume])
    pinned, there = gpuferry.pinned_empty(values.shape, values.dtype), cupy.asarray(values)

    def summed() -> Callable[[], bool]:
        found = gpuferry.reduce_chunks(
            lambda x: x.sum(dtype=np.float64), values, combine=cupy.add, using="cupy"
        )

        def is_right() -> bool:
            expected = values.sum(dtype=np.float64)
            # The next run gets other data.
            values[generator.integers(len(values))] += 1
            return bool(found == expected)

        return is_right

    def link() -> Callable[[], bool]:
        there.set(pinned)
        cupy.cuda.runtime.deviceSynchronize()
        return lambda: equals(pinned, there)

    times = medians("A sum of 1 GiB", {"gpuferry": summed, "the link": link}, 5)
    judge("time beside the link's", times["gpuferry"] / times["the link"], 1 / 0.8)


def new_store(path: Path, kind: str, is_compressed: bool, rows: int = SIDE) -> Any:
    options = {"shape": (rows, SIDE, SIDE), "dtype": volume.dtype, "chunks": STORE_CHUNKS}
    if kind == "Zarr":
        return zarr.create_array(path, compressors="auto" if is_compressed else None, **options)
    compression = "lzf" if is_compressed else None
    return h5py.File(path, "w").create_dataset("x", compression=compression, **options)


def read_and_write(source: Any, out: Any) -> None:
    for start in range(0, source.shape[0], STORE_CHUNKS[0]):
        out[start : start + STORE_CHUNKS[0]] = source[start : start + STORE_CHUNKS[0]]


def stores(folder: Path, kind: str, is_compressed: bool) -> None:
    source, out = (new_store(folder / name, kind, is_compressed) for name in ("in", "out"))
    source[...], original = volume, cupy.asarray(volume)

    def checked(run: Callable[[int], object]) -> Callable[[], Callable[[], bool]]:
        def way() -> Callable[[], bool]:
            added = int(generator.integers(1, 999))
            run(added)
            return lambda: equals(out, original + added * (run is not alone))

        return way

    def alone(_: int) -> None:
        read_and_write(source, out)

    def with_dask(added: int) -> None:
        blocks = dask.array.from_array(source, (STORE_CHUNKS[0], -1, -1))
        mapped = blocks.map_blocks(lambda x: (cupy.asarray(x) + added).get(), dtype=out.dtype)
        mapped.store(out, lock=False)

    def ours(added: int) -> None:
        gpuferry.map_chunks(lambda x: x + added, source, out=out, using="cupy")

    runs = {"gpuferry": ours, "reading and writing": alone, "Dask with CuPy": with_dask}
    title = f"{kind} to {kind}, 512 MiB, {'compressed' if is_compressed else 'plain'}"
    times = medians(title, {name: checked(run) for name, run in runs.items()}, 3)
    judge("time beside reading and writing", times["gpuferry"] / times["reading and writing"], 1.15)


def resident_bytes() -> int:
    return 4096 * int(Path("/proc/self/statm").read_text().split()[1])


def growth(folder: Path) -> None:
    print("\nTen times the data, from HDF5 to HDF5")
    times = []
    for copies in 1, 1, 10:
        source, out, copy = (
            new_store(Path(tempfile.mkdtemp(dir=folder)) / "x", "HDF5", False, copies * SIDE)
            for _ in range(3)
        )
        for start in range(0, copies * SIDE, SIDE):
            source[start : start + SIDE] = volume
        # So that pinned memory from an earlier run counts too.
        gpuferry.trim()
        before, peaks = resident_bytes(), [0, 0]

        def doubled(x: Any, before: int = before, peaks: list[int] = peaks) -> Any:
            now = resident_bytes() - before, gpuferry.get_device().memory_stats().device_in_use
            peaks[:] = map(max, peaks, now)
            return x * 2

        started = time.perf_counter()
        gpuferry.map_chunks(doubled, source, out=out, using="cupy")
        times.append(time.perf_counter() - started)
        expected = cupy.asarray(volume) * 2
        if not all(equals(out[at : at + SIDE], expected) for at in range(0, len(out), SIDE)):
            raise SystemExit("ten times the data gave wrong bytes")
        host, device = (each >> 20 for each in peaks)
        print(f"  {copies:2} ×: {times[-1] * 1e3:9.1f} ms, host {host} MiB, device {device} MiB")
        # The file system's own time need not grow in proportion.
        started = time.perf_counter()
        read_and_write(source, copy)
        print(f"        {(time.perf_counter() - started) * 1e3:9.1f} ms reading and writing alone")
    judge("time beside the smaller one's", times[2] / times[1], 11)


PARTS: dict[str, Callable[[Path], None]] = {
    "axes": lambda _: axes(),
    "sum": lambda _: total(),
    "hdf5": lambda folder: stores(folder, "HDF5", False),
    "hdf5-compressed": lambda folder: stores(folder, "HDF5", True),
    "zarr": lambda folder: stores(folder, "Zarr", False),
    "zarr-compressed": lambda folder: stores(folder, "Zarr", True),
    "growth": growth,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--folder", help="where to put the files")
options = parser.parse_args()
random.seed(0)
for part in options.parts:
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        PARTS[part](Path(scratch))
