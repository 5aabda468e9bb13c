"""`prefetch` yields what its source does, in order and a bounded way ahead."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpuferry import ArgumentError, DeviceArray, prefetch, to_device, to_host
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


@pytest.mark.filterwarnings("ignore::gpuferry.PytreeWarning")
def test_so_it_may_those_that_stay_on_the_host():
    names, things, records = np.array(["0"]), np.array([None]), np.zeros(1, "i4,i4")
    masked = np.ma.array([0, 0], mask=[False, True])

    def source():
        for index in range(5):
            names[0], things[0], records["f0"], masked[0] = index, index, index, index
            yield np.array(index), names, things, records["f0"][0], records[0], masked

    for index, (x, name, thing, field, record, holes) in enumerate(prefetch(source())):
        assert {
            int(each) for each in (to_host(x), name[0], thing[0], field, record[0], holes[0])
        } == {index}


def test_what_is_no_array_of_numbers_passes_through():
    others = ["text", b"bytes", 3, 2.5, None, np.float32(1), object()]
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


class Resumable:
    def __init__(self):
        self.state = {"next": 0}

    def __iter__(self):
        while self.state["next"] < 6:
            self.state["next"] += 1
            yield np.array(self.state["next"] - 1)
        self.state["next"] = 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)


def test_attributes_are_set_on_the_source():
    source = Resumable()
    batches, of_list = prefetch(source), prefetch([])
    batches.epoch = of_list.epoch = 3
    assert source.epoch == of_list.epoch == 3
    del batches.epoch, of_list.epoch
    assert not any(hasattr(each, "epoch") for each in (source, batches, of_list))
    assert not hasattr(of_list, "state_dict")


def test_a_state_that_would_skip_batches_is_refused():
    batches = prefetch(Resumable())
    assert batches.state_dict() == {"next": 0}
    for _ in batches:
        break
    with pytest.raises(ArgumentError, match="2 batches ahead.*resumable=True"):
        batches.state_dict()
    assert numbers(batches) == [3, 4, 5] and batches.state_dict() == {"next": 0}


@pytest.mark.parametrize("count", [1, 4, 6])
def test_a_resumable_one_has_the_state_of_the_last_batch_given(count):
    batches = prefetch(Resumable(), resumable=True)
    for _ in range(count):
        next(batches)
    state = batches.state_dict()
    next(batches, None)
    batches.load_state_dict(state)
    assert batches.state_dict() == {"next": count} and numbers(batches) == list(range(count, 6))


def test_a_prefetch_of_a_prefetch_starts_anew_too():
    batches = prefetch(prefetch([np.array(1), np.array(2)]))
    assert numbers(batches) == numbers(batches) == [1, 2]


def test_a_second_thread_is_told_to_take_turns():
    def source():
        yield np.array(0)
        with ThreadPoolExecutor() as other, pytest.raises(ArgumentError, match="another thread"):
            other.submit(next, batches).result()
        yield np.array(1)

    batches = prefetch(source())
    assert numbers(batches) == [0, 1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loaders_forked_workers_read_earlier_results(torch):
    x = whole((8, MIB // 8))
    result = to_host(to_device(x), using="torch")
    to_host(to_device(x + 1))
    loader = torch.utils.data.DataLoader(result, 2, num_workers=2, multiprocessing_context="fork")
    assert_same(np.concatenate(to_host(list(prefetch(loader, using="torch")))), x)


def test_a_loop_that_had_read_ahead_of_a_loaded_state_does_not_go_on():
    batches = prefetch(Resumable())
    loop = iter(batches)
    next(loop)
    batches.load_state_dict({"next": 4})
    with pytest.raises(ArgumentError, match="begin a new one"):
        next(loop)
    assert numbers(batches) == [4, 5]
