"""`save` and `save_async` write what the safetensors package reads, whole or not at all."""

import asyncio
import gc
import os
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from safetensors import safe_open
from safetensors.numpy import load_file

import gpuferry
from gpuferry import load, save, save_async, to_device, to_host
from rig import MIB, RACE_SIZES, assert_same, host_arrays, random, run_alone, stall

WAYS = {
    "save": save,
    "async": lambda *arguments, **options: save_async(*arguments, **options).result(),
    "host": lambda *arguments, **options: save_async(
        *arguments, snapshot_on_host=True, **options
    ).result(),
}


@pytest.fixture(params=WAYS)
def saving(request):
    return WAYS[request.param]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


def test_a_flat_dict_gives_a_plain_file(saving, path, using):
    tensors = {
        "layer.0.weight": random((700, 901), "f4"),
        "empty": np.zeros((0, 3), "i4"),
        "scalar": np.array(3, "i2"),
        "名前 'with' \"quotes\"": np.arange(7) % 2 == 0,
        **{f"small.{at}": random(at + 1, "u1", at) for at in range(20)},
    }
    tree = to_device(tensors, using=using) | {"ours": to_device(tensors["scalar"])}
    tree["tied"] = tree["layer.0.weight"]
    assert saving(path, tree, metadata={"format": "pt"}) is None
    expected = tensors | {"ours": tensors["scalar"], "tied": tensors["layer.0.weight"]}
    for loaded in load_file(path), to_host(load(path)):
        assert loaded.keys() == expected.keys()
        for name, array in loaded.items():
            assert_same(array, expected[name])
    with safe_open(path, "np") as file:
        assert file.metadata() == {"format": "pt"}


@settings(max_examples=60)
@given(host_arrays().filter(lambda array: array.dtype.char != "D"))
def test_an_array_may_have_any_layout(tmp_path_factory, array):
    path = tmp_path_factory.getbasetemp() / "layout.safetensors"
    save_async(path, {"host": array, "device": to_device(array, order="K")}).result()
    for loaded in load_file(path).values():
        assert_same(loaded, array)


def test_pytorch_saves_each_of_its_types(torch, path):
    from safetensors.torch import load_file

    names = (
        "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64"
    )
    names += " complex64 float8_e4m3fn float8_e5m2 float8_e8m0fnu"
    bits = torch.from_numpy(random((5, 16)))
    there = bits.to(str(gpuferry.get_device()))
    save(path, {name: there.view(getattr(torch, name)) for name in names.split()})
    loaded = load_file(path)
    for name in names.split():
        assert loaded[name].dtype == getattr(torch, name)
        assert torch.equal(loaded[name].view(torch.uint8), bits)


def test_the_file_has_the_values_as_of_the_call(path):
    values = random(20 * MIB)
    on_host, on_device, steps = values.copy(), to_device(values), [1]
    transfer = save_async(path, {"host": on_host, "device": on_device, "steps": steps})
    on_host[:], steps[0] = 0, 2
    to_device(on_host, out=on_device)
    assert asyncio.run(asyncio.wait_for(transfer, 60)) is None and transfer.done()
    loaded = load(path)
    assert_same(loaded["host"], values)
    assert_same(to_host(loaded["device"]), values)
    assert loaded["steps"] == [1]


@pytest.mark.gpu
@pytest.mark.parametrize("size", RACE_SIZES)
def test_a_busy_gpu_holds_up_neither_the_call_nor_later_work(torch, path, size):
    tensor = torch.zeros(size, dtype=torch.uint8, device="cuda")
    ours = to_device(np.zeros(size, "u1"))
    shared = torch.from_dlpack(ours)
    # Kernels are loaded at their first use, which may wait.
    save_async(path, {"tensor": tensor.add_(0), "ours": ours}).result()
    stalled = stall(seconds=1)
    tensor.add_(1), shared.add_(1)
    transfer = save_async(path, {"tensor": tensor, "ours": ours})
    tensor.add_(1), shared.add_(1)
    assert not stalled.query() and not transfer.done()
    transfer.result()
    assert all((array == 1).all() for array in load_file(path).values())


def test_jax_can_donate_its_state_right_after_the_call(jax, path):
    step = jax.jit(lambda state: state + 1, donate_argnums=0)
    first = step(to_device(np.zeros(16 * MIB, "u1"), using="jax"))
    transfer = save_async(path, {"state": first})
    second = step(first)
    transfer.result()
    assert (load_file(path)["state"] == 1).all() and second[0] == 2
    with pytest.raises(gpuferry.ArrayTypeError, match="deleted"):
        save(path, [first])
    with pytest.raises(gpuferry.ArrayTypeError, match="outside jit"):
        jax.jit(lambda state: save(path, [state]))(second)


def test_the_arrays_are_let_go_of_with_their_snapshot(path, using):
    array = to_device(random(MIB), using=using)
    before = gpuferry.trim() or gpuferry.get_device().memory_stats().device_in_use
    transfer, reference = save_async(path, [array, to_device(random(MIB))]), weakref.ref(array)
    del array
    transfer.result()
    gpuferry.trim(), gc.collect(), gpuferry.trim()
    assert reference() is None and gpuferry.get_device().memory_stats().device_in_use <= before


def test_saves_land_in_order_under_the_name_as_of_the_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    transfers = [save_async("last", [random(8 * MIB >> at), at]) for at in range(8)]
    monkeypatch.chdir("/")
    save("~/last", [None, 8])
    assert all(each.done() for each in transfers) and load(tmp_path / "last") == [None, 8]
    assert os.listdir(tmp_path) == ["last"]


def test_a_full_disk_leaves_the_earlier_file_and_an_exit_waits(tmp_path):
    code = """
        import errno, os, resource, sys
        os.chdir(os.environ["FOLDER"])
        large = gpuferry.to_device(np.zeros(9 << 20, "u1"))
        gpuferry.save("full", [1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, -1))
        for call in gpuferry.save, lambda *arguments: gpuferry.save_async(*arguments).result():
            try:
                call("full", [large])
            except OSError as error:
                print(error.errno == errno.EFBIG and "full" in str(error))
        gpuferry.save_async("full", [large])
        for at in range(20):
            gpuferry.save_async("pending", [np.full(1 << 20, at, "u1")])
    """
    output, errors = run_alone(code, FOLDER=str(tmp_path))
    assert output.split() == ["True", "True"]
    assert errors.count("TransferWarning") == 1 and "too large" in errors
    assert load(tmp_path / "full") == [1] and (load(tmp_path / "pending")[0] == 19).all()
    assert sorted(os.listdir(tmp_path)) == ["full", "pending"]


def test_ctrl_c_leaves_the_earlier_file(path):
    code = """
        import os, signal
        endless = np.broadcast_to(np.zeros((1, 1), "u1").T, (1 << 17, 1 << 17))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        try:
            gpuferry.save(os.environ["FILE"], {"endless": endless})
        except KeyboardInterrupt:
            print("interrupted")
    """
    save(path, [1])
    assert run_alone(code, FILE=str(path))[0] == "interrupted\n"
    assert load(path) == [1] and os.listdir(path.parent) == [path.name]


def test_a_tree_may_span_gpus(driver, path):
    code = """
        import os
        values = np.arange(1 << 20)
        gpus = range(gpuferry.device_count())
        tree = [gpuferry.to_device(values + at, device=at) for at in gpus]
        gpuferry.save_async(os.environ["FILE"], tree).result()
        loaded = gpuferry.to_host(gpuferry.load(os.environ["FILE"]))
        assert all((loaded[at] == values + at).all() for at in gpus)
        gpuferry.save_async(os.environ["FILE"], tree[:1])
    """
    assert run_alone(code, FILE=str(path), GPUFERRY_DEVICE="0", **driver) == ("", "")
    assert_same(to_host(load(path))[0], np.arange(1 << 20))


def test_mistakes_are_refused_before_anything_is_written(saving, path):
    endless = {}
    endless["self"] = endless
    for error, text, tree, options in [
        (TypeError, r"tree\['a'\]\[1\] is of type object.*convert it", {"a": [0, object()]}, {}),
        (TypeError, r"PosixPath.*its str\(\)", [path], {}),
        (TypeError, "no valid Unicode", {"\udc80": np.zeros(1)}, {}),
        (TypeError, r"tree\['a'\].*no complex128", {"a": np.zeros(1, "c16")}, {}),
        (TypeError, r"tree\[0\].*elements of type", [np.array(["text"])], {}),
        (TypeError, "masked", [np.ma.masked_equal([1, 2], 1)], {}),
        (ValueError, "40 levels deep, or contains itself", endless, {}),
        (ValueError, "'step': 1", {}, {"metadata": {"step": 1}}),
        (ValueError, "metadata is of type str", {}, {"metadata": "text"}),
        (ValueError, "own", {}, {"metadata": {"gpuferry.checkpoint.version": "1"}}),
    ]:
        with pytest.raises(error, match=text) as raised:
            saving(path, tree, **options)
        assert isinstance(raised.value, gpuferry.Error)
    with pytest.raises(gpuferry.ArgumentError, match="path is of type dict"):
        saving({"a": np.zeros(1)}, path)
    with pytest.raises(gpuferry.ArgumentError, match="index of shards"):
        saving(path.with_suffix(".json"), {})
    with pytest.raises(FileNotFoundError, match="create it first"):
        saving(path / "below", {})
    assert os.listdir(path.parent) == []
