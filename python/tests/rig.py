"""What the tests share: data, layouts, stalls and child processes."""

import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

import gpuferry

KIB, MIB = 1 << 10, 1 << 20
RACE_SIZES = [4 * KIB, MIB, 64 * MIB]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[2] / "target")).absolute()
COMMAND = os.environ.get("GPUFERRY_TEST_COMMAND", TARGET / "debug/gpuferry")


def random(shape, dtype="u1", seed=0):
    """Any bit patterns, so compare with `assert_same`."""
    dtype, shape = np.dtype(dtype), (shape,) if isinstance(shape, int) else tuple(shape)
    count = math.prod(shape) * dtype.itemsize
    data = np.frombuffer(bytearray(np.random.default_rng(seed).bytes(count)), "u1")
    return (data & 1 if dtype.kind == "b" else data).view(dtype).reshape(shape)


def whole(shape, seed=0):
    """Floats on which every library's arithmetic is exact."""
    return np.random.default_rng(seed).integers(-1000, 1000, shape, "i2").astype("f4")


def native(array):
    array = np.asarray(array)
    return array if array.dtype.isnative else array.byteswap().view(array.dtype.newbyteorder())


def assert_same(actual, expected):
    actual, expected = native(actual), native(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    is_same = actual.tobytes() == expected.tobytes()
    assert is_same


def by_its_library(array):
    """The values, as read without gpuferry where that is possible."""
    if hasattr(array, "cpu"):
        return array.cpu().numpy()
    return array.get() if hasattr(array, "get") else np.asarray(array)


dtypes = st.builds(
    lambda code, order: np.dtype(code).newbyteorder(order),
    st.sampled_from("?bBhHiIqQefdFD"),
    st.sampled_from("<>"),
)
shapes = st.one_of(
    st.lists(st.integers(0, 9), max_size=4),
    st.lists(st.integers(1, 70), min_size=1, max_size=3),
    st.lists(st.integers(1, 2), min_size=7, max_size=10),
).map(tuple)


@st.composite
def placed(draw, shape, dtype, may_repeat=False):
    """An array of any order, steps and alignment, and the bytes that it lies in."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2, -2])) for _ in shape]
    outer = [shape[axis] * abs(steps[axis]) + draw(st.integers(0, 1)) for axis in order]
    skipped = draw(st.integers(0, 3))
    memory = random(skipped + math.prod(outer) * dtype.itemsize, "u1", draw(st.integers(0, 99)))
    array = np.ndarray(outer, dtype, memory, skipped).transpose(np.argsort(order).tolist())
    array = array[(*(slice(None, None, step) for step in steps), ...)]
    array = array[(*(slice(extent) for extent in shape), ...)]
    if dtype.kind == "b":
        memory &= 1
    if may_repeat and shape and draw(st.integers(0, 4)) == 0:
        array = np.broadcast_to(array[..., :1], shape)
    return array, memory


@st.composite
def host_arrays(draw, shapes=shapes, dtypes=dtypes):
    return draw(placed(draw(shapes), draw(dtypes), may_repeat=True))[0]


@st.composite
def cuttings(draw):
    """A shape, and the axes, halos and chunks to cut it into."""
    shape = tuple(draw(st.lists(st.integers(0, 13), min_size=1, max_size=3)))
    axes = draw(st.permutations(range(len(shape))))[: draw(st.integers(1, len(shape)))]
    return shape, {
        "axis": tuple(axis - len(shape) * draw(st.booleans()) for axis in axes),
        "halo": [draw(st.integers(0, 3)) for _ in axes],
        "chunk": [draw(st.none() | st.integers(2, 6)) for _ in axes],
    }


def neighbours(axes, halos):
    """A stencil of NumPy's that reaches exactly this far along each axis, and into the corners."""

    def stencil(x):
        for axis, halo in zip(axes, halos, strict=True):
            rows = np.arange(x.shape[axis])
            x = x.take(rows + halo, axis, mode="clip") * 3 + x.take(rows - halo, axis, mode="clip")
        return x

    return stencil


def on_host(fn):
    """Makes a function of NumPy's take arrays of the device."""
    return lambda *arrays: fn(*gpuferry.to_host(arrays))


def stall(handle=None, seconds=0.2):
    """Keeps a GPU's stream busy, by default PyTorch's current one, and returns the stall's end."""
    import torch

    stream = torch.cuda.current_stream()
    if handle is not None:
        stream = torch.cuda.ExternalStream(handle) if handle > 1 else torch.cuda.default_stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(int(seconds * 2e9))
        return stream.record_event()


def run_alone(code, **variables):
    """Runs code in a new interpreter, which has to succeed, and returns its output and errors."""
    device = gpuferry.get_device().ordinal
    variables.setdefault("GPUFERRY_DEVICE", "cpu" if device is None else str(device))
    ended = subprocess.run(
        [sys.executable, "-c", "import numpy as np, gpuferry\n" + textwrap.dedent(code)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout, ended.stderr


def run_command(*arguments, cwd=None, **variables):
    line, variables = [COMMAND, *arguments], os.environ | variables
    return subprocess.run(line, cwd=cwd, env=variables, capture_output=True, text=True, timeout=120)
