"""Checks `gpuferry run` against NumPy, on the device that GPUFERRY_DEVICE chooses.

It always tries generated arrays, and on a GPU the example kernels too.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Outcome = tuple[str, bool]

ADDED = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8", "c8", "c16"]
COPIED = ["?", "f2", "longdouble", "clongdouble"]
REGIONS: dict[str, Any] = {
    ":": np.s_[:],
    "10:50,:,::2": np.s_[10:50, :, ::2],
    "-3:2:-2,1": np.s_[-3:2:-2, 1],
    "...,::-3": np.s_[..., ::-3],
}
CHUNK_ROWS = [None, 1, 7]
RANDOM = np.random.default_rng(1)


class Runner:
    def __init__(self, command: Path, folder: Path) -> None:
        self.command = command
        self.folder = folder

    def report(self, *arguments: str | Path) -> Any:
        line = [self.command, *arguments, "--json"]
        return json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)

    def save(self, name: str, array: Array) -> Path:
        np.save(self.folder / name, array)
        return self.folder / name

    def gives(self, expected: Array, *arguments: str | Path) -> bool:
        self.report("run", *arguments, "-o", self.folder / "out.npy")
        actual = np.load(self.folder / "out.npy")
        same_type = actual.dtype == expected.dtype.newbyteorder("=")
        return bool(same_type and np.array_equal(actual, expected, equal_nan=True))


def random_array(name: str, shape: tuple[int, ...]) -> Array:
    dtype = np.dtype(name)
    if dtype.kind in "iub":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return RANDOM.integers(low, high, shape, dtype=dtype, endpoint=True)
    imaginary = 1j * RANDOM.normal(size=shape) if dtype.kind == "c" else 0
    return np.asarray(RANDOM.normal(size=shape) + imaginary).astype(dtype)


def generated(runner: Runner) -> Iterator[Outcome]:
    for name in ADDED + COPIED:
        a, b = (random_array(name, (7, 2003, 5)) for _ in range(2))
        awkward = runner.save("a.npy", np.asfortranarray(a.astype(a.dtype.newbyteorder(">"))))
        if name in ADDED:
            yield f"add {name}", runner.gives(a + b, "add", awkward, runner.save("b.npy", b))
            yield f"smooth {name}", runner.gives(smoothed(a), "smooth", awkward)
        else:
            yield f"copy {name}", runner.gives(a, "copy", awkward)
    volume = random_array("i2", (58, 31, 24))
    for name, array in [("c.npy", volume), ("fortran.npy", np.asfortranarray(volume))]:
        yield from regions(runner, runner.save(name, array))


def neighbours(array: Array) -> tuple[Array, Array]:
    """The rows before and after each, with the edge repeated."""
    return np.concatenate([array[:1], array[:-1]]), np.concatenate([array[1:], array[-1:]])


def smoothed(array: Array) -> Array:
    wide = array.real.astype("f8")
    before, after = neighbours(wide)
    return np.asarray((before + wide + after) / 3).astype("f4")


def regions(runner: Runner, path: Path) -> Iterator[Outcome]:
    array = np.load(path)
    for text, index in REGIONS.items():
        if text.count(",") >= array.ndim:
            continue
        for rows in CHUNK_ROWS:
            options = [str(path), "--region", text, *(["--chunk-rows", str(rows)] if rows else [])]
            name = f"{path.name}[{text}] by {rows}"
            yield f"copy {name}", runner.gives(array[index], "copy", *options)
            if array.dtype.kind != "b":
                yield f"smooth {name}", runner.gives(smoothed(array[index]), "smooth", *options)


def user_kernel(runner: Runner, source: Path) -> Iterator[Outcome]:
    image = random_array("u1", (3001, 4000, 3))
    weights = np.arange(len(image), 0, -1, dtype="f4")[:, None, None]
    expected = image.astype("f4") * np.float32(0.5) * weights
    path = runner.save("a.npy", np.asfortranarray(image))
    common = ["--out-dtype", "f4", "--arg", "f4:0.5"]
    yield source.name, runner.gives(expected, source, path, *common)
    ptx, options = source.with_suffix(".ptx"), ["--entry", "shade", "--chunk-rows", "7"]
    yield ptx.name, runner.gives(expected, ptx, path, *common, *options)

    heights = random_array("f4", (9001, 4000))
    path, (before, after) = runner.save("a.npy", heights), neighbours(heights)
    for options in [["--halo", "1"], ["--halo", "5", "--chunk-rows", "3"]]:
        right = runner.gives(after - before, source.with_name("slope.cu"), path, *options)
        yield f"slope.cu {' '.join(options)}", right


def large_sum(runner: Runner, gibibytes: int) -> Outcome:
    paths = [runner.folder / name for name in ("a.npy", "b.npy", "out.npy")]
    for path in paths[:2]:
        np.save(path, RANDOM.random((gibibytes << 14, 1 << 14), dtype=np.float32))
    report = runner.report("run", "add", *paths[:2], "-o", paths[2], "--device-budget", "256MiB")
    print(json.dumps(report["results"]))
    a, b, out = (np.load(path, mmap_mode="r") for path in paths)
    blocks = (slice(row, row + 1024) for row in range(0, len(a), 1024))
    right = out.shape == a.shape and all(np.array_equal(out[i], a[i] + b[i]) for i in blocks)
    within_budget = report["results"][1]["device_bytes"] <= 256 << 20
    return f"add of two {gibibytes} GiB files", right and within_budget


def outcomes(runner: Runner, arguments: argparse.Namespace) -> Iterator[Outcome]:
    yield from generated(runner)
    for path in arguments.files:
        yield f"copy {path.name}", runner.gives(np.load(path), "copy", path)
        if np.load(path, mmap_mode="r").shape[0] > 50:
            yield from regions(runner, path)
    if runner.report("info")["device"]["kind"] == "cuda":
        yield from user_kernel(runner, arguments.kernel)
    if arguments.large:
        yield large_sum(runner, arguments.large)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", type=Path, help="the gpuferry program")
    parser.add_argument("kernel", type=Path, help="shade.cu, with shade.ptx and slope.cu")
    parser.add_argument("files", type=Path, nargs="*", help=".npy files to try too")
    parser.add_argument("--large", type=int, metavar="GIB", help="also add two files of this size")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = list(outcomes(Runner(arguments.command.resolve(), Path(folder)), arguments))
    wrong = [name for name, right in results if not right]
    print(f"{len(results) - len(wrong)} passed, {len(wrong)} failed")
    if wrong:
        sys.exit(f"differs from NumPy: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
