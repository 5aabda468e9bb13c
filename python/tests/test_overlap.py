"""Host arrays that share memory, in one mapping or in two of one file."""

import itertools
import mmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import gpuferry
from gpuferry import _overlap
from rig import assert_same, whole


def by_memmap(path):
    return np.memmap(path, "f4", "r+")


def by_mmap(path):
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), "f4")


def by_a_link(path):
    path.with_name("link").hardlink_to(path)
    array = np.memmap(path.with_name("link"), "f4", "r")
    path.with_name("link").unlink()
    return array


def privately(path):
    return np.memmap(path, "f4", "c")


@pytest.mark.parametrize("read", [by_memmap, by_mmap, by_a_link, privately])
@pytest.mark.parametrize("write", [by_memmap, by_mmap])
def test_a_file_is_read_before_it_is_overwritten_however_it_is_mapped(tmp_path, read, write):
    x, path = whole(20_000), tmp_path / "x"
    x.tofile(path)
    a, b = read(path), write(path)
    gpuferry.map_chunks(
        lambda rows: np.asarray(rows).sum(1), sliding_window_view(a, 3), out=b[1:-1], chunk=500
    )
    assert_same(b[1:-1], x[:-2] + x[1:-1] + x[2:])
    before = b.copy()
    gpuferry.to_host(a[:-9:2], out=b[9::2])
    assert_same(b[9::2], before[:-9:2])


TABLE = np.zeros((6, 8))
parts = st.builds(
    slice,
    st.none() | st.integers(0, 7),
    st.none() | st.integers(0, 8),
    st.sampled_from([1, 1, 2, -1]),
)
views = st.one_of(
    st.builds(lambda rows, columns: TABLE[rows, columns], parts, parts),
    st.builds(
        lambda at, width: TABLE.ravel()[at : at + 40].reshape(5, 8)[:, :width],
        st.integers(0, 8),
        st.integers(1, 7),
    ),
)


@given(st.lists(views, max_size=4), st.lists(views, max_size=4))
def test_the_pairs_are_those_that_a_look_at_each_would_find(read, written):
    pairs = itertools.combinations(enumerate(read + written), 2)
    expected = [
        (i, j) for (i, a), (j, b) in pairs if j >= len(read) and np.may_share_memory(a, b, 10_000)
    ]
    assert sorted(each[:2] for each in _overlap.sharing(read, written)) == expected


def test_each_of_a_tables_columns_is_compared_only_with_itself(monkeypatch):
    columns, compared = list(np.zeros((4, 300)).T), []
    monkeypatch.setattr(np, "may_share_memory", lambda *pair, max_work: not compared.append(pair))
    assert len(_overlap.sharing(columns, columns)) == len(compared) == 300


def test_many_small_host_arrays_take_no_look_at_the_mappings(monkeypatch):
    monkeypatch.setattr(gpuferry._overlap, "_file_mappings", None)
    sources, outs = (
        [np.frombuffer(bytearray([at]), "u1") for at in row] for row in ([1, 2], [0, 0])
    )
    assert np.concatenate(gpuferry.to_host(sources, out=outs)).tolist() == [1, 2]
