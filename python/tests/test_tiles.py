"""Chunks along any axes, results of another size, and reductions agree with the whole array."""

import collections
import functools
import operator
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuferry
from gpuferry import ArgumentError, map_chunks, reduce_chunks, to_host
from rig import MIB, assert_same, cuttings, neighbours, on_host, placed, random, whole


@settings(max_examples=150)
@given(st.data(), cuttings(), st.sampled_from(["new", "out", "in place"]))
def test_a_stencil_in_any_tiles_gives_its_whole_result(data, cutting, where):
    shape, options = cutting
    x, _ = data.draw(placed(shape, np.dtype(">u2")))
    fn = neighbours(options["axis"], options["halo"])
    out = {"new": None, "out": data.draw(placed(shape, np.dtype("u2")))[0], "in place": x}[where]
    expected = fn(x)
    assert_same(map_chunks(on_host(fn), x, out=out, **options), expected)


@settings(max_examples=150)
@given(st.data(), cuttings(), st.booleans(), st.booleans())
def test_binning_and_upsampling_give_their_whole_result(data, cutting, keeps_rest, has_out):
    shape, options = cutting
    axes, x = options["axis"], random(shape, "u2")
    scales = [data.draw(st.sampled_from([1, 2, 0.5, 1 / 3, Fraction(3, 2)])) for _ in axes]
    fractions = [Fraction(each).limit_denominator(9) for each in scales]
    for name in "halo", "chunk":
        pairs = zip(options[name], fractions, strict=True)
        options[name] = [size and size * each.denominator for size, each in pairs]

    def resample(part):
        part = neighbours(axes, options["halo"])(part)
        for axis, each in zip(axes, fractions, strict=True):
            count = (np.ceil if keeps_rest else np.floor)(float(part.shape[axis] * each))
            part = part.take(np.arange(int(count)) * each.denominator // each.numerator, axis)
        return part

    expected = resample(x)
    out = np.zeros_like(expected) if has_out else None
    assert_same(map_chunks(on_host(resample), x, out=out, scale=scales, **options), expected)


@settings(max_examples=60)
@given(cuttings())
def test_info_says_where_each_chunk_lies(cutting):
    (shape, options), seen = cutting, []
    x, visits = random(shape, "u2"), np.zeros(shape, int)

    def total(part, info):
        assert_same(part := to_host(part), x[info.region_with_halo])
        assert_same(part[info.inner], x[info.region])
        visits[info.region] += 1
        seen.append(info.index)
        return part[info.inner].sum()

    result = reduce_chunks(total, x, combine=operator.add, with_info=True, **options)
    assert result == x.sum() and (visits == 1).all() and seen == list(range(len(seen)))


@pytest.mark.parametrize("axis", [-1, (0, 1)])
def test_each_library_works_on_tiles(using, axis):
    a, b = whole((40, 30, 700)), whole((40, 30, 700) if axis != -1 else 700, 1)
    options = {"axis": axis, "halo": 2, "chunk": 14, "using": using}
    total, first = map_chunks(
        lambda a, b: (a + b, a[..., :2] if axis != -1 else a[0]), a, b, **options
    )
    assert_same(total, a + b)
    assert_same(first, a[..., :2] if axis != -1 else a[0])
    halved = map_chunks(lambda a: a[:, ::2], a, axis=1, scale=0.5, chunk=8, using=using)
    assert_same(halved, a[:, ::2])


def test_a_short_first_chunk_keeps_to_the_bins():
    x, numbers = random((3001, 3000)), []

    def thinned(part, info):
        numbers.append(info.index)
        return to_host(part)[::3]

    assert_same(map_chunks(thinned, x, scale=np.float32(1 / 3), with_info=True), x[::3])
    assert numbers == list(range(len(numbers))) and len(numbers) > 1


def test_sums_histograms_and_extremes(using):
    x = whole((300, 500)) % 8

    def summary(part):
        return part.sum(), (part[..., None] == part[0, 0] * 0 + 3).sum(axis=(0, 1)), part.max()

    larger = on_host(np.maximum)
    options = {"axis": (0, 1), "chunk": 128, "using": using}
    total, threes, largest = reduce_chunks(
        summary, x, combine=[operator.add] * 2 + [larger], **options
    )
    assert (total, threes.tolist(), largest) == (x.sum(), [(x == 3).sum()], 7)
    assert type(total) is np.float32 and type(threes) is np.ndarray
    columns = reduce_chunks(
        lambda part: part.sum(axis=0), x, combine=operator.add, chunk=7, using=using
    )
    assert_same(columns, x.sum(axis=0))


def test_results_are_combined_in_order_and_an_empty_array_is_one_chunk():
    def first(part):
        return to_host(part)[:1].tolist()

    assert reduce_chunks(first, np.arange(50), combine=operator.add, chunk=2) == [*range(0, 50, 2)]
    assert reduce_chunks(first, np.arange(0), combine=operator.add) == []


class TwoArguments(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


@pytest.mark.parametrize("chunk", [2, 6])
@pytest.mark.parametrize(
    "pair",
    [tuple, list, collections.namedtuple("Pair", "a b")._make, lambda items: TwoArguments(*items)],
)
def test_a_reduction_keeps_its_types_with_any_number_of_chunks(chunk, pair):
    def summary(part):
        return pair([part.shape[0], to_host(part).tobytes()])

    x = random(6)
    result = reduce_chunks(summary, x, combine=[operator.add] * 2, chunk=chunk)
    expected = pair([6, x.tobytes()])
    assert type(result) is type(expected) and repr(result) == repr(expected)


def test_a_reduction_may_return_a_tensors_shape(torch):
    options = {"combine": (operator.add, max), "chunk": 2, "using": "torch"}
    shape = reduce_chunks(lambda part: part.shape, random((8, 6)), **options)
    assert type(shape) is torch.Size and shape == (8, 6)


@pytest.mark.parametrize("has_out", [False, True])
def test_the_budget_chooses_the_chunks(own_device, has_out):
    device, peaks, x = own_device(), [], random((6, 1000, 1000))

    def measure(part):
        peaks.append(device.memory_stats().device_in_use)
        return part

    out = np.zeros_like(x) if has_out else None
    assert_same(map_chunks(measure, x, out=out, axis=(0, 1), halo=1, device_budget=4e6), x)
    assert max(peaks) <= 4e6
    with pytest.raises(ArgumentError, match=r"needs \d+ bytes.*budget is 1000000; raise"):
        map_chunks(measure, x, out=out, device_budget=1e6)


def test_a_bar_counts_all_bytes(capsys):
    map_chunks(lambda part: part, random(3 * MIB), chunk=MIB, halo=9, progress=True)
    assert "3.15M/3.15M" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("shape", "fn", "axis", "scale"),
    [
        ((4, 64, 90), lambda x: x.max(0), [1], 1),
        ((4, 64, 16), lambda x: x.max(0), [1], 1),
        ((16, 64, 16), lambda x: x.max(0), [1], 1),
        ((4, 64, 8), lambda x: x.max(0)[::2], [1], 0.5),
        ((4, 64, 32), lambda x: x.max(0)[:, ::2], [1], 1),
        ((16, 64, 5), lambda x: np.stack([x + each for each in range(16)]), [1], 1),
        ((32, 3, 64, 16), lambda x: x.max(1), [0, 2], 1),
        ((32, 64), lambda x: np.stack([x + each for each in range(16)], 1), [0, 1], 1),
    ],
)
def test_an_axis_that_the_function_moves_is_not_taken_for_another(shape, fn, axis, scale):
    x, from_end = whole(shape), axis[-1] - len(shape)
    call = functools.partial(map_chunks, on_host(fn), x, chunk=16, scale=scale)
    with pytest.raises(ArgumentError, match=f"axis {axis[-1]} may have moved.* {from_end}"):
        call(axis=axis)
    with pytest.raises(ArgumentError, match="shape"):
        call(axis=axis, out=fn(x))
    assert_same(call(axis=[*axis[:-1], from_end]), fn(x))


@pytest.mark.parametrize(
    ("shape", "fn", "axis"),
    [
        ((4, 64, 16), lambda x: x.max(2), 1),
        ((16, 16, 16), lambda x: x.max(2), 1),
        ((64, 64, 16), lambda x: x.max(2), (0, 1)),
        ((64, 64), lambda x: np.stack([x, x], -1), (0, 1)),
        ((64, 16), lambda x: np.stack([x] * 16, -1), 0),
    ],
)
def test_the_function_may_add_or_drop_later_axes(shape, fn, axis):
    x = whole(shape)
    assert_same(map_chunks(on_host(fn), x, axis=axis, chunk=16), fn(x))


def test_out_or_another_input_shows_that_the_axes_have_stayed():
    def spread(x, *_):
        return np.stack([x + each for each in range(16)], -1)

    x, options = whole((32, 32)), {"axis": (0, 1), "chunk": 16}
    expected = spread(x)
    assert_same(map_chunks(on_host(spread), x, out=expected * 0, **options), expected)
    assert_same(map_chunks(on_host(spread), x, expected, **options), expected)


def test_a_smaller_input_does_not_hide_a_moved_axis():
    x, weights = whole((16, 64, 16)), whole((16, 64))
    weighted = on_host(lambda x, weights: (x * weights[..., None]).max(0))
    with pytest.raises(ArgumentError, match="axis 1 may have moved"):
        map_chunks(weighted, x, weights, axis=1, chunk=16)


def test_mistakes_are_refused():
    x, same, halved = whole((7, 4)), lambda part: part, on_host(lambda part: part[1::2])
    for text, call in [
        (r"\(7, 4\); give all an equal axis 2", lambda: map_chunks(same, x, axis=2)),
        ("distinct axes", lambda: map_chunks(same, x, axis=(0, -2))),
        ("distinct axes", lambda: map_chunks(same, x, axis=())),
        ("axis is None", lambda: map_chunks(same, x, axis=None)),
        ("halo has 2 values, and axis has 1", lambda: map_chunks(same, x, halo=(1, 1))),
        ("chunk is 3.*multiple of 2", lambda: map_chunks(halved, x, scale=0.5, chunk=3)),
        ("scale is 0", lambda: map_chunks(same, x, scale=0)),
        ("scale is nan", lambda: map_chunks(same, x, scale=np.nan)),
        ("got 7 rows along axis 0.*scale=", lambda: map_chunks(halved, x)),
        ("scale= how much larger", lambda: map_chunks(halved, x, out=whole((3, 4)))),
        ("one shorter", lambda: map_chunks(halved, x, out=whole((4, 4)), scale=0.5)),
        ("device_budget is 0", lambda: map_chunks(same, x, device_budget=0)),
        ("combine is of type str", lambda: reduce_chunks(same, x, combine="sum")),
        ("1 values, and combine has 2", lambda: reduce_chunks(same, x, combine=(min, max))),
    ]:
        with pytest.raises(gpuferry.ArgumentError, match=text):
            call()
