"""`prefetch` yields what its source does, in order and a bounded way ahead."""

import itertools
import threading

import numpy as np
import pytest

from gpuferry import DeviceArray, prefetch, to_host
from rig import MIB, assert_same, by_its_library, whole


def numbers(batches):
    return [int(to_host(batch)) for batch in batches]


def test_a_source_may_reuse_its_buffers_and_its_containers(using):
    def source():
        item = {"x": np.empty(MIB, "f4"), "tags": []}
        for index in range(8):
            item["x"][:] = index
            item["tags"][:] = [index] * index
            yield item

    for index, batch in enumerate(list(prefetch(source(), depth=3, using=using))):
        assert (by_its_library(batch["x"]) == index).all()
        assert batch["tags"] == [index] * index


def test_what_is_no_array_of_numbers_passes_through():
    others = ["text", b"bytes", 3, 2.5, None, np.float32(1), np.array(["a"]), object()]
    others.append(np.ma.masked_all(1))
    [(array, *passed)] = prefetch([(whole(3), *others)])
    assert type(array) is DeviceArray
    assert all(each is other for each, other in zip(passed, others, strict=True))


def test_it_reads_ahead_by_its_depth_and_no_further():
    asked, threads = [], set(threading.enumerate())
    batches = prefetch((asked.append(at) or np.array(at) for at in itertools.count()), depth=3)
    assert numbers([next(batches)]) == [0]
    assert len(asked) == 4
    assert set(threading.enumerate()) <= threads


def test_an_exception_arrives_in_its_turn():
    batches = prefetch(np.array(6 // at) for at in (3, 2, 0, 1))
    assert numbers([next(batches), next(batches)]) == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == []


def test_loops_restart_or_go_on_as_over_the_source():
    items = [np.array(at) for at in range(5)]
    restarting, single = prefetch(items), prefetch(iter(items))
    assert len(restarting) == 5
    for batches, rest in [(restarting, [0, 1, 2, 3, 4]), (single, [2, 3, 4])]:
        assert numbers(itertools.islice(batches, 2)) == [0, 1]
        assert numbers(batches) == rest
    next(restarting)
    assert numbers(restarting) == [1, 2, 3, 4]


def test_the_source_runs_only_within_the_callers_calls():
    threads = list(prefetch(threading.get_ident() for _ in range(9)))
    assert threads == [threading.get_ident()] * 9


def test_a_source_has_been_read_when_its_end_is_asked_for():
    def source():
        buffer = np.ones(32 * MIB, "u1")
        yield buffer
        buffer[::-1] = 0

    assert to_host(next(prefetch(source()))).all()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_loader_is_wrapped_as_it_is(torch, workers):
    samples = [{"x": whole((3, 8), at), "y": at, "name": f"n{at}"} for at in range(20)]
    loader = torch.utils.data.DataLoader(
        samples, batch_size=6, num_workers=workers, persistent_workers=workers > 0
    )
    batches, expected = prefetch(loader, using="torch"), list(loader)
    assert batches.dataset is samples
    for _ in range(2):
        peek = iter(batches)
        next(peek)
        assert len(list(loader)) == len(expected)
        for batch, plain in zip(batches, expected, strict=True):
            assert batch["name"] == plain["name"] and batch["y"].tolist() == plain["y"].tolist()
            assert_same(by_its_library(batch["x"]), plain["x"].numpy())


def test_close_ends_the_loop_and_its_source():
    source = (np.array(at) for at in itertools.count())
    batches = prefetch(source)
    next(batches)
    batches.close()
    assert list(batches) == list(source) == []
