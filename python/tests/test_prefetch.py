"""`prefetch` yields what its source does, in order and a bounded way ahead."""

import itertools
import threading
import time

import numpy as np
import pytest

from gpuferry import DeviceArray, prefetch, to_host
from rig import MIB, assert_same, by_its_library, whole


def wait_until(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def no_thread_is_left():
    return not any(thread.name == "gpuferry-prefetch" for thread in threading.enumerate())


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
    [(array, *passed)] = prefetch([(whole(3), *others)])
    assert type(array) is DeviceArray
    assert all(each is other for each, other in zip(passed, others, strict=True))


def test_it_reads_ahead_by_its_depth_and_no_further():
    asked = []
    batches = prefetch((asked.append(at) or np.array(at) for at in itertools.count()), depth=3)
    assert numbers([next(batches)]) == [0]
    wait_until(lambda: len(asked) == 4)
    time.sleep(0.05)
    assert len(asked) == 4
    del batches
    wait_until(no_thread_is_left)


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


def test_closing_waits_for_no_stuck_source():
    released = threading.Event()
    with prefetch(np.array(at == 0 or released.wait()) for at in range(9)) as batches:
        next(batches)
    assert list(batches) == []
    released.set()
    wait_until(no_thread_is_left)


def test_a_new_loop_restarts_no_source_that_an_old_one_is_within():
    class OneIterator:
        is_within = False

        def __iter__(self):
            assert not self.is_within
            return iter(self.fetch, None)

        def fetch(self):
            self.is_within = True
            time.sleep(0.02)
            self.is_within = False
            return 1

    source = OneIterator()
    for _ in range(3):
        for _ in prefetch(source):
            wait_until(lambda: source.is_within)
            break


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_loader_is_wrapped_as_it_is(torch, workers):
    samples = [{"x": whole((3, 8), at), "y": at, "name": f"n{at}"} for at in range(20)]
    loader = torch.utils.data.DataLoader(
        samples, batch_size=6, num_workers=workers, persistent_workers=workers > 0
    )
    batches, expected = prefetch(loader, using="torch"), list(loader)
    next(iter(batches))
    for _ in range(2):
        for batch, plain in zip(batches, expected, strict=True):
            assert batch["name"] == plain["name"] and batch["y"].tolist() == plain["y"].tolist()
            assert_same(by_its_library(batch["x"]), plain["x"].numpy())
