"""DLPack and `__cuda_array_interface__`, in both directions."""

import ctypes
import gc
import types

import numpy as np
import pytest

import gpuferry
from gpuferry import _native, to_device, to_host
from rig import MIB, assert_same, by_its_library, random, whole

needs_numpy_2 = pytest.mark.skipif(np.__version__ < "2.1", reason="needs DLPack 1 in NumPy")


def words_of(capsule, count):
    """The front of a DLManagedTensorVersioned."""
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return (ctypes.c_uint32 * count).from_address(address)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 5), (4, 5)])
def test_every_library_takes_a_device_array(using, shape):
    x = whole(shape)
    module = pytest.importorskip("jax.numpy" if using == "jax" else using)
    shared = module.from_dlpack(to_device(x))
    gpuferry.trim()
    assert_same(by_its_library(shared), x)


def test_the_capsule_is_of_the_version_that_was_asked_for():
    d = to_device(whole(3))
    assert '"dltensor"' in repr(d.__dlpack__()) + repr(d.__dlpack__(max_version=(0, 8)))
    for copy, flags in [(None, 0), (False, 0), (True, 2)]:
        capsule = d.__dlpack__(max_version=(1, 0), copy=copy)
        assert (words_of(capsule, 7)[0], words_of(capsule, 7)[6]) == (1, flags)
        assert_same(
            to_host(_native.duplicate(gpuferry.Stream(), _native.import_dlpack(capsule))), d
        )


@needs_numpy_2
def test_numpy_gets_a_copy_on_request():
    d = to_device(whole(5))
    assert_same(np.from_dlpack(d, device="cpu", copy=True), whole(5))
    assert_same(np.asarray(d, "f8"), whole(5).astype("f8"))
    with pytest.raises(ValueError, match="only as a copy"):
        np.asarray(d, copy=False)
    for unasked in (bool, np.ones(5).__iadd__):
        with pytest.raises(TypeError):
            unasked(d)


def test_exports_that_are_refused():
    d = to_device(whole(3))
    with pytest.raises(ValueError, match="no stream 0"):
        d.__dlpack__(stream=0)
    with pytest.raises(BufferError, match="DLPack device"):
        d.__dlpack__(dl_device=(10, 0))
    with pytest.raises(BufferError, match="astype"):
        to_device(np.zeros(2, np.longdouble)).__dlpack__()


@pytest.mark.parametrize("max_version", [None, (1, 1)])
@pytest.mark.parametrize("is_taken", [False, True])
def test_a_capsule_keeps_the_memory_and_lets_it_go(own_device, max_version, is_taken):
    device = own_device()
    holder = to_device(random(MIB)).__dlpack__(max_version=max_version)
    if is_taken:
        capsule, holder = holder, _native.import_dlpack(holder)
        with pytest.raises(BufferError, match="used_dltensor"):
            _native.import_dlpack(capsule)
    device.trim()
    assert device.memory_stats().device_in_use == MIB
    del holder
    gc.collect()
    device.trim()
    assert device.memory_stats().device_in_use == 0


def test_a_newer_major_version_is_only_deleted(own_device):
    device = own_device()
    capsule = to_device(random(9)).__dlpack__(max_version=(1, 1))
    words_of(capsule, 1)[0] = 2
    with pytest.raises(gpuferry.ExportError, match=r"DLPack 2\.1"):
        _native.import_dlpack(capsule)
    device.trim()
    assert device.memory_stats().device_in_use == 0


@pytest.mark.cpu
@needs_numpy_2
def test_an_import_keeps_strides_and_the_read_only_flag():
    x = whole((6, 7))[::-2, 1::3]
    x.flags.writeable = False
    view, out = _native.import_dlpack(x.__dlpack__(max_version=(1, 0))), np.zeros_like(x)
    _native.copy(gpuferry.Stream(), view, out)
    assert_same(out, x)
    assert not view.writable
    assert not hasattr(to_device(x), "__cuda_array_interface__")


@pytest.mark.cpu
def test_the_cpu_device_never_reads_an_interfaces_address():
    interface = {"data": (4096, False), "shape": (9,), "typestr": "|u1", "version": 3}
    with pytest.raises((gpuferry.NoDeviceError, gpuferry.ArgumentError)):
        to_host(types.SimpleNamespace(__cuda_array_interface__=interface))


def test_exported_copies_are_reclaimed(own_device):
    device = own_device()
    d = to_device(random(4 * MIB))
    for _ in range(30):
        d.__dlpack__(copy=True)
    assert device.memory_stats().device_in_use <= 32 * MIB


@pytest.mark.gpu
def test_the_array_interface_shares_memory(torch, cupy):
    d = to_device(whole((4, 5)))
    assert d.__cuda_array_interface__["stream"] is None
    cupy.asarray(d)[1] = 7
    assert torch.as_tensor(d, device="cuda")[1].tolist() == [7] * 5
    assert to_device(np.zeros((3, 0))).__cuda_array_interface__["data"] == (0, False)
