"""`gpuferry.dask` on a cluster of processes."""

import operator
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import gpuferry
from rig import assert_same, whole

distributed = pytest.importorskip("distributed")
dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")

USING = "numpy" if gpuferry.get_device().ordinal is None else "cupy"


def start_cluster():
    options = {"threads_per_worker": 2, "dashboard_address": "127.0.0.1:0", "host": "127.0.0.1"}
    return distributed.LocalCluster(n_workers=2, silence_logs=50, **options)


@pytest.fixture(scope="module")
def client():
    with start_cluster() as cluster, distributed.Client(cluster) as client:
        client.register_plugin(gpuferry.dask.GpuPlugin())
        yield client


@pytest.fixture
def difference():
    """A local function, so that the workers get it by value and needn't import this file."""
    return lambda a, b: a - b[:, np.maximum(np.arange(b.shape[1]) - 1, 0)]


def test_blocks_and_overlaps_agree_with_the_whole_array(client):
    def rise(x):
        rows = np.arange(len(x))
        return x[np.minimum(rows + 2, len(x) - 1)] - x[np.maximum(rows - 1, 0)]

    def numbered(x, block_id=None):
        return (x[:, 0] * 0 + block_id[0]).astype("i4")

    x, row = whole((90, 70)), whole(70, 1)
    lazy = da.from_array(x.astype(">f4"), (25, 70))
    mixed = gpuferry.dask.map_blocks(
        lambda x, row, k, m: x * k + row + m, lazy, row, 2, m=1, using=USING
    )
    assert_same(mixed.compute(), x * 2 + row + 1)
    tiles = gpuferry.dask.map_overlap(rise, lazy.rechunk(30), depth={0: 2}, using=USING)
    assert_same(tiles.compute(), rise(x))
    numbers = gpuferry.dask.map_blocks(numbered, lazy, using=USING, dtype="i4", drop_axis=1)
    assert_same(numbers.compute(), (np.arange(90) // 25).astype("i4"))
    with pytest.raises(gpuferry.ArrayTypeError, match="dtype='bool'"):
        gpuferry.dask.map_blocks(lambda x: x > 0, lazy, using=USING).compute()


def test_it_works_under_xarray(client, difference):
    xarray, x = pytest.importorskip("xarray"), whole((40, 30))
    labelled = xarray.DataArray(x, {"t": range(40)}, ["t", "y"], attrs={"unit": "K"}).chunk(y=7)

    result = gpuferry.dask.map_overlap(
        difference, labelled, labelled.T, depth={"y": 1}, using=USING
    )
    assert result.chunks and result.attrs == {"unit": "K"}
    xarray.testing.assert_equal(result.compute(), labelled.copy(data=difference(x, x)))
    with pytest.raises(gpuferry.ArgumentError, match="'z'; choose among"):
        gpuferry.dask.map_overlap(difference, labelled, depth={"z": 1}, using=USING)


@pytest.mark.parametrize("chunks", [{"t": 1}, {"t": 4, "y": 5}])
def test_data_arrays_may_differ_in_chunks_and_dimensions(client, chunks):
    xarray, x = pytest.importorskip("xarray"), whole((12, 10))
    table = xarray.DataArray(x, dims=["t", "y"])
    lazy, row, column = table.chunk(chunks), table[0], table[:, 0].chunk(7)
    pairs = [(lazy, each) for each in (table * 2, table.T.chunk(y=3), row, column)]
    for first, second in [*pairs, (column, lazy), (row, column)]:
        arguments = operator.add, first, second
        results = [
            gpuferry.dask.map_blocks(*arguments, using=USING),
            gpuferry.dask.map_overlap(*arguments, depth={"y": 1}, using=USING),
        ]
        for result in results:
            assert_same(result.values, (first + second).values)
    with pytest.raises(gpuferry.ArgumentError, match="equal sizes and coordinates"):
        gpuferry.dask.map_blocks(operator.add, table, table[1:], using=USING)


def test_an_array_of_fewer_dimensions_is_not_repeated(client):
    def scaled(table, row, *column):
        assert row.ndim == 1 and all(each.shape == (len(table), 1) for each in column)
        return table * row.sum()

    xarray, x = pytest.importorskip("xarray"), whole((8, 6)) % 8
    table = xarray.DataArray(x, dims=["t", "y"]).chunk(t=4)
    for arrays, options in [
        ([table, table[0], table[:, 0]], {"depth": {"t": 1}, "boundary": 0}),
        ([table, table[0]], {"depth": [{0: 1}, 0]}),
        ([table.data, table.data[0]], {"depth": {1: 0}}),
    ]:
        result = gpuferry.dask.map_overlap(scaled, *arrays, using=USING, **options)
        assert_same(np.asarray(result), x * x[0].sum())


def test_scalars_empty_chunks_and_lazy_coordinates_change_nothing(client):
    def mapped(fn, *arrays):
        return gpuferry.dask.map_blocks(fn, *arrays, using=USING).values

    xarray, x = pytest.importorskip("xarray"), whole((8, 6)) % 8
    table = xarray.DataArray(x, dims=["t", "y"])
    lazy = table.chunk(y=3).assign_coords(label=("t", da.arange(8, chunks=2)))
    assert_same(mapped(lambda a: a - a.max(0), lazy), x - x.max(0))
    assert mapped(lambda a: a * 2, lazy.max()) == 2 * x.max()
    gaps = table.chunk(t=(4, 0, 4))
    assert_same(mapped(lambda a, row: a * row.reshape(6), gaps, table[0]), x * x[0])
    shifted = gpuferry.dask.map_overlap(operator.sub, lazy, table.max(), depth=1, using=USING)
    assert_same(shifted.values, x - x.max())


def test_no_form_of_depth_is_ignored(client, difference):
    xarray, x = pytest.importorskip("xarray"), whole((4, 12))
    lazy = da.from_array(x, 4)
    labelled = xarray.DataArray(lazy, dims=["t", "y"])
    for array, depth in [(lazy, {-1: 1}), (lazy, (0, 1)), (labelled, [{"y": 1}, {-1: 1}])]:
        result = gpuferry.dask.map_overlap(difference, array, array, depth=depth, using=USING)
        assert_same(np.asarray(result), difference(x, x))
    for arrays in (labelled, lazy), (lazy, labelled):
        result = gpuferry.dask.map_overlap(difference, *arrays, depth={"y": 1}, using=USING)
        assert_same(result.values, difference(x, x))
    with pytest.raises(gpuferry.ArgumentError, match="all dimensions first"):
        gpuferry.dask.map_overlap(max, labelled[:, 0], labelled, depth=[0, {"y": 1}], using=USING)
    for text, options in [
        ("depth names the dimension 'y'", {"depth": {"y": 1}}),
        (r"dimension 2; choose among \[0, 1\]", {"depth": {2: 1}}),
        ("boundary names", {"depth": 1, "boundary": {"y": "reflect"}}),
        ("list of 2 for 1 arrays", {"depth": [0, 1]}),
    ]:
        with pytest.raises(gpuferry.ArgumentError, match=text):
            gpuferry.dask.map_overlap(abs, lazy, using=USING, **options)
    with pytest.raises(gpuferry.ArrayTypeError, match="ndarray.*by keyword"):
        gpuferry.dask.map_overlap(difference, lazy, x, depth=1, using=USING)


def test_mistakes_are_refused_in_the_client():
    for text, arguments, using in [
        ("function first", [da.ones(3)], USING),
        ("from_array", [abs, np.ones(3)], USING),
        ("using is", [abs, da.ones(3)], "cuda"),
    ]:
        with pytest.raises(gpuferry.ArgumentError, match=text):
            gpuferry.dask.map_blocks(*arguments, using=using)


def test_a_killed_workers_successor_gets_its_gpu_and_the_result_is_whole(
    driver, tmp_path, monkeypatch
):
    def die_once(x, block_id=None):
        if block_id == (5, 0) and not Path(marker).exists():
            Path(marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    def devices():
        return sorted(client.run(lambda: repr(gpuferry.get_device())).values())

    for variable in driver.items():
        monkeypatch.setenv(*variable)
    x, marker = whole((100, 3000)), str(tmp_path / "killed")
    with (
        start_cluster() as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        client.register_plugin(gpuferry.dask.GpuPlugin())
        before, gpus = devices(), 2 if driver else gpuferry.device_count()
        assert [each.split()[1] for each in before] == [f"cuda:{at % gpus}," for at in range(2)]
        cores = max(dask.system.CPU_COUNT // max(gpus, 2), 1)
        assert all(each.endswith(f"workers={cores}>") for each in before)
        result = gpuferry.dask.map_blocks(die_once, da.from_array(x, (10, -1)), using=None)
        assert_same(client.compute(result).result(100), x)
        client.wait_for_workers(2, timeout=100)
        assert Path(marker).exists() and devices() == before
