"""`map_chunks` and `reduce_chunks` over HDF5, Zarr, TIFF, and any other store."""

import asyncio
import contextlib
import itertools
import operator
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuferry
from gpuferry import ArgumentError, _stores, map_chunks, reduce_chunks
from rig import MIB, assert_same, cuttings, neighbours, on_host, random


class Plain:
    """The least that a store has. Its parts are views, and it notes each call."""

    def __init__(self, values, chunks=None, on_call=lambda: None):
        self.values, self.shape, self.dtype, self.chunks = (
            values,
            values.shape,
            values.dtype,
            chunks,
        )
        self.calls, self.on_call = [], on_call

    def __getitem__(self, index):
        self.calls.append((index, threading.current_thread()))
        self.on_call()
        return self.values[index]

    def __setitem__(self, index, values):
        self[index][...] = values


@pytest.fixture(scope="module", params=["plain", "h5py", "zarr"])
def make(request, tmp_path_factory):
    """Makes a compressed store of these values, and a second handle of it."""
    folder, names = tmp_path_factory.mktemp("stores"), map(str, itertools.count())
    if request.param == "plain":
        return lambda values, chunks: [Plain(values.copy(), chunks)] * 2
    library = pytest.importorskip(request.param)

    def in_hdf5(values, chunks):
        path, limits = folder / next(names), [None] * len(chunks)
        options = {"chunks": chunks, "maxshape": limits, "compression": "gzip"}
        first = library.File(path, "w").create_dataset("x", data=values, **options)
        return first, library.File(path, "r+")["x"]

    def in_zarr(values, chunks):
        first = library.create_array(folder / (name := next(names)), data=values, chunks=chunks)
        return first, library.open(f"{folder}/../{folder.name}/{name}")

    return in_hdf5 if request.param == "h5py" else in_zarr


@settings(max_examples=60)
@given(st.data(), cuttings(), st.sampled_from(["new", "array", "store", "in place"]))
def test_any_store_gives_the_whole_result_or_stays_unwritten(make, data, cutting, where):
    shape, options = cutting
    chunks = st.tuples(*[st.integers(3, 9)] * len(shape))
    x, fn = random(shape, ">u2"), neighbours(options["axis"], options["halo"])
    source, again = make(x, data.draw(chunks))
    out = make(x * 0, data.draw(chunks))[0] if where == "store" else None
    out = {"array": np.zeros_like(x), "in place": again}.get(where, out)
    try:
        result, expected = map_chunks(on_host(fn), source, out=out, **options), fn(x)
    except ArgumentError as error:
        assert "out is also an input" in str(error) and len(options["axis"]) > 1
        result, expected = again, x
    assert_same(result[...], expected)


def test_work_in_place_that_would_go_wrong_is_refused(make):
    source, again = make(x := random((12, 12), "u2"), (4, 4))
    for options in {"axis": (0, 1), "halo": 1, "chunk": 2}, {"halo": 4, "chunk": 1}:
        with pytest.raises(ArgumentError, match="out is also an input"):
            map_chunks(on_host(np.negative), source, out=again, **options)
    with pytest.raises(ArgumentError, match="shares"):
        map_chunks(lambda part: (part, part), x, out=(source, again))
    assert_same(source[...], x)


def assert_refused_in_place(source, out):
    with pytest.raises(ArgumentError, match="out is also an input"):
        map_chunks(on_host(np.negative), source, out=out, axis=(0, 1), halo=1, chunk=2)


def test_a_view_of_a_dataset_is_that_dataset(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "x.h5", "w") as file:
        dataset = file.create_dataset("x", data=random((12, 12), "u2"))
        assert_refused_in_place(dataset.astype("u2"), dataset)


def test_a_zarr_array_is_known_through_any_store(tmp_path):
    zarr, x = pytest.importorskip("zarr"), random((12, 12), "u2")
    for root in str(tmp_path), f"memory://{tmp_path}", zarr.storage.MemoryStore():
        group = zarr.open_group(root)
        source, other = (group.create_array(name, data=x) for name in "xy")
        wrapped = zarr.storage.WrapperStore(zarr.storage.WrapperStore(group.store))
        assert_refused_in_place(source, zarr.open_array(wrapped, path="x"))
        if isinstance(root, str):
            url = root if "://" in root else f"file://{root}"
            assert_refused_in_place(source, zarr.open_array(f"{url}/x"))
        map_chunks(on_host(np.negative), source, out=other, axis=(0, 1), halo=1, chunk=(6, 2))
        assert_same(other[...], -x)


def test_two_tiff_stores_are_one_array_only_if_their_file_is_the_same(tmp_path):
    tifffile, _ = map(pytest.importorskip, ["tifffile", "zarr"])
    x = random((12, 12), "u2")
    for name in "ab":
        tifffile.imwrite(tmp_path / name, x)
    with contextlib.ExitStack() as stack:
        source, again, other = (
            stack.enter_context(tifffile.imread(tmp_path / name, mode="r+", aszarr=True))
            for name in "aab"
        )
        assert_refused_in_place(source, again)
        map_chunks(on_host(np.negative), source, out=other, axis=(0, 1), halo=1, chunk=(6, 2))
    assert_same(tifffile.imread(tmp_path / "b"), -x)


def test_a_zip_file_is_not_erased_by_opening_its_store(tmp_path):
    zarr, x, path = pytest.importorskip("zarr"), random(100), tmp_path / "x.zip"
    closed, same = zarr.storage.ZipStore(path, mode="w"), lambda part: part
    array = zarr.create_array(closed, data=x)
    assert_same(map_chunks(same, closed), x)
    closed.close()
    saved, unopened = path.read_bytes(), zarr.storage.ZipStore(path, mode="w")
    for store in unopened, zarr.storage.WrapperStore(unopened):
        for source, out in (store, None), (x, store):
            with pytest.raises(ArgumentError, match="would erase .*x.zip"):
                map_chunks(same, source, out=out)
    assert path.read_bytes() == saved
    for source in closed, array:
        # Newer versions of Zarr reopen the file to append to it.
        with contextlib.suppress(ArgumentError):
            assert_same(map_chunks(same, source), x)
        closed.close()
    assert_same(map_chunks(same, zarr.storage.ZipStore(path)), x)


def test_reading_a_missing_store_does_not_create_it(tmp_path):
    zarr = pytest.importorskip("zarr")
    with pytest.raises(FileNotFoundError, match="typo"):
        map_chunks(lambda part: part, zarr.storage.LocalStore(tmp_path / "typo"))
    assert not any(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*float16:FutureWarning")
@pytest.mark.parametrize("dtype", ["i8", "f2"])
def test_an_index_of_xarray_is_read_but_not_written(dtype):
    xarray, x = pytest.importorskip("xarray"), np.arange(8, dtype=dtype)
    index = xarray.Dataset(coords={"x": x}).x
    for out in index, index.variable, index.variable.to_base_variable():
        with pytest.raises(ArgumentError, match="index of xarray, which is read-only"):
            map_chunks(lambda part: part, x[::-1], out=out)
        assert_same(map_chunks(lambda part: part, out), out.values)


def test_a_data_array_in_memory_is_read_before_it_is_overwritten():
    xarray, x = pytest.importorskip("xarray"), random((12, 12), "u2")
    fn, options = neighbours((0, 1), (1, 1)), {"axis": (0, 1), "halo": 1, "chunk": 2}
    for source, out in itertools.permutations(["values", "variable", "real"], 2):
        labelled = xarray.DataArray(x.copy())
        map_chunks(on_host(fn), getattr(labelled, source), out=getattr(labelled, out), **options)
        assert_same(labelled.values, fn(x))
    map_chunks(lambda part: part, labelled[::-1], out=labelled, chunk=1)
    assert_same(labelled.values, fn(x)[::-1])


def test_a_dask_arrays_mask_is_not_dropped():
    da = pytest.importorskip("dask.array")
    x = da.arange(10, chunks=5)
    assert reduce_chunks(on_host(np.sum), x, combine=operator.add) == 45
    with pytest.raises(gpuferry.ArrayTypeError, match="masked"):
        reduce_chunks(on_host(np.sum), da.ma.masked_greater(x, 4), combine=operator.add)


def test_default_chunks_follow_the_stores_and_one_thread_calls_them():
    x = random((3000, 30_000))
    source, out = Plain(x, (30, 999)), Plain(np.zeros_like(x[::2]), (20, 999))
    map_chunks(on_host(lambda part: part[::2]), source, out=out, scale=0.5)
    assert_same(out.values, x[::2])
    assert len(out.calls) > 2 and all(index[0].start % 120 == 0 for index, _ in source.calls)
    assert len({thread for _, thread in source.calls + out.calls}) == 1


def test_reading_goes_on_while_the_function_runs():
    reads = threading.Semaphore(0)

    def wait_for_the_next_read(part, info):
        assert all(reads.acquire(timeout=20) for _ in range([2, 1, 1, 0][info.index]))
        return part

    map_chunks(
        wait_for_the_next_read, Plain(random(4), None, reads.release), chunk=1, with_info=True
    )


def test_host_memory_is_bounded():
    class Ones:
        shape, dtype, total = (400, MIB), np.dtype("u1"), 0

        def __getitem__(self, index):
            return np.ones((index[0].stop - index[0].start, MIB), "u1")

        def __setitem__(self, index, values):
            self.total += np.count_nonzero(values)

    tracemalloc.start()
    out = map_chunks(lambda part: part, Ones(), out=Ones(), chunk=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert out.total == 400 * MIB and peak < 24 * MIB


@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize("at", [0, 7, 19])
def test_a_stores_failure_reaches_the_caller_with_nothing_left_running(own_device, is_written, at):
    device, calls, x = own_device(), itertools.count(), random((20, 9999))

    def fail():
        if next(calls) == at:
            raise OSError("as the test asked")

    stores = [Plain(x.copy(), None, fail), Plain(x.copy())][:: -1 if is_written else 1]
    with pytest.raises(OSError, match="as the test asked"):
        map_chunks(lambda part: part, stores[0], out=stores[1], chunk=1)
    assert not any(thread.is_alive() for store in stores for _, thread in store.calls)
    assert device.trim() or device.memory_stats().device_in_use == 0


@pytest.mark.parametrize("options", [{"tile": (32, 32), "compression": "zlib"}, {}])
def test_a_tiffs_store_is_read(tmp_path, options):
    tifffile, zarr = map(pytest.importorskip, ["tifffile", "zarr"])
    x, path = random((5, 70, 90), "u2"), tmp_path / "stack.tif"
    tifffile.imwrite(path, x, byteorder=">", photometric="minisblack", **options)
    with tifffile.imread(path, aszarr=True) as store:
        for source in store, zarr.open(store, mode="r"):
            assert (map_chunks(lambda part: part, source, axis=(1, 2), chunk=40) == x).all()
        assert reduce_chunks(on_host(np.sum), store, combine=operator.add) == x.sum()


@pytest.mark.parametrize(("dtype", "order"), [("u2", "<"), ("u1", ">"), ("u2", ">")])
def test_a_tiffs_store_is_written_unless_it_would_swap_the_bytes(tmp_path, dtype, order):
    tifffile, _ = map(pytest.importorskip, ["tifffile", "zarr"])
    x, path = random((70, 90), dtype), tmp_path / "image.tif"
    tifffile.imwrite(path, x * 0, byteorder=order)
    with tifffile.imread(path, mode="r+", aszarr=True) as out:
        if (dtype, order) == ("u2", ">"):
            with pytest.raises(gpuferry.ArrayTypeError, match="byte order.*memmap"):
                map_chunks(lambda part: part, x, out=out)
            out = tifffile.memmap(path)
        map_chunks(lambda part: part, x, out=out)
    assert (tifffile.imread(path) == x).all()


def test_a_tiffs_store_gives_the_part_of_a_chunk_that_zarr_asks_for(tmp_path):
    tifffile, zarr = map(pytest.importorskip, ["tifffile", "zarr"])
    x, path = random((70, 90), "u2"), tmp_path / "image.tif"
    tifffile.imwrite(path, x)
    with tifffile.imread(path, aszarr=True) as store:
        source = _stores.host_array_or_store(store, "x", False)._source
        chunk = source.store_path / source.metadata.encode_chunk_key((0, 0))
        part = asyncio.run(chunk.get(byte_range=zarr.abc.store.RangeByteRequest(180, 540)))
    assert part.to_bytes() == x[1:3].tobytes()


def test_what_is_no_true_store_is_refused():
    x, same = random((4, 4)), lambda part: part
    lying, masked = Plain(x), Plain(np.ma.masked_equal(x, x[0, 0]))
    lying.dtype = np.dtype("f4")
    for text, array in [
        ("gave uint8.*float32", lying),
        ("masked", masked),
        ("elements of type", Plain(x.astype("U1"))),
        ("DeviceArray, which is no array in host memory", gpuferry.to_device(x)),
    ]:
        with pytest.raises(gpuferry.ArrayTypeError, match=text):
            map_chunks(same, array)
