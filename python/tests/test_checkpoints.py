"""A nested checkpoint comes back from `load` as it was."""

import collections
import json
import math
import random as python_random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import gpuferry
from gpuferry import load, save, to_device, to_host
from rig import assert_same, by_its_library, whole


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.safetensors"


def described(tree):
    """Equal for trees of the same types, order and bits."""
    if isinstance(tree, gpuferry.DeviceArray):
        return "device", described(to_host(tree, order="K"))
    if isinstance(tree, np.ndarray | np.generic):
        return type(tree), tree.dtype, tree.shape, tree.flags.c_contiguous, tree.tobytes()
    if isinstance(tree, dict):
        extras = getattr(tree, "default_factory", None), described(getattr(tree, "_metadata", None))
        return type(tree), extras, described(list(tree.items()))
    if isinstance(tree, set | frozenset):
        return type(tree), sorted(map(repr, tree))
    return type(tree), list(map(described, tree)) if isinstance(tree, list | tuple) else repr(tree)


keys = st.integers() | st.sampled_from(
    ["", "a", "b", "a.b", "0", "a#2", "__metadata__", None, (1,)]
)
plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.complex_numbers()
arrays = st.sampled_from([(), (0,), (3,), (2, 3)]).map(whole)
leaves = st.one_of(
    plain,
    st.binary(),
    st.binary().map(bytearray),
    st.frozensets(keys),
    st.floats(width=32).map(np.float32),
    arrays.map(np.array),
    arrays.map(lambda each: np.array(each).T),
    arrays.map(lambda each: to_device(np.array(each).T, order="K")),
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(keys, inner),
        st.dictionaries(keys, inner).map(collections.OrderedDict),
    ),
    max_leaves=12,
)


@settings(max_examples=150)
@given(trees)
def test_any_tree_comes_back(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "tree.safetensors"
    save(path, [tree])
    assert described(load(path)) == described([tree])
    load_file(path)


def test_random_generators_and_bare_values_come_back(path):
    states = python_random.getstate(), np.random.get_state(), np.random.PCG64(1).state
    deepest = []
    for _ in range(39):
        deepest = (deepest,)
    for tree in states, None, 1 << 20_000, {1 << 20_000: whole(2)}, whole(3), {}, deepest:
        save(path, tree)
        assert load(path) == tree if type(tree) is int else type(load(path)) is type(tree)
    save(path, states)
    assert described(load(path)) == described(states)
    with pytest.raises(gpuferry.ArgumentError, match="40 levels"):
        save(path, [deepest])


def test_each_array_keeps_its_library_and_its_ties(path, using):
    values = whole((4, 5))
    weight = to_device(values, using=using)
    save(path, {"model": {"in": weight, "out": weight}, "step": np.array(3)})
    assert sorted(load_file(path)) == ["model.in", "step"]
    loaded = load(path)
    assert type(loaded["model"]["in"]) is type(weight) and type(loaded["step"]) is np.ndarray
    assert loaded["model"]["in"] is loaded["model"]["out"]
    assert_same(by_its_library(loaded["model"]["in"]), values)


def test_pytorchs_state_comes_back(torch, path):
    device = str(gpuferry.get_device())

    def training():
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 2), torch.nn.BatchNorm2d(3))
        model[1].bias = model[0].bias
        model.to(device, memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters())
        schedulers = torch.optim.lr_scheduler
        steps = schedulers.MultiStepLR(optimizer, [3]), schedulers.ReduceLROnPlateau(optimizer)
        return dict(zip(["model", "optimizer", "a", "b"], (model, optimizer, *steps), strict=True))

    def summary(tree):
        if isinstance(tree, torch.Tensor):
            return tree.device, tree.dtype, tree.stride(), tree.tolist()
        if isinstance(tree, dict):
            items = [(key, summary(item)) for key, item in tree.items()]
            return type(tree), getattr(tree, "_metadata", None), items
        return type(tree), list(map(summary, tree)) if isinstance(tree, list | tuple) else tree

    parts = training()
    parts["model"](torch.randn(2, 3, 4, 4, device=device)).square().sum().backward()
    parts["optimizer"].step()
    state = {name: part.state_dict() for name, part in parts.items()}
    save(path, state := state | {"shape": torch.Size([2, 3]), "random": torch.get_rng_state()})
    assert summary(loaded := load(path)) == summary(state)
    assert loaded["model"]["0.bias"] is loaded["model"]["1.bias"]

    out = training()["model"].state_dict()
    loaded = load(path, out={"model": out})
    assert summary(loaded) == summary(state) and loaded["model"]["0.weight"] is out["0.weight"]
    with pytest.raises(TypeError, match=r"tree\['model'\] is of type Sequential.*state_dict"):
        save(path, parts)


def test_jax_never_narrows_what_was_saved(jax, path):
    with jax.enable_x64(True):
        save(path, [wide := jax.numpy.array([(1 << 40) + 1])])
        assert load(path)[0] == wide
    with pytest.raises(gpuferry.ArrayTypeError, match=r"narrow its int64.*jax_enable_x64"):
        load(path)
    with pytest.raises(gpuferry.ArgumentError, match="never changes"):
        load(path, out=[wide])


def test_keys_out_and_dtype_apply_to_a_checkpoint(path):
    values = whole((4, 6))
    weight = to_device(values)
    tree = {"model": {"w": weight, "tied": weight}, "mean": values, "step": 3, "note": b"text"}
    save(path, tree)
    assert load(path, keys=["step", "note"], dtype="f2") == {"step": 3, "note": b"text"}
    assert list(load(path, keys="model")["model"]) == ["w", "tied"]
    parts = load(path, keys={"model.w": np.s_[:, 3:], "mean": 1}, dtype={"f4": "f8"})
    assert_same(to_host(parts["model.w"]), values[:, 3:].astype("f8"))
    assert_same(parts["mean"], values[1].astype("f8"))

    out = {"model": {"w": to_device(values * 0)}, "mean": values * 0, "step": 0, "other": [1]}
    loaded = load(path, out=out, progress=False)
    assert loaded["model"]["tied"] is out["model"]["w"] and loaded["mean"] is out["mean"]
    assert described(loaded) == described(tree)

    fresh = to_device(values * 0)
    out = {"model": {"w": fresh, "tied": to_device(values * 0)}, "mean": values * 0}
    assert load(path, keys=["model.tied"], out=out) == {"model.tied": out["model"]["tied"]}
    assert_same(to_host(out["model"]["tied"]), values)
    assert not out["mean"].any()
    for error, text, options in [
        (KeyError, "no entry and no tensor 'w'; choose among 'model', 'mean'", {"keys": ["w"]}),
        (KeyError, r"no array for out\['w'\]; nest", {"out": {"w": fresh}}),
        (KeyError, r"no array for out\['note'\]", {"out": {"note": np.zeros(4, "u1")}}),
        (ValueError, "no array; give None", {"keys": {"model": 0}}),
        (ValueError, "twice", {"keys": {"model": None, "model.w": 0}}),
        (ValueError, r"out\['model'\] is of type object", {"out": {"model": object()}}),
        (ValueError, r"out\['modle'\] is of type", {"out": {"modle": tree.copy}}),
        (ValueError, "out is of type str", {"out": "model"}),
        (
            ValueError,
            r"out\['mean'\] has shape",
            {"out": {"model": {"w": fresh}, "mean": whole(2)}},
        ),
        (ValueError, "using is", {"using": "tensorflow", "keys": ["step"]}),
    ]:
        with pytest.raises(error, match=text) as raised:
            load(path, **options)
        assert isinstance(raised.value, gpuferry.Error)
    assert not to_host(fresh).any()


def test_a_file_of_version_1_opens():
    """The file stays as it is for good. Its arrays are of every kind, whatever their library."""
    stored = Path(__file__).with_name("checkpoint-1.safetensors")
    loaded, matrix = (
        load(stored, using="numpy", device="cpu"),
        np.arange(6, dtype="f4").reshape(2, 3),
    )
    assert tuple(loaded.pop("size")) == (2, 3) and loaded["model"]["tied"] is loaded["model"]["a.b"]
    model = collections.OrderedDict({"a.b": matrix, "tied": matrix, "turned": matrix.T})
    model._metadata = collections.OrderedDict({"": {"version": 1}})
    factories = dict, list, set, int, float
    assert described(loaded) == described(
        {
            "model": model,
            "state": {0: {"step": np.array(7, "i8")}, (1, "x"): None},
            "kinds": [np.full(2, at, "i2") for at in range(7)],
            "plain": [True, -(1 << 63), 1 << 100, 0.1, -0.0, -math.inf, math.nan, 1 - 2j, "é\n"],
            "values": (b"\0\xff", bytearray(b"a"), np.float16(1.5), {1}, frozenset("a")),
            "counts": [collections.Counter([3, 3]), *map(collections.defaultdict, factories)],
        }
    )


TYPE_NAMES = "tuple set OrderedDict Counter torch.Size int complex bytes numpy numpy.scalar"
type_names = st.sampled_from([*TYPE_NAMES.split(), "permuted", "_metadata", "os.system"])
nodes = st.recursive(
    st.sampled_from([None, 0, 1, -1, "0x1", "", {"float": "inf"}, {"tensor": "w"}]),
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.fixed_dictionaries({"map": st.lists(inner, max_size=4)}),
        st.fixed_dictionaries({"type": type_names, "value": inner}),
        st.lists(inner, max_size=3).map(
            lambda axes: {"type": "permuted", "value": [{"tensor": "w"}, *axes]}
        ),
    ),
    max_leaves=6,
)


def save_structure(path, node, version="1"):
    metadata = {"version": version, "structure": json.dumps(node)}
    named = {f"gpuferry.checkpoint.{key}": text for key, text in metadata.items()}
    save_file({"w": whole((2, 3))}, path, named)


@settings(max_examples=200)
@given(nodes, st.sampled_from([None, ["w"], [""]]))
def test_any_structure_loads_or_is_refused(tmp_path_factory, node, keys):
    save_structure(path := tmp_path_factory.getbasetemp() / "any.safetensors", node)
    try:
        load(path, keys=keys)
    except (gpuferry.ModelFileError, gpuferry.MissingTensorError) as error:
        assert path.name in str(error)


def test_a_damaged_or_newer_structure_is_refused(path):
    for text, node, version in [
        ('version "2".*update', [], "2"),
        ("'os.system' is unknown", {"type": "os.system", "value": "true"}, "1"),
        ("unhashable", {"map": [[], 1]}, "1"),
        ("unhashable", {"map": [{"type": "numpy", "value": {"tensor": "w"}}, 1]}, "1"),
        ("has no axes", {"type": "permuted", "value": [{"tensor": "w"}, 0, 0]}, "1"),
    ]:
        save_structure(path, node, version)
        with pytest.raises(gpuferry.ModelFileError, match=f"{path.name}.*{text}"):
            load(path)
