"""`rows=` gathers and scatters as NumPy's indexing does."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuferry
from gpuferry import to_device, to_device_async, to_host, to_host_async
from rig import assert_same, by_its_library, random, whole
from test_conversion import TYPES, assert_converted, expected_as, laid_out


@settings(max_examples=150)
@given(
    st.data(),
    st.sampled_from(TYPES),
    st.none() | st.sampled_from(TYPES),
    st.sampled_from([(9,), (90_000,), (50, 0), (300, 33), (40, 5, 7), (200, 1000), (3, 70_000)]),
    st.sampled_from([(), (0,), (5,), (2, 3, 4), (3000,)]),
    st.sampled_from(["i8", ">i4", "i4", "u4", "u8"]),
)
def test_any_table_and_any_indices(data, stored, other, shape, index_shape, index_type):
    table, memory = data.draw(laid_out(shape, stored))
    index_shape = (30,) if np.prod(index_shape) * table[0].size > 4e6 else index_shape
    least = -len(table) if "i" in index_type else 0
    ids = np.random.default_rng(0).integers(least, len(table), index_shape).astype(index_type)
    moved = stored if other is None else other
    assert_converted(to_host(to_device(table, rows=ids, dtype=other)), table[ids, ...], moved)

    with np.errstate(all="ignore"):
        values = np.asarray(whole(table[ids, ...].shape)).astype(moved)
    kept, before, expected = table.copy(), memory.copy(), table.copy()
    expected[ids, ...] = expected_as(values, stored)
    to_host(to_device(values), out=table, rows=ids, dtype=None if other is None else stored)
    assert_same(table, expected)
    table[...] = kept
    assert_same(memory, before)


@pytest.mark.parametrize(
    "rows",
    [[], [3, -1], range(2, 5), 4, slice(None, None, -2), np.arange(6) > 3, [[0], [1]]],
    ids=str,
)
def test_indices_as_people_write_them(rows, using):
    batch = {"x": whole((6, 3)), "y": np.arange(6, dtype="i2")}
    for result in (
        to_device(batch, rows=rows, using=using, order="K"),
        to_device_async(batch, rows=rows, using=using).result(),
    ):
        for key, table in batch.items():
            assert_same(by_its_library(result[key]), table[rows])
    for source in result["x"], batch["x"][rows]:
        out, expected = np.zeros((2, 6, 3), "f4")
        expected[rows] = batch["x"][rows]
        assert to_host(source, out=out, rows=rows) is out
        assert_same(out, expected)


def test_a_memory_mapped_table_and_indices_that_change_after_the_call(tmp_path):
    np.save(path := tmp_path / "table.npy", values := random((5000, 512), "f4"))
    ids = np.random.default_rng(0).integers(5000, size=9000)
    passed = ids.copy()
    upload = to_device_async(np.load(path, mmap_mode="r"), rows=passed)
    passed[:] = ids[::-1]
    table, expected = np.load(path, mmap_mode="r+"), values.copy()
    download = to_host_async(upload.result(), out=table, rows=passed)
    passed[:] = 10**9
    expected[ids[::-1]] = values[ids]
    assert_same(download.result(), expected)


def test_the_indices_may_be_one_of_the_tables():
    tables = [np.array([2, 0, 1]), np.zeros(3, int)]
    to_host([np.arange(3), np.arange(5, 8)], out=tables, rows=tables[0])
    assert [each.tolist() for each in tables] == [[1, 2, 0], [6, 7, 5]]


def test_rows_go_into_a_strided_out(using):
    if using == "jax":
        pytest.skip("JAX's arrays never change")
    table, ids = whole((900, 40)).astype("i2"), np.arange(4000) * 7 % 900
    out = to_device(np.zeros((40, 4000), "f4"), using=using).T
    to_device(table, rows=ids, dtype="f4", out=out)
    assert_same(by_its_library(out), table[ids].astype("f4"))
    back = to_host(out, out=np.zeros_like(table), rows=ids, dtype="i2")
    assert_same(back, table)


def test_wrong_indices_are_refused_before_anything_is_written():
    tables = {"long": np.zeros((9, 2)), "short": np.zeros((4, 2))}
    ones = to_device({key: np.ones((2, 2)) for key in tables})
    for rows in [0, 4], [0, -5], np.array([0, 2**64 - 1], "u8"), [0, -(2**63)]:
        for call in to_host, to_host_async:
            with pytest.raises(gpuferry.RowIndexError, match=f"index {rows[1]}, at position 1"):
                call(ones, out=tables, rows=rows)
        with pytest.raises(IndexError, match=r"table of [49] rows"):
            to_device(tables, out=ones, rows=rows)
    table, one = tables["long"], ones["long"]
    for error, text, options in [
        (TypeError, "float64", {"out": table, "rows": [0.0, 1.0]}),
        (TypeError, "integers", {"out": table, "rows": "01"}),
        (TypeError, "64 bits", {"out": table, "rows": [0, 2**70]}),
        (ValueError, "tuple", {"out": table, "rows": (0, 1)}),
        (ValueError, "no array", {"out": table, "rows": [0, [1, 2]]}),
        (IndexError, "mask", {"out": table, "rows": [True, True]}),
        (ValueError, "slice", {"out": table, "rows": slice(0, 2, 0)}),
        (TypeError, "to_host", {"out": table, "rows": to_device(np.arange(2))}),
        (ValueError, "shape", {"out": table, "rows": [0, 1, 2]}),
        (ValueError, "read-only", {"out": np.broadcast_to(table, (9, 2)), "rows": [0, 1]}),
        (ValueError, "without axes", {"out": np.zeros(()), "rows": [0, 1]}),
        (ValueError, "no out", {"rows": [0, 1]}),
    ]:
        with pytest.raises(error, match=text) as raised:
            to_host(one, **options)
        assert isinstance(raised.value, gpuferry.Error)
    assert not any(each.any() for each in tables.values()) and to_host(one).all()
