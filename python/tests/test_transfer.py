"""`to_device` and `to_host` move every kind of host array exactly."""

import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuferry
from gpuferry import to_device, to_host
from rig import (
    KIB,
    MIB,
    assert_same,
    by_its_library,
    dtypes,
    host_arrays,
    native,
    placed,
    random,
    shapes,
)


@settings(max_examples=300)
@given(host_arrays())
def test_any_array_goes_there_and_back(x):
    d = to_device(x)
    assert (d.shape, d.dtype, d.ndim) == (x.shape, native(x).dtype, x.ndim)
    assert (d.size, d.nbytes) == (x.size, x.nbytes)
    back = to_host(d)
    assert type(back) is np.ndarray and back.flags.writeable and back.flags.c_contiguous
    assert back.dtype.isnative
    assert_same(back, x)


@settings(max_examples=200)
@given(st.data(), shapes, dtypes, st.sampled_from("<>"))
def test_any_out_gets_its_elements_and_nothing_else(data, shape, dtype, order):
    x, _ = data.draw(placed(shape, dtype, may_repeat=True))
    out, memory = data.draw(placed(shape, dtype.newbyteorder(order)))
    before, untouched = out.copy(), memory.copy()
    d = to_device(np.zeros(shape, dtype))
    assert to_device(x, out=d) is d
    assert to_host(d, out=out) is out
    assert_same(out, x)
    out[...] = before
    assert_same(memory, untouched)


@settings(max_examples=60)
@given(st.lists(host_arrays(), max_size=9))
def test_any_batch_goes_there_and_back(batch):
    for back, x in zip(to_host(to_device(batch)), batch, strict=True):
        assert_same(back, x)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[3:-3, 5:200, 7:-1],
        lambda x: x[::-1, :, 1],
        lambda x: x.view(">f4"),
        lambda x: x.view(">c8")[:, ::2],
    ],
)
def test_large_arrays_of_each_layout(view):
    x = view(random((300, 256, 40), "f4"))
    d = to_device(x)
    assert_same(to_host(d), x)
    assert_same(to_host(d, out=view(np.zeros((300, 256, 40), "f4"))), x)


def test_an_array_of_several_parts():
    row = random(MIB + 1)
    x = np.lib.stride_tricks.sliding_window_view(row, MIB - 1100)[::-1]
    assert x.nbytes > 1 << 30
    assert np.array_equal(to_host(to_device(x)), x)


def test_thousands_of_pieces_among_large_ones():
    batch = [random(4 * KIB + 3 * (at % 50), seed=at) for at in range(3000)]
    batch[10:10] = [random(MIB, seed=at) for at in range(70)] + [random(3 * MIB), np.zeros(0)]
    for back, x in zip(to_host(to_device(batch)), batch, strict=True):
        assert_same(back, x)


def test_the_source_is_free_on_return():
    for x in (np.ones(8 * MIB, "u1"), gpuferry.pinned_empty(8 * MIB, "u1")):
        x[:] = 1
        d = to_device(x)
        x[:] = 2
        assert (to_host(d) == 1).all()


def test_files_buffers_and_scalars(tmp_path):
    x = random((700, 1000), "f4")
    np.save(tmp_path / "x.npy", np.asfortranarray(x))
    assert_same(to_host(to_device(np.load(tmp_path / "x.npy", mmap_mode="r"))), x)
    assert to_host(to_device(b"abc")).tolist() == [97, 98, 99]
    assert to_host(to_device(memoryview(array.array("h", [1, -2, 3]))[::2])).tolist() == [1, 3]
    assert_same(to_host(to_device(np.float32(2.5))), np.array(2.5, "f4"))
    assert to_host(to_device(np.arange(3, dtype=np.longdouble) / 3))[1] == np.longdouble(1) / 3
    assert to_host(to_device(b"abc"), out=bytearray(3)) == b"abc"


def test_a_host_array_among_device_arrays_is_copied():
    x = np.arange(3)
    back = to_host([x, to_device(x)])
    assert not np.shares_memory(back[0], x)
    assert_same(back[0], back[1])


def test_threads_copy_at_once():
    def round_trips(seed):
        for size in (100, 300 * KIB, 5 * MIB) * 3:
            x = random(size, seed=seed)
            assert_same(to_host(to_device(x)), x)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(round_trips, range(8)))


def test_arrays_that_are_cut_from_one_block_are_whole_in_any_order(using):
    # "q" and "l" are equal types, which lie apart on the device. The last array is empty.
    arrays = [random(99 - at, seed=at).astype("qlL"[at % 3]) for at in range(100)]
    for ordered in arrays, arrays[::-1], [arrays[0], *(each.astype("l") for each in arrays)]:
        for result, expected in zip(to_device(ordered, using=using), ordered, strict=True):
            assert np.array_equal(by_its_library(result), expected)


@pytest.mark.parametrize("count", [64, 700])
def test_many_small_results_are_writable_arrays_that_own_their_memory(count):
    shapes = [(), (0, 3), (7,), (100, 300), (300_000,)]
    arrays = [
        random(shapes[at % (5 if at < 9 else 4)], ["u1", ">f4", "c8"][at % 3], at)
        for at in range(count)
    ]
    results = to_host(to_device(arrays))
    for result, expected in zip(results, arrays, strict=True):
        assert_same(result, expected)
        assert result.flags.writeable and result.flags.aligned and result.flags.c_contiguous
        result[...] = 0
    assert all(each.flags.owndata for each in results[9:])
