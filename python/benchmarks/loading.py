"""Times `load` beside other loaders of safetensors files. Needs a GPU, and 27 GB of disk."""

import argparse
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from subprocess import PIPE
from typing import Any

import llama_weights
import page_cache
import safetensors.torch
import torch
from contest import OURS, Aim, Case, measure
from llama_weights import Weights

import gpuferry

Loader = Callable[[list[Path]], Weights]
PLAIN = "safetensors"
# Ends the names of peers that bypass the page cache, and so compete only from the disk.
DIRECT = "_direct"
READY = "ready"
PARTS = ["cached", "first", "growth", "small", "disk"]


def loaders(peers: str | None) -> dict[str, Loader]:
    return {
        OURS: lambda files: gpuferry.load(files[0].parent, using="torch"),
        PLAIN: lambda files: {
            name: tensor
            for file in files
            for name, tensor in safetensors.torch.load_file(file, "cuda").items()
        },
        **(runpy.run_path(peers)["LOADERS"] if peers else {}),
    }


def store(folder: Path, shards: list[Weights]) -> list[Path]:
    """With the safetensors package, so that no loader gets a layout of its own choice."""
    folder.mkdir()
    files = [folder / f"{at}.safetensors" for at in range(len(shards))]
    places: dict[str, str] = {}
    for file, shard in zip(files, shards, strict=True):
        safetensors.torch.save_file(shard, file)
        places |= dict.fromkeys(shard, file.name)
    if len(files) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    os.sync()
    return files


def compare(
    name: str, contenders: dict[str, Loader], files: list[Path], weights: Weights, is_cold: bool
) -> dict[str, float]:
    """Prints each one's median time, and gives those with the fastest first."""

    size = llama_weights.size_of(weights)

    def draw() -> tuple[list[Path], Callable[[Any], bool]]:
        for file in files if is_cold else []:
            page_cache.evict(file)
        before = page_cache.bytes_read_from_disk()

        def is_right(loaded: Weights) -> bool:
            read = page_cache.bytes_read_from_disk() - before
            if is_cold and read < 0.99 * size:
                print(f"Not valid: a run read only {read} of {size} bytes from the disk")
            are_equal = llama_weights.are_equal(loaded, weights)
            # The next run may get this memory, and must not find the right bytes there.
            torch._foreach_zero_(list(loaded.values()))
            return are_equal

        return files, is_right

    times = measure(Case(name, size, draw, contenders, Aim("peers", 1), 3 if is_cold else 7))
    medians = dict(
        sorted(((key, each[0]) for key, each in times.items()), key=lambda each: each[1])
    )
    print(f"\n{name}")
    for key, median in medians.items():
        print(f"  {key:28} {median * 1e3:8.1f} ms {size / median / 1e9:6.2f} GB/s", flush=True)
    return medians


def judge(what: str, ratio: float, most: float) -> None:
    print(
        f"  {what}: {ratio:.2f}, aim {most:.2f}, {'met' if ratio <= most else 'missed'}", flush=True
    )


def judge_beside_peers(times: dict[str, float], most: float) -> None:
    fastest = min(seconds for name, seconds in times.items() if name != OURS)
    judge("time beside the fastest peer's", times[OURS] / fastest, most)


def link_seconds(size: int) -> float:
    pinned = torch.zeros(256 << 20, dtype=torch.uint8).pin_memory()
    there, times = pinned.cuda(), []
    for _ in range(5):
        started = time.perf_counter()
        there.copy_(pinned)
        times.append(time.perf_counter() - started)
    return min(times) * size / len(pinned)


def sums_of(weights: Weights) -> int:
    """A check of the bytes that another process can make."""
    return sum(int(each.view(torch.int16).sum(dtype=torch.int64)) for each in weights.values())


def in_new_processes(
    names: list[str], files: list[Path], sums: int, peers: str | None
) -> dict[str, list[float]]:
    """Each one's first call's time, its fastest later one's, and the growth of its peak memory.

    They start together, since imports are slow, and then load in turn.
    """
    line = [sys.executable, __file__, "--peers", peers or "", "--alone"]
    processes = {
        name: subprocess.Popen([*line, name, *map(str, files)], stdin=PIPE, stdout=PIPE, text=True)
        for name in names
    }
    for name, process in processes.items():
        if f"{READY}\n" not in (process.stdout or ()):
            raise SystemExit(f"{name} did not start")
    figures = {}
    for name, process in processes.items():
        *figures[name], found = json.loads(process.communicate("\n")[0].splitlines()[-1])
        if found != [sums] * len(found):
            raise SystemExit(f"{name} gave wrong bytes")
    return figures


def peak_memory() -> int:
    """`getrusage` would give the parent's."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def run_alone(loader: Loader, files: list[Path]) -> None:
    sums_of({"": torch.zeros(1, dtype=torch.int16, device="cuda")})
    print(READY, flush=True)
    input()
    before, times, sums = peak_memory(), [], []
    for _ in range(3):
        started = time.perf_counter()
        loaded = loader(files)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
        sums.append(sums_of(loaded))
        for tensor in loaded.values():
            tensor.zero_()
        del loaded
    print(json.dumps([times[0], min(times[1:]), peak_memory() - before, sums]))


def from_the_cache(
    folder: Path, whole: list[Path], weights: Weights, cached: dict[str, Loader]
) -> None:
    names, size = list(weights), llama_weights.size_of(weights)
    shards = store(
        folder / "shards", [{name: weights[name] for name in names[at::4]} for at in range(4)]
    )
    for name, files in ("Cached, in 4 shards", shards), ("Cached, in one file", whole):
        times, link = compare(name, cached, files, weights, False), link_seconds(size)
        judge_beside_peers(times, 0.85)
        judge(f"time beside the link's {link * 1e3:.1f} ms", times[OURS] / link, 1 / 0.75)


def first_calls(whole: list[Path], weights: Weights, names: list[str], peers: str | None) -> None:
    print("\nThe first call of a process")
    alone = in_new_processes(names, whole, sums_of(weights), peers)
    for name, (first, *_) in alone.items():
        print(f"  {name:28} {first * 1e3:8.1f} ms", flush=True)
    judge_beside_peers({name: figures[0] for name, figures in alone.items()}, 0.85)


def growth(folder: Path, whole: list[Path], weights: Weights) -> None:
    print("\nTen times the model")
    copies = [{f"{at}.{name}": each for name, each in weights.items()} for at in range(10)]
    large, sums = store(folder / "large", copies), sums_of(weights)
    _, model_seconds, model_memory = in_new_processes([OURS], whole, sums, None)[OURS]
    _, seconds, memory = in_new_processes([OURS], large, 10 * sums, None)[OURS]
    judge("time beside the model's", seconds / model_seconds, 11)
    print(f"  host memory: {memory / 1e6:.0f} MB, and {model_memory / 1e6:.0f} for the model")


def small_tensors(folder: Path) -> None:
    small = {f"part.{at}": torch.randn(256 + at % 999, device="cuda") for at in range(20_000)}
    files = store(folder / "small", [small])
    times = compare("20,000 small tensors", loaders(None), files, small, False)
    judge("time beside that of safetensors", times[OURS] / times[PLAIN], 0.5)


def run_parts(parts: list[str], folder: Path, weights: Weights, peers: str | None) -> None:
    contenders, whole = loaders(peers), store(folder / "whole", [weights])
    cached = {name: each for name, each in contenders.items() if not name.endswith(DIRECT)}
    if "cached" in parts:
        from_the_cache(folder, whole, weights, cached)
    if "first" in parts:
        first_calls(whole, weights, list(cached), peers)
    if "growth" in parts:
        growth(folder, whole, weights)
    if "small" in parts:
        small_tensors(folder)
    if "disk" in parts:
        judge_beside_peers(compare("From the disk", contenders, whole, weights, True), 1.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", help="a model of 16-bit weights, in place of random ones")
    parser.add_argument("--folder", help="where to put the files, on the disk to measure")
    parser.add_argument("--peers", help="a Python file whose LOADERS load a list of files, by name")
    parser.add_argument("--alone", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.alone:
        name, *files = options.alone
        run_alone(loaders(options.peers)[name], list(map(Path, files)))
        return
    weights = gpuferry.load(options.model, using="torch") if options.model else llama_weights.draw()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        run_parts(options.parts, Path(folder), weights, options.peers)


main()
