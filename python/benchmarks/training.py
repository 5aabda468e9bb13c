"""Steps a second of a small training loop, fed in three ways. Needs a GPU."""

import random
import statistics
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

import gpuferry

BATCH, STEPS, EPOCHS = 128, 60, 9

images = torch.randint(256, (BATCH * STEPS, 3, 128, 128), dtype=torch.uint8).float()
labels = torch.randint(10, (BATCH * STEPS,))
expected = sum(part.cuda().sum(dtype=torch.float64) for part in images.split(BATCH)) + labels.sum()
model = torch.nn.Sequential(
    torch.nn.Conv2d(3, 32, 4, 4),
    torch.nn.ReLU(),
    torch.nn.Conv2d(32, 64, 3, 2),
    torch.nn.ReLU(),
    torch.nn.Flatten(),
    torch.nn.LazyLinear(10),
).cuda()
model(images[:1].cuda())
optimizer = torch.optim.SGD(model.parameters(), 1e-3)


class ByHand:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[list[Any]]:
        for batch in self.loader:
            yield [each.cuda(non_blocking=self.loader.pin_memory) for each in batch]


def steps_per_second(batches: Iterable[Any]) -> float:
    started, total = time.perf_counter(), torch.zeros((), dtype=torch.float64, device="cuda")
    for x, y in batches:
        total += x.sum(dtype=torch.float64) + y.sum()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x / 255), y).backward()
        optimizer.step()
    if total != expected:
        raise SystemExit("the batches held wrong values")
    return STEPS / (time.perf_counter() - started)


def compare(title: str, dataset: Any, **settings: Any) -> None:
    feeds: dict[str, Iterable[Any]] = {
        "prefetch": gpuferry.prefetch(DataLoader(dataset, **settings), using="torch"),
        "plain": ByHand(DataLoader(dataset, **settings)),
        "pin_memory": ByHand(DataLoader(dataset, pin_memory=True, **settings)),
    }
    rates: dict[str, list[float]] = {name: [] for name in feeds}
    shuffler = random.Random(0)
    for _ in range(1 + EPOCHS):
        for name in shuffler.sample(list(feeds), len(feeds)):
            rates[name].append(steps_per_second(feeds[name]))
    print(title, {name: round(statistics.median(each[1:])) for name, each in rates.items()})


if __name__ == "__main__":
    print(f"Steps a second with batches of {images[:BATCH].nbytes >> 20} MiB")
    ready = list(zip(images.split(BATCH), labels.split(BATCH), strict=True))
    compare("Batches ready in memory:", ready, batch_size=None)
    compare(
        "Shuffled by 4 workers:",
        TensorDataset(images, labels),
        batch_size=BATCH,
        shuffle=True,
        num_workers=4,
        persistent_workers=True,
    )
