"""`map_chunks` gives the unchunked result."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuferry import ArgumentError, DeviceArray, _overlap, map_chunks, to_host
from rig import MIB, assert_same, by_its_library, dtypes, placed, random, shapes, whole


@settings(max_examples=150)
@given(st.data(), shapes.filter(len), dtypes, st.integers(0, 3), st.none() | st.integers(1, 9))
def test_any_array_passes_through_into_any_out(data, shape, dtype, halo, chunk):
    x, _ = data.draw(placed(shape, dtype, may_repeat=True))
    assert_same(map_chunks(lambda x: x, x, halo=halo, chunk=chunk), x)
    out, memory = data.draw(placed(shape, dtype))
    before, untouched = out.copy(), memory.copy()
    assert map_chunks(lambda x: x, x, out=out, halo=halo, chunk=chunk) is out
    assert_same(out, x)
    out[...] = before
    assert_same(memory, untouched)


@pytest.mark.parametrize("has_out", [False, True])
def test_fn_sees_each_chunk_once_with_its_halo_and_may_keep_it(using, has_out):
    x, seen = np.arange(10, dtype="i4"), []
    out = np.zeros_like(x) if has_out else None
    result = map_chunks(lambda x: seen.append(x) or x, x, out=out, halo=2, chunk=4, using=using)
    map_chunks(lambda x: x, -x, halo=2, chunk=4, using=using)
    expected = [range(6), range(2, 10), range(6, 10)]
    assert [by_its_library(each).tolist() for each in seen] == list(map(list, expected))
    assert_same(result, x)


@pytest.mark.parametrize("chunk", [None, 700])
def test_results_are_free_in_type_and_shape(using, chunk):
    a, b = whole((3000, 20, 30)), whole((3000, 30), 1)

    def several(a, b):
        return a[:, 0] + b, (a > 0).swapaxes(1, 2), b[:, 3]

    results = map_chunks(several, a, b, chunk=chunk, using=using)
    assert type(results) is tuple
    for result, expected in zip(results, several(a, b), strict=True):
        assert type(result) is np.ndarray
        assert_same(result, expected)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_stencil_gives_its_unchunked_result(using, in_place):
    def rise(x):
        rows = np.arange(len(x))
        return x[np.minimum(rows + 2, len(x) - 1)] - x[np.maximum(rows - 1, 0)]

    x = whole((100, 3000))
    expected, out = rise(x), x if in_place else None
    assert_same(map_chunks(rise, x, out=out, halo=2, chunk=7, using=using), expected)


def test_out_may_be_an_input_or_overlap_it():
    for pick in (lambda x: x, lambda x: x[::-1]):
        x = random((64, MIB // 8))
        expected = ~x
        assert_same(map_chunks(lambda x: ~to_host(x), x, out=pick(x), chunk=3), expected)


@pytest.mark.parametrize(("halo", "step"), [(0, 1), (0, -1), (1, 1)])
def test_out_may_be_another_mapping_of_an_inputs_file(tmp_path, halo, step):
    def above(x):
        return np.roll(to_host(x), halo, 0)

    x = random((64, 5000))
    np.save(tmp_path / "x.npy", x)
    source, out = (np.load(tmp_path / "x.npy", mmap_mode=mode) for mode in ("r", "r+"))
    map_chunks(above, source, out=out[::step], halo=halo, chunk=1)
    assert_same(out[::step][1:], above(x)[1:])
    assert _overlap.sharing([source[:9], source[9:]], [out[9:]]) == [(1, 2, True)]


def test_arithmetic_without_using_gets_a_hint():
    with pytest.raises(TypeError, match="using="):
        map_chunks(lambda x: x * 2, random(9))


def test_by_default_fn_gets_device_arrays_and_may_return_a_tuple_of_one():
    kinds = set()
    [result] = map_chunks(lambda x: (kinds.add(type(x)) or x,), random(9 * MIB))
    assert kinds == {DeviceArray}
    assert_same(result, random(9 * MIB))


def test_without_rows_one_empty_chunk_shows_the_type(using):
    result = map_chunks(lambda x: x[:, :2] > 0, whole((0, 5)), using=using)
    assert (result.shape, result.dtype) == ((0, 2), bool)


@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("at", [0, 5])
def test_an_exception_reaches_the_caller_and_frees_the_device(own_device, kind, at):
    device, calls, error = own_device(), iter(range(99)), kind("as the test asked")

    def fail(x):
        if next(calls) == at:
            raise error
        return x

    with pytest.raises(kind) as caught:
        map_chunks(fail, random((20, MIB)), chunk=1)
    assert caught.value is error and next(calls) == at + 1
    error.__traceback__ = None
    del caught
    device.trim()
    assert device.memory_stats().device_in_use == 0


def test_device_memory_stays_small(own_device):
    device, peaks = own_device(), []

    def measure(x):
        peaks.append(device.memory_stats().device_in_use)
        return x

    map_chunks(measure, random((64, MIB)), chunk=1)
    # Each of eight chunks in flight has an input, an output and a result.
    assert len(peaks) == 64 and max(peaks) <= 26 * MIB


@pytest.mark.parametrize("priority", ["high", "normal", "low"])
def test_it_takes_a_priority(priority):
    x = whole((999, 4096))
    assert_same(map_chunks(lambda part: part, x, chunk=99, priority=priority), x)
    with pytest.raises(ArgumentError, match="priority"):
        map_chunks(lambda part: part, x, priority=priority + "est")
