"""HDF5's larger parts pass through pinned memory, which still holds what it served for before."""

import numpy as np
import pytest

import gpuferry
from gpuferry import map_chunks
from rig import MIB, assert_same, neighbours, on_host, random

h5py = pytest.importorskip("h5py")

SHAPE, ROWS = (16, 1 << 17), 4


@pytest.fixture
def file(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as opened:
        yield opened


def copied(source, out=None):
    return map_chunks(lambda part: part, source, out=out, chunk=ROWS)


@pytest.mark.parametrize("dtype", ["?", ">u2", "f2", "f4", ">c8"])
@pytest.mark.parametrize("options", [{}, {"chunks": (3, 9999), "compression": "lzf"}])
def test_parts_are_pinned_and_given_back(own_device, file, dtype, options):
    device, x = own_device(), random(SHAPE, dtype)
    source = file.create_dataset("x", data=x, **options)
    out = copied(source, file.create_dataset_like("y", source))
    assert_same(out[...], x)
    stats = device.memory_stats()
    assert stats.pinned_in_use == 0 and stats.pinned_idle >= x.nbytes


def test_work_in_place_is_right_and_reuses_its_memory(own_device, file):
    device, x, fn = own_device(), random((120, 1 << 17), "u2"), neighbours((0,), (1,))
    source = file.create_dataset("x", data=x)
    map_chunks(on_host(fn), source, out=source, halo=1, chunk=2)
    assert_same(source[...], fn(x))
    assert 0 < device.memory_stats().pinned_idle < x.nbytes * 2 // 3


@pytest.mark.parametrize("budget", [0, 2 * MIB])
def test_parts_beyond_the_pinned_budget_are_pageable(own_device, file, budget):
    own_device(pinned_budget=budget)
    source = file.create_dataset("x", data=(x := random(SHAPE, "u2")))
    assert_same(copied(source, file.create_dataset_like("y", source))[...], x)


@pytest.mark.parametrize("chunks", [None, (3, 9999)])
@pytest.mark.parametrize(
    "filling", [{}, {"fillvalue": 7}, {"fill_time": "never"}, {"fill_time": "ifset"}, "virtual"]
)
def test_what_was_never_written_is_as_slicing_gives_it(own_device, file, filling, chunks):
    own_device()
    earlier = file.create_dataset("earlier", data=random(SHAPE, "u2"))
    out = copied(earlier, file.create_dataset_like("out", earlier))
    if filling == "virtual":
        layout = h5py.VirtualLayout(SHAPE, "u2")
        layout[:1] = h5py.VirtualSource(earlier)[:1]
        layout[5:6] = h5py.VirtualSource("missing.h5", "x", (1, SHAPE[1]))
        source = file.create_virtual_dataset("x", layout)
    else:
        source = file.create_dataset("x", SHAPE, "u2", chunks=chunks, **filling)
        if chunks:
            source[:3, :9999] = 1
    assert_same(copied(source, out)[...], source[...])


def test_a_subclass_is_sliced_and_may_keep_its_values(own_device, file):
    class Negating(h5py.Dataset):
        def __getitem__(self, index):
            return -super().__getitem__(index)

        def __setitem__(self, index, values):
            kept.append(values)

    device, x, kept = own_device(), random(SHAPE, "u2"), []
    source, out = (Negating(file.create_dataset(name, data=x).id) for name in "xy")
    copied(source, out)
    assert_same(np.concatenate(kept), -x)
    assert device.memory_stats().pinned_in_use == 0


def test_a_dataset_that_shrinks_meanwhile_is_refused(file):
    source = file.create_dataset("x", data=random((40, 1 << 17), "u2"), chunks=True)
    with pytest.raises(gpuferry.ArrayTypeError, match=r"gave uint16 of shape \(1, "):
        map_chunks(lambda part: source.resize(37, 0) or part, source, chunk=ROWS)
