"""Devices, their memory, streams and events."""

import pickle

import numpy as np
import pytest

import gpuferry
from gpuferry import Device, Stream, to_device, to_host
from rig import MIB, assert_same, random, run_alone

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "PYTHONWARNINGS": "always::RuntimeWarning"}
TWO_COPIES = "print(gpuferry.to_device(np.ones(1), using='numpy'), gpuferry.to_device(b'a').device)"


def test_without_a_gpu_there_is_one_warning_at_the_users_line():
    output, errors = run_alone(TWO_COPIES, GPUFERRY_DEVICE="", **NO_GPU)
    assert output == "[1.] cpu\n"
    assert errors.count("NoGpuWarning") == 1 and errors.startswith("<string>:2:")
    assert run_alone(TWO_COPIES, GPUFERRY_DEVICE=" CPU", **NO_GPU) == (output, "")


@pytest.mark.parametrize(
    "call", ["map_chunks(lambda x: x, np.ones(1))", "reduce_chunks(id, np.ones(1), combine=max)"]
)
def test_a_warning_from_within_a_context_manager_is_at_the_users_line(call):
    _, errors = run_alone(f"gpuferry.{call}", GPUFERRY_DEVICE="", **NO_GPU)
    assert errors.startswith("<string>:2: NoGpuWarning")


@pytest.mark.parametrize(("value", "error"), [("0", "NoDeviceError"), ("gpu", "GPUFERRY_DEVICE")])
def test_a_device_that_was_named_is_never_replaced(value, error):
    with pytest.raises(AssertionError, match=error):
        run_alone(TWO_COPIES, GPUFERRY_DEVICE=value, **NO_GPU)


def test_equal_choices_share_a_device():
    default = gpuferry.get_device()
    assert Device(str(default)) is Device(default) is pickle.loads(pickle.dumps(default)) is default
    assert Device(default, workers=1) is not default
    assert to_device(np.ones(1), device="cpu").device is Device("cpu")
    assert to_device(np.ones(1), stream=Stream(device="cpu")).device is Device("cpu")


def test_jaxs_cpu_is_no_gpu():
    assert Device(pytest.importorskip("jax").devices("cpu")[0]) is Device("cpu")


def test_results_are_pinned_while_the_budget_lasts(own_device):
    device, x = own_device(pinned_budget=16 * MIB), random(3 * MIB)
    d = to_device(x)
    results = [to_host(d) for _ in range(5)]
    stats = device.memory_stats()
    assert stats.pinned_in_use == (16 * MIB - stats.staging_reserved) // x.nbytes * x.nbytes > 0
    for result in results:
        assert_same(result, x)


def test_dropped_results_and_exports_are_reused_and_trimmed(own_device):
    device, x = own_device(), random(4 * MIB)
    for _ in range(40):
        d = to_device(x)
        d.__dlpack__()
        to_host(d)
    stats = device.memory_stats()
    assert stats.pinned_in_use + stats.pinned_idle <= 32 * MIB and stats.device_in_use <= 32 * MIB
    del d
    gpuferry.trim()
    stats = device.memory_stats()
    assert stats.device_in_use == stats.pinned_in_use == stats.pinned_idle == 0


def test_a_view_keeps_its_pinned_memory(own_device):
    device = own_device()
    part = gpuferry.pinned_empty((MIB, 2), "f4")[::2, 1]
    part[:] = 7
    device.trim()
    assert device.memory_stats().pinned_in_use == 8 * MIB
    assert (to_host(to_device(part)) == 7).all()
    assert gpuferry.pinned_empty((3, 0)).shape == (3, 0) and gpuferry.pinned_empty(()).shape == ()


def test_streams_and_events():
    first, urgent = Stream(), Stream("high")
    start = first.record()
    x = random(8 * MIB)
    assert_same(to_host(to_device(x, stream=urgent), stream=first.handle), x)
    urgent.wait_event(first.record())
    end = urgent.record()
    assert end.elapsed_since(start) > 0 == start.elapsed_since(end) and end.is_complete()
    urgent.synchronize()
    assert urgent.is_idle() and urgent.__cuda_stream__() == (0, urgent.handle)
    assert first.priority is None or urgent.priority < first.priority


def test_settings_apply_to_the_default_device():
    code = "print(gpuferry.Device(workers=1), gpuferry.Device() is gpuferry.get_device())"
    assert run_alone(code, GPUFERRY_DEVICE="cpu") == ("cpu True\n", "")


def test_equal_devices_are_unpickled_once_and_sizes_may_be_floats():
    own = gpuferry.Device("cpu", workers=2, pinned_budget=1e9 + 1)
    assert own.memory_stats().pinned_budget == 1_000_000_001
    assert all(pickle.loads(pickle.dumps(own)) is own for _ in range(40))
    assert gpuferry.pinned_empty(1e3, device=own).shape == (1000,)
