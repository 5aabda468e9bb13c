"""`pin` registers a user's array where it is."""

import weakref

import numpy as np
import pytest

import gpuferry
from rig import MIB, assert_same, random


def routes(values):
    with gpuferry.trace() as trace:
        back = gpuferry.to_host(on_device := gpuferry.to_device(values), out=np.empty_like(values))
    assert_same(back, values)
    del on_device
    return {span.route for span in trace.spans if span.kind == "upload"}


def test_an_array_and_its_views_are_pinned_for_the_statement_only(own_device):
    device, values = own_device(), random(9 * MIB)
    with gpuferry.pin(values) as same:
        assert same is values and device.memory_stats().pinned_in_use == values.nbytes
        assert routes(values) == routes(values[7:-7]) == {"pinned"}
        gpuferry.to_host_async(gpuferry.to_device(values[::-1]), out=values, snapshot=False)
    assert_same(values, random(9 * MIB)[::-1])
    stats = device.memory_stats()
    assert "pinned" not in routes(values) and stats.pinned_in_use == stats.pinned_idle == 0


def test_it_lasts_as_long_as_the_last_handle_and_keeps_the_array_no_longer(own_device):
    device, values = own_device(), random(5 * MIB)
    first, second, alive = gpuferry.pin(values), gpuferry.pin(values), weakref.ref(values)
    first.close()
    first.close()
    del values, first
    assert routes(second.array) == {"pinned"}
    del second
    assert device.memory_stats().pinned_in_use == 0 and alive() is None


def test_any_host_array_can_be_pinned(own_device):
    device, values = own_device(), random((600, 1000), "f4")
    fixed = values.copy()
    fixed.flags.writeable = False
    for array in values.T, values[::-2, 5:], fixed, bytearray(values), values[:0]:
        with gpuferry.pin(array):
            assert (device.memory_stats().pinned_in_use > 0) == (len(array) > 0)
            back = gpuferry.to_host(gpuferry.to_device(array), out=np.empty_like(array))
            assert_same(back, array)
    with gpuferry.pin(pinned := gpuferry.pinned_empty(MIB)):
        pinned[:] = 1
    assert routes(pinned) == {"pinned"}


def test_a_tensor_can_be_pinned(torch):
    with gpuferry.pin(torch.arange(MIB)) as tensor:
        assert routes(tensor.numpy()) == {"pinned"}


def test_refusals(own_device):
    device, values = own_device(pinned_budget=16 * MIB), random(20 * MIB)
    with pytest.raises(gpuferry.OutOfMemoryError, match="budget"):
        gpuferry.pin(values)
    with gpuferry.pin(values[:MIB]), pytest.raises(gpuferry.ArgumentError, match="pinned already"):
        gpuferry.pin(values[: 2 * MIB])
    for wrong in [1, 2], gpuferry.to_device(values[:9]):
        with pytest.raises(gpuferry.ArrayTypeError, match="no array in host memory"):
            gpuferry.pin(wrong)
    assert device.memory_stats().pinned_in_use == 0
