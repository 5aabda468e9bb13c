"""gpuferry beside PyTorch's and CuPy's plain calls, and PyTorch's hand-tuned form. Needs a GPU.

Arguments pick the cases whose names hold them.
"""

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np
import torch
from contest import Aim, Case, report

import gpuferry

MIB = 1 << 20
# In floats.
LARGEST, SLACK = 256 * MIB, 4 * MIB
Check = Callable[[Any], bool]

generator = np.random.default_rng(0)
on_gpu = torch.rand(LARGEST + SLACK, device="cuda")
data = on_gpu.cpu().numpy().copy()
pinned = torch.from_numpy(data).pin_memory()
landing = torch.empty(LARGEST, pin_memory=True)


def some(count: int) -> slice:
    start = int(generator.integers(SLACK // 64)) * 64
    return slice(start, start + count)


def are_equal(result: Any, expected: Any) -> bool:
    return bool(torch.equal(torch.as_tensor(result, device="cuda"), expected))


def tuned_up(x: Any) -> Any:
    return torch.from_numpy(x).pin_memory().cuda(non_blocking=True)


def uploaders() -> dict[str, Callable[[Any], Any]]:
    return {
        "gpuferry": gpuferry.to_device,
        "gpuferry torch": functools.partial(gpuferry.to_device, using="torch"),
        "gpuferry cupy": functools.partial(gpuferry.to_device, using="cupy"),
        "torch": lambda x: torch.from_numpy(x).cuda(),
        "cupy": cupy.asarray,
        "torch tuned": tuned_up,
    }


def upload(
    name: str, shape: tuple[int, ...], view: Callable[[Any], Any], aim: Aim, dtype: str = "float32"
) -> Case:
    count = math.prod(shape) * np.dtype(dtype).itemsize // 4

    def draw() -> tuple[Any, Check]:
        part = some(count)
        expected = view(on_gpu[part].view(getattr(torch, dtype)).reshape(shape))
        x = view(data[part].view(dtype).reshape(shape))
        return (x, part), lambda result: are_equal(result, expected)

    def on_array(call: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda drawn: call(drawn[0])

    contenders = {name: on_array(call) for name, call in uploaders().items()}
    if aim.against == "link":
        contenders["link"] = lambda drawn: pinned[drawn[1]].cuda(non_blocking=True)
    return Case(name, draw()[0][0].nbytes, draw, contenders, aim, rounds=15)


def download(name: str, count: int, has_out: bool, least: float) -> Case:
    out = np.ones(count, "f4")

    def draw() -> tuple[Any, Check]:
        part = some(count)
        return on_gpu[part], lambda result: are_equal(result, on_gpu[part])

    def tuned_into_out(d: Any) -> Any:
        return torch.from_numpy(out).copy_(landing[:count].copy_(d))

    new: dict[str, Callable[[Any], Any]] = {
        "gpuferry": gpuferry.to_host,
        "torch": lambda d: d.cpu().numpy(),
        "cupy": lambda d: cupy.asarray(d).get(),
        "torch tuned": lambda d: d.to("cpu", non_blocking=True),
    }
    into_out: dict[str, Callable[[Any], Any]] = {
        "gpuferry": lambda d: gpuferry.to_host(d, out=out),
        "torch": lambda d: torch.from_numpy(out).copy_(d),
        "cupy": lambda d: cupy.asarray(d).get(out=out),
        "torch tuned": tuned_into_out,
    }
    contenders = into_out if has_out else new
    contenders["link"] = lambda d: landing[:count].copy_(d, non_blocking=True)
    return Case(name, count * 4, draw, contenders, Aim("link", least), rounds=15)


def many_arrays() -> Case:
    lengths = generator.integers(896, 1152, 8192).tolist()
    starts = np.cumsum([0, *lengths])

    def draw() -> tuple[Any, Check]:
        part = some(int(starts[-1]))
        arrays = [each.copy() for each in np.split(data[part], starts[1:-1])]
        return arrays, lambda results: torch.equal(
            torch.cat([torch.from_dlpack(each) for each in results]), on_gpu[part]
        )

    def in_a_loop(call: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda arrays: [call(each) for each in arrays]

    contenders = {
        name: call if name.startswith("gpuferry") else in_a_loop(call)
        for name, call in uploaders().items()
    }
    contenders["torch tuned"] = lambda arrays: tuned_up(np.concatenate(arrays)).split(lengths)
    return Case(
        "8,192 arrays of about 4 KiB", sum(lengths) * 4, draw, contenders, Aim("peers", 10), 5
    )


def many_tensors_down() -> Case:
    def draw() -> tuple[Any, Check]:
        part = some(4000 * 1024)
        tensors = [each.clone() for each in on_gpu[part].split(1024)]
        return tensors, lambda results: np.array_equal(np.concatenate(results), data[part])

    contenders: dict[str, Callable[[Any], Any]] = {
        "gpuferry": gpuferry.to_host,
        "torch": lambda tensors: [each.cpu() for each in tensors],
    }
    return Case("4,000 tensors of 4 KiB down", 4000 * 4096, draw, contenders, Aim("torch", 4))


def one_small_array() -> Case:
    """Each result is dropped as the next arrives, so that freeing counts too."""

    def draw() -> tuple[Any, Check]:
        part = some(100 * 1024)
        return list(data[part].reshape(100, 1024)), lambda last: are_equal(
            last, on_gpu[part][-1024:]
        )

    def in_turn(call: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda arrays: functools.reduce(lambda _, each: call(each), arrays, None)

    contenders = {name: in_turn(call) for name, call in uploaders().items()}
    return Case(
        "one 4 KiB array, 100 times", 100 * 4096, draw, contenders, Aim("peers", 1 / 1.5), 51
    )


def chunked_sum() -> Case:
    count = 64 * MIB

    def draw() -> tuple[Any, Check]:
        a = some(count)
        b = slice(a.stop, a.stop + count)
        return (data[a], data[b]), lambda result: are_equal(result, on_gpu[a] + on_gpu[b])

    contenders: dict[str, Callable[[Any], Any]] = {
        "gpuferry torch": lambda ab: gpuferry.map_chunks(operator.add, *ab, using="torch"),
        "gpuferry cupy": lambda ab: gpuferry.map_chunks(operator.add, *ab, using="cupy"),
        "torch": lambda ab: operator.add(*(torch.from_numpy(x).cuda() for x in ab)).cpu().numpy(),
        "cupy": lambda ab: operator.add(*map(cupy.asarray, ab)).get(),
        "torch tuned": lambda ab: operator.add(*map(tuned_up, ab)).to("cpu", non_blocking=True),
    }
    return Case("map_chunks of a + b, 256 MiB each", 12 * count, draw, contenders, Aim("peers", 7))


def cases() -> Iterator[Case]:
    for size, count in [("256 MiB", 64 * MIB), ("1 GiB", 256 * MIB)]:
        yield upload(f"to_device, {size}", (count,), lambda x: x, Aim("link", 0.85))
    yield download("to_host, new, 256 MiB", 64 * MIB, False, 0.9)
    yield download("to_host, into out, 256 MiB", 64 * MIB, True, 0.85)
    yield upload("3D crop", (200, 1024, 1024), lambda x: x[:, 100:900, 100:900], Aim("peers", 5))
    yield upload("transposed", (8192, 8192), lambda x: x.T, Aim("peers", 5))
    yield upload("channel of four floats", (8192, 8192, 4), lambda x: x[..., 1], Aim("peers", 2.5))
    yield upload(
        "channel of three bytes", (16384, 16384, 3), lambda x: x[..., 1], Aim("peers", 2.5), "uint8"
    )
    yield many_arrays()
    yield many_tensors_down()
    yield chunked_sum()
    yield one_small_array()


if __name__ == "__main__":
    print(f"{gpuferry.get_device()!r}, PyTorch {torch.__version__}, CuPy {cupy.__version__}")
    for case in cases():
        if any(word in case.name for word in sys.argv[1:] or [""]):
            report(case)
