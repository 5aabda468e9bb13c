"""HDF5's larger parts pass through pinned memory, which still holds what it served for before."""

import io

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
@pytest.mark.parametrize("fill_time", ["never", "ifset"])
def test_what_was_never_written_is_as_slicing_gives_it(own_device, file, fill_time, chunks):
    own_device()
    earlier = file.create_dataset("earlier", data=random(SHAPE, "u2"))
    out = file.create_dataset_like("out", earlier)
    sources = [
        place.create_dataset("x", SHAPE, "u2", fill_time=fill_time, chunks=chunks)
        for place in (file, h5py.File(io.BytesIO(), "w"))
    ]
    for source in sources:
        source[:3, :9999] = 1
    layout = h5py.VirtualLayout(SHAPE, "u2")
    layout[:] = h5py.VirtualSource(sources[0])
    for source in *sources, file.create_virtual_dataset("virtual", layout):
        copied(earlier, out)
        assert_same(copied(source, out)[...], source[...])


@pytest.mark.parametrize("rows", [1, 3])
def test_a_record_of_bits_is_its_type_in_parts_of_any_size(file, rows):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    x = random((10, 1 << 16), "u2")
    source = file.create_dataset("x", data=x.view([("bfloat16", "u2")]))
    assert_same(map_chunks(lambda part: part, source, chunk=rows), x.view(bfloat16))
    out = map_chunks(
        lambda part: part, source, out=file.create_dataset_like("y", source), chunk=rows
    )
    assert_same(out[...].view("u2"), x)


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


@pytest.mark.parametrize("left", [0, 1, 2])
def test_a_dataset_that_shrinks_just_before_a_read_is_refused(file, monkeypatch, left):
    def shrink_and_read(dataset, *arguments):
        dataset.resize(ROWS + left, 0)
        read_direct(dataset, *arguments)

    read_direct = h5py.Dataset.read_direct
    monkeypatch.setattr(h5py.Dataset, "read_direct", shrink_and_read)
    with pytest.raises(gpuferry.ArrayTypeError, match=rf"gave uint16 of shape \({left}, "):
        copied(file.create_dataset("x", data=random(SHAPE, "u2"), chunks=True))
