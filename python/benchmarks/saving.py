"""Times `save` and `save_async` beside safetensors and PyTorch. Needs a GPU.

The files go into the folder that is given, or else into the temporary one.
"""

import os
import random
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llama_weights
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from llama_weights import Weights

import gpuferry
from gpuferry.torch import CheckpointStager

ROUNDS = 3

warnings.filterwarnings("ignore", "torch.distributed is")
weights = llama_weights.draw()
matrices = [each for each in weights.values() if each.dim() == 2]


def train() -> None:
    """A step that reads and changes all weights, and ends with a wait as a logged loss does."""
    for matrix in matrices:
        matrix.new_ones(4096, matrix.shape[1]) @ matrix.T
    torch._foreach_add_(list(weights.values()), random.choice([-0.01, 0.01]))
    torch.cuda.synchronize()


def seconds_of(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def time_lost(start: Callable[[Path], Any]) -> Callable[[Path], float]:
    """From the start of a save to its end, less the time of the steps that were made meanwhile."""

    def measure(path: Path) -> float:
        started, steps = time.perf_counter(), 0
        saving = start(path)
        while not (steps and saving.done()):
            train()
            steps += 1
        elapsed = time.perf_counter() - started
        saving.result()
        return elapsed - sum(seconds_of(train) for _ in range(steps))

    return measure


def save_file_and_sync(path: Path) -> None:
    safetensors.torch.save_file(weights, path)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def read(path: Path) -> Weights:
    if path.is_file():
        return safetensors.torch.load_file(path, "cuda")
    loaded = {name: torch.zeros_like(each) for name, each in weights.items()}
    dcp.load(loaded, checkpoint_id=path)
    return loaded


def compare(title: str, ways: dict[str, Callable[[Path], float]], most: float) -> None:
    """The first way is judged beside the second."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(1 + ROUNDS):
        for name in random.sample(list(ways), len(ways)):
            folder = Path(tempfile.mkdtemp(dir=sys.argv[1] if len(sys.argv) > 1 else None))
            train()
            expected = {key: each.clone() for key, each in weights.items()}
            torch.cuda.synchronize()
            times[name].append(ways[name](folder / "saved"))
            if not llama_weights.are_equal(read(folder / "saved"), expected):
                raise SystemExit(f"{name} saved wrong bytes")
            print(f"  one run of {name}: {times[name][-1] * 1e3:.1f} ms", file=sys.stderr)
            shutil.rmtree(folder)
            os.sync()
    medians = [statistics.median(each[1:]) for each in times.values()]
    ratio = medians[0] / medians[1]
    print(f"\n{title}: {ratio:.2f}, aim {most:.2f}, {'met' if ratio <= most else 'missed'}")
    for (name, each), median in zip(times.items(), medians, strict=True):
        print(f"  {name:28} {median * 1e3:8.1f} ms (first {each[0] * 1e3:8.1f})", flush=True)


def with_dcp(path: Path, stager: Any = None) -> Any:
    saving = dcp.async_save(weights, checkpoint_id=path, async_stager=stager)
    return getattr(saving, "upload_completion", saving)


random.seed(0)
compare(
    "Training time lost to one save",
    {
        "save_async": time_lost(lambda path: gpuferry.save_async(path, weights)),
        "dcp.async_save": time_lost(with_dcp),
        "with CheckpointStager": time_lost(lambda path: with_dcp(path, CheckpointStager())),
        "snapshot_on_host": time_lost(
            lambda path: gpuferry.save_async(path, weights, snapshot_on_host=True)
        ),
    },
    0.15,
)
compare(
    "A durable save",
    {
        "save": lambda path: seconds_of(lambda: gpuferry.save(path, weights)),
        "save_file and fsync": lambda path: seconds_of(lambda: save_file_and_sync(path)),
    },
    1,
)
