"""Sizes, counts and lengths of time at which transfers tend to fail."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuferry
from gpuferry import map_chunks, pinned_empty, to_device, to_host
from rig import KIB, MIB, RACE_SIZES, assert_same, random, stall


def test_a_pinned_gibibyte_is_not_rounded_up(own_device):
    device = own_device(pinned_budget=2048 * MIB)
    array = pinned_empty(1024 * MIB + 4 * KIB, "u1")
    assert array.nbytes <= device.memory_stats().pinned_in_use <= 1.02 * array.nbytes


def test_a_hundred_pinned_sizes_keep_to_the_budget(own_device):
    device = own_device(pinned_budget=32 * MIB)
    for size in np.random.default_rng(0).integers(1, 6 * MIB, 100):
        assert pinned_empty(size, "u1").sum() == 0
        stats = device.memory_stats()
        assert stats.pinned_in_use + stats.pinned_idle + stats.staging_reserved <= 32 * MIB
    device.trim()
    assert device.memory_stats().pinned_idle == device.memory_stats().pinned_in_use == 0


def test_an_upload_is_never_stale_on_another_stream():
    x, other = np.zeros(MIB // 2, "u4"), gpuferry.Stream()
    d, back = to_device(x), np.zeros_like(x)
    for turn in range(1, 1001):
        x[-4:] = turn
        assert to_host(to_device(x, out=d), out=back, stream=other)[-1] == turn


@pytest.mark.gpu
@pytest.mark.parametrize("size", RACE_SIZES)
def test_a_pinned_source_may_change_after_a_stalled_upload(torch, size):
    x, d = pinned_empty(size, "u1"), torch.zeros(size, dtype=torch.uint8, device="cuda")
    x[:] = 1
    stall()
    to_device(x, out=d)
    x[:] = 2
    assert (d == 1).all()


@pytest.mark.gpu
def test_no_drop_waits_for_a_kernel(torch):
    arrays = [to_device(np.ones(8 * MIB)), pinned_empty(8 * MIB), gpuferry.Stream()]
    busy = gpuferry.Stream()
    end = stall(busy.handle, 1)
    arrays.clear()
    assert not end.query()
    busy.synchronize()


@pytest.mark.gpu
def test_sizes_around_two_and_four_gibibytes_are_exact():
    # A prime period, so that bytes which land 2^31 or 2^32 away from their place differ.
    period = random(1_000_003)
    rows = np.empty((4296, len(period)), "u1")
    rows[:] = period
    for size in [(1 << bits) + step for bits in (31, 32) for step in (-1, 1)]:
        x = rows.reshape(-1)[:size]
        d = to_device(x)
        x[:] = 0
        to_host(d, out=x)
        assert all(np.array_equal(row, period) for row in rows)


def test_eight_threads_copy_and_drop():
    end = time.monotonic() + float(os.environ.get("GPUFERRY_TEST_SOAK", 1))

    def churn(seed):
        choose, turns = np.random.default_rng(seed), 0
        while turns == 0 or time.monotonic() < end:
            x = random((int(2 ** choose.uniform(0, 11)), 999), "u4", turns)[:, :: 1 + turns % 2]
            stream = gpuferry.Stream(["normal", "high"][seed % 2])
            assert_same(to_host(to_device([x, x.T], stream=stream))[1], x.T)
            assert_same(map_chunks(lambda part: part, x), x)
            d = gpuferry.to_device_async([x, x.T], stream=stream).result()
            gpuferry.to_host_async(d)
            assert_same(gpuferry.to_host_async(d, snapshot=turns % 3 > 0).result()[1], x.T)
            turns += 1

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(churn, range(8)))
