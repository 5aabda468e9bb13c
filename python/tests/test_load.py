"""`load` gives what the safetensors package does."""

import json
import os
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import gpuferry
from gpuferry import load, to_device, to_host
from rig import assert_same, by_its_library, random, run_alone, whole


@pytest.fixture
def tensors():
    return {
        "layer.0.weight": random((700, 901), "f4"),
        "empty": np.zeros((0, 3), "i4"),
        "scalar": np.array(3, "i2"),
        "名前 'with' \"quotes\"": np.arange(7) % 2 == 0,
        **{f"small.{at}": random(at + 1, "u1", at) for at in range(80)},
    }


@pytest.fixture
def path(tensors, tmp_path):
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def assert_holds(loaded, expected, fetch=to_host):
    assert loaded.keys() == expected.keys()
    for name, array in loaded.items():
        assert_same(fetch(array), expected[name])


def test_each_library_gets_every_tensor(tensors, path, using):
    assert_holds(load(path, using=using), tensors, by_its_library)


def test_a_file_a_folder_and_shards_load_alike(tensors, path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (folder := tmp_path / "shards").mkdir()
    shards = {name: f"{at % 3}.safetensors" for at, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file(
            {name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard
        )
    (index := folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": shards})
    )
    for each in path, str(tmp_path), os.fsencode(folder), index, "~/shards":
        assert_holds(load(each), tensors)


def test_pytorch_gets_each_of_its_types_in_memory_of_its_own(torch, tmp_path):
    from safetensors.torch import load_file, save_file

    names = (
        "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64"
    )
    names += " complex64 float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"
    bits = torch.from_numpy(random((5, 16)))
    saved = {name: bits.clone().view(getattr(torch, name)) for name in names.split()}
    save_file(saved, path := tmp_path / "types.safetensors")
    loaded = load(path, using="torch")
    for name, expected in load_file(path).items():
        assert (loaded[name].dtype, loaded[name].shape) == (expected.dtype, expected.shape)
        assert loaded[name].untyped_storage().nbytes() == expected.nbytes
        assert torch.equal(loaded[name].view(torch.uint8).cpu(), bits)
    with pytest.raises(gpuferry.ArrayTypeError, match=r"'float4_e2m1fn_x2'.*F4.*torch"):
        load(path)


parts = st.integers(-5, 4) | st.builds(
    slice, *[st.none() | st.integers(-9, 9)] * 2, st.none() | st.integers(1, 3) | st.just(2**70)
)


@settings(max_examples=100)
@given(st.lists(parts, max_size=3), st.none() | st.integers(0, 3))
def test_a_part_is_what_numpy_picks(tmp_path_factory, index, ellipsis):
    path, values = tmp_path_factory.getbasetemp() / "parts.safetensors", whole((5, 6, 7))
    save_file({"w": values, "other": values}, path)
    if ellipsis is not None:
        index.insert(ellipsis, ...)
    index = index[0] if len(index) == 1 else tuple(index)
    assert_holds(load(path, keys={"w": index}), {"w": np.asarray(values[index])})


def test_keys_choose_and_dtype_converts(tensors, path):
    name, bfloat16 = "layer.0.weight", ml_dtypes.bfloat16
    assert list(load(path, keys=iter(["scalar", name]))) == ["scalar", name]
    assert list(load(path, keys="scalar")) == ["scalar"] and load(path, keys=[]) == {}
    loaded = load(path, keys={name: np.s_[:, 450:], "scalar": None}, dtype={"f4": bfloat16})
    with np.errstate(invalid="ignore"):
        narrow = tensors[name][:, 450:].astype(bfloat16)
    assert_holds(loaded, {name: narrow, "scalar": tensors["scalar"]})


def test_it_loads_into_strided_arrays(tensors, path, using):
    if using == "jax":
        pytest.skip("JAX's arrays never change")
    name = "layer.0.weight"
    out = {name: to_device(np.zeros((901, 700), "f4"), using=using).T, "epoch": 3}
    out["scalar"] = to_device(np.array(0, "i2"), using=using)
    loaded = load(path, out=out)
    assert all(loaded[key] is out[key] for key in (name, "scalar"))
    assert_holds(loaded, {key: tensors[key] for key in (name, "scalar")}, by_its_library)


def test_a_model_with_tied_weights_loads_in_place(torch, tmp_path):
    from safetensors.torch import save_model

    def tied():
        model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
        model[1].weight = model[0].weight
        return model

    saved, model = tied(), tied().to(str(gpuferry.get_device()), torch.float64)
    save_model(saved, path := str(tmp_path / "model.safetensors"))
    load(path, out=model.state_dict(), dtype="float64")
    for name, value in saved.state_dict().items():
        assert torch.equal(model.state_dict()[name].cpu(), value.double())


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_a_tied_array_gets_the_tensor_of_its_last_name(tmp_path, names):
    tensors, path = {"a": np.zeros(3), "b": np.ones(3)}, tmp_path / "model.safetensors"
    gpuferry.save(path, tensors)
    load(path, out=dict.fromkeys(names, tied := gpuferry.to_device(np.full(3, 2.0))))
    assert_same(gpuferry.to_host(tied), tensors[names[-1]])


def test_pytorchs_narrow_floats_need_no_slow_import(torch, tmp_path):
    code = """
        import os, sys, torch
        device, path = str(gpuferry.get_device()), os.environ["FILE"]
        half = torch.randn(3, 4, device=device).bfloat16()
        tree = {"half": half, "turned": half.T, "bits": half.view(torch.int16), "step": 1}
        gpuferry.save(path, tree)
        loaded = gpuferry.load(path)
        for name in "half", "turned", "bits":
            assert torch.equal(loaded[name], tree[name]) and loaded[name].dtype == tree[name].dtype
        assert loaded["turned"].stride() == (1, 4)
        gpuferry.save(path, {"half": half})
        out = torch.nn.Parameter(torch.zeros_like(half))
        gpuferry.load(path, out={"half": out})
        assert torch.equal(out, half) and out._version > 0
        print("ml_dtypes" in sys.modules)
        try:
            gpuferry.load(path, out={"half": tree["bits"]})
        except TypeError as error:
            print(error)
    """
    imported, error = run_alone(code, FILE=str(tmp_path / "saved"))[0].splitlines()
    assert imported == "False" and "holds int16 but gets bfloat16" in error


def test_a_bar_counts_all_bytes(tensors, path, capsys, monkeypatch):
    monkeypatch.setattr(gpuferry._load_plan, "_STEP_BYTES", 1000)
    assert_holds(load(path, progress=True), tensors)
    assert "2.53M/2.53M" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(gpuferry.LibraryError, match="tqdm"):
        load(path, progress=True)


def test_mistakes_are_refused_before_anything_is_written(path):
    name, scalar = "layer.0.weight", to_device(np.array(0, "i2"))
    wrong = to_device(np.zeros((700, 900), "f4"))
    for error, text, options in [
        (KeyError, f'no tensor "0.weight"; it has "{name}"$', {"keys": ["0.weight"]}),
        (KeyError, 'no tensor "bias"', {"out": {"scalar": scalar, "bias": wrong}}),
        (ValueError, "strings", {"keys": [0]}),
        (ValueError, "weight.*forwards", {"keys": {name: np.s_[::-1]}}),
        (ValueError, "700 is no index", {"keys": {name: 700}}),
        (ValueError, "no index", {"keys": {name: [0, 1]}}),
        (ValueError, "each axis", {"keys": {name: (0, 0, 0)}}),
        (ValueError, "no index", {"keys": {name: np.array([1])}}),
        (ValueError, "state_dict", {"out": [scalar]}),
        (ValueError, "name 'model'", {"out": {"model": {"scalar": scalar}}}),
        (ValueError, "name 'scalar'", {"out": {"scalar": None}}),
        (
            ValueError,
            "no array by the name 'empty'",
            {"out": {"scalar": scalar}, "keys": ["empty"]},
        ),
        (ValueError, r"weight.*\(700, 900\)", {"out": {"scalar": scalar, name: wrong}}),
        (TypeError, "scalar.*int16.*mapping", {"out": {"scalar": scalar}, "dtype": "f4"}),
        (TypeError, "tensor.*complex64", {"dtype": "c8"}),
    ]:
        with pytest.raises(error, match=text) as raised:
            load(path, **options)
        assert isinstance(raised.value, gpuferry.Error)
    assert to_host(scalar) == 0
    with pytest.raises(FileNotFoundError, match="nothing"):
        load(path.with_name("nothing"))
    with pytest.raises(gpuferry.ArgumentError, match="int"):
        load(3)
    os.truncate(path, 100_000)
    with pytest.raises(gpuferry.ModelFileError, match=r"model.safetensors: tensor .* cut short"):
        load(path)
