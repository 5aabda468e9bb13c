"""Arrays move, other leaves pass through, and no container changes its class or its attributes."""

import collections
import collections.abc
import dataclasses
import types
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuferry
from gpuferry import ArgumentError, ArrayTypeError, DeviceArray, prefetch, to_device, to_host
from rig import assert_same, random

X = np.arange(6.0)
Point = collections.namedtuple("Point", "x y")


class Tagged:
    """Its constructor takes other arguments than that of its base."""

    def __init__(self, tag, items):
        super().__init__(items)
        self.tag = tag


class TaggedList(Tagged, list): ...


class TaggedDict(Tagged, dict): ...


class TaggedOrderedDict(Tagged, collections.OrderedDict): ...


class TaggedDeque(Tagged, collections.deque): ...


class TaggedUserDict(Tagged, collections.UserDict): ...


class TaggedPoint(Point): ...


class TaggedDefaultDict(collections.defaultdict): ...


class TaggedTuple(tuple):
    def __new__(cls, tag, items):
        return tagged(super().__new__(cls, items), tag)


class SlottedList(list):
    __slots__ = ("tag",)


class Frozen(collections.abc.Mapping):
    def __init__(self, tag, items):
        self.tag, self._items = tag, dict(items)

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Store(Frozen, collections.abc.MutableMapping):
    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]


@dataclasses.dataclass(frozen=True)
class Pair:
    first: object
    second: object


def tagged(container, tag):
    object.__setattr__(container, "tag", tag)
    return container


def containers(children):
    lists, tags = st.lists(children, max_size=3), st.text(max_size=2)
    dicts = st.dictionaries(st.text(max_size=2) | st.integers(0, 3), children, max_size=3)
    sequences = st.sampled_from([list, tuple, lambda items: collections.deque(items, 5)])
    mappings = st.sampled_from([dict, collections.OrderedDict, types.MappingProxyType])
    own_mappings = [TaggedDict, TaggedOrderedDict, TaggedUserDict, Frozen, Store]
    return st.one_of(
        st.builds(lambda kind, items: kind(items), sequences, lists),
        st.builds(lambda kind, items: kind(items), mappings, dicts),
        *[st.builds(kind, tags, lists) for kind in (TaggedList, TaggedTuple, TaggedDeque)],
        *[st.builds(kind, tags, dicts) for kind in own_mappings],
        st.builds(tagged, st.builds(SlottedList, lists), tags),
        st.builds(tagged, st.builds(collections.OrderedDict, dicts), tags),
        st.builds(tagged, st.builds(TaggedDefaultDict, st.just(list), dicts), tags),
        *[
            st.builds(tagged, st.builds(kind, children, children), tags)
            for kind in (TaggedPoint, Pair)
        ],
    )


arrays = st.builds(
    random, st.sampled_from([(), 0, 5, (2, 3)]), st.sampled_from("?hf"), st.integers(0, 9)
)
others = st.sampled_from([None, True, 3, 2.5, "text", np.dtype("f4"), np.float32, len])
pytrees = st.recursive(arrays | arrays | others, containers, max_leaves=12).map(
    lambda it: {"it": it}
)


def described(tree, array_type):
    """All that a user could see of it, as plain values."""
    if isinstance(tree, np.ndarray | DeviceArray):
        assert type(tree) is array_type
        return tree.shape, tree.dtype, np.asarray(tree).tobytes()
    if isinstance(tree, collections.abc.Mapping):
        items = tree.items()
    elif isinstance(tree, list | tuple | collections.deque):
        items = enumerate(tree)
    elif isinstance(tree, Pair):
        items = enumerate([tree.first, tree.second])
    else:
        return tree
    attributes = [getattr(tree, name, None) for name in ("tag", "maxlen", "default_factory")]
    return type(tree), attributes, [(key, described(each, array_type)) for key, each in items]


@settings(max_examples=150)
@given(pytrees)
def test_any_pytree_keeps_its_structure_classes_and_values(tree):
    expected, on_device = described(tree, np.ndarray), to_device(tree)
    for up in on_device, gpuferry.to_device_async(tree).result(), next(prefetch([tree])):
        assert described(up, DeviceArray) == expected
    for down in to_host(on_device), gpuferry.to_host_async(on_device).result():
        assert described(down, np.ndarray) == expected
    assert to_host(on_device, out=down) is down and to_device(down, out=up) is up
    assert described(tree, np.ndarray) == described(up, DeviceArray) == expected


def test_pytrees_keep_their_types():
    point = collections.namedtuple("Point", "x y")
    lists = collections.defaultdict(list, k=[np.ones(1)])
    tree = {
        "a": (point(np.arange(2), np.arange(3)), []),
        "b": lists,
        "c": collections.UserDict(u=np.arange(4)),
        "d": types.MappingProxyType({"m": np.arange(5)}),
    }
    on_device = to_device(tree)
    assert type(on_device["a"][0].y) is gpuferry.DeviceArray
    assert type(lists["k"][0]) is type(tree["c"]["u"]) is np.ndarray
    back = to_host(on_device)
    assert (type(back["a"][0]), back["a"][1], back["b"].default_factory) == (point, [], list)
    assert type(back["c"]) is collections.UserDict
    assert [len(x) for x in (*back["a"][0], back["c"]["u"], back["d"]["m"])] == [2, 3, 4, 5]


def test_a_dict_whose_keys_are_its_attributes():
    batch = type("Batch", (dict,), {})(x=np.ones(1))
    batch.__dict__ = batch
    assert type(to_device(batch).x) is gpuferry.DeviceArray


def test_a_dataclass_is_a_pytree():
    frame = dataclasses.make_dataclass("Frame", ["pixels", "masks"], frozen=True, slots=True)
    source, out = frame(np.ones(2), [np.arange(3)]), frame(np.zeros(2), [np.zeros(3, int)])
    on_device = to_device(source)
    assert (type(on_device), type(on_device.masks[0])) == (frame, gpuferry.DeviceArray)
    assert to_host(on_device, out=out).masks[0].tolist() == source.masks[0].tolist() == [0, 1, 2]


def test_a_dict_of_outs_is_matched_by_key():
    out = {"b": np.zeros(2), "a": np.zeros(2)}
    to_host(to_device({"a": np.ones(2), "b": np.full(2, 2.0)}), out=out)
    assert (out["a"].tolist(), out["b"].tolist()) == ([1, 1], [2, 2])


@pytest.mark.parametrize(
    "call", [to_device, to_host, gpuferry.to_device_async, gpuferry.to_host_async]
)
def test_what_was_meant_as_an_array_is_refused(call):
    for mistake in None, 3, "text", object(), [1, 2], (1.5,), [[1, 2], [3, 4]]:
        with pytest.raises(ArrayTypeError, match="array"):
            call(mistake)
    for tree in {"state": {}, "param_groups": [{"lr": 0.1, "params": [0, 1]}]}, [], ["a", 1]:
        result = call(tree)
        assert (result.result() if isinstance(result, gpuferry.Transfer) else result) == tree


def test_out_gets_the_other_leaves_too():
    out = {"w": X * 0, "group": {"lr": 0.1, "betas": (0.9, 0.99)}, "pair": Pair(X * 0, 1)}
    new = {"w": X, "group": {"lr": 0.2, "betas": (0.8, 0.99)}, "pair": Pair(X, 2)}
    weights = out["w"]
    assert to_host(to_device(new), out=out) is out and out["w"] is weights
    assert described(out, np.ndarray) == described(new, np.ndarray)
    with pytest.raises(ArgumentError, match=r"out\['w'\] is one ndarray but its source is one int"):
        to_host({"w": 1}, out={"w": weights})


def test_a_class_that_mirrors_its_items_mirrors_the_new_ones():
    class Mirror(dict):
        def __setitem__(self, key, value):
            super().__setitem__(key, value)
            vars(self).setdefault("order", []).append(key)
            setattr(self, key, value)

    source = Mirror()
    source["x"] = X
    moved = to_device(source)
    moved["y"] = 1
    assert moved.x is moved["x"] and type(moved.x) is DeviceArray
    assert source.x is X and (source.order, moved.order) == (["x"], ["x", "y"])


def test_a_mapping_that_makes_its_values_is_never_changed_silently(tmp_path):
    np.savez(tmp_path / "a.npz", x=X)
    with np.load(tmp_path / "a.npz") as file, pytest.warns(gpuferry.PytreeWarning, match="NpzFile"):
        assert_same(to_host(to_device(file)["x"]), X)
    computed = type("Computed", (Store,), {"__getitem__": lambda self, key: X + 1})("", {"x": 0})
    with pytest.raises(ArrayTypeError, match=r"x\[0\]: can't make a Computed"):
        to_device([computed])
    assert computed._items == {"x": 0}


def test_an_error_names_the_path_to_its_leaf_briefly():
    many = {f"layer{at}": X for at in range(300)}
    on_device, cyclic, deep = to_device(many), [X], X
    cyclic.append({"self": cyclic})
    for _ in range(5000):
        deep = [deep]
    overlapping = np.lib.stride_tricks.as_strided(X + 1, (6,), (0,))
    for call, words in [
        (lambda: to_host(on_device, out=many | {"layer7": X[1:]}), "out['layer7']: out has shape"),
        (lambda: to_device(many | {"layer7": X[1:]}, out=on_device), "out['layer7']: "),
        (lambda: to_host(on_device, out=dict(list(many.items())[1:])), "keys ['layer0']"),
        (lambda: to_host(on_device, out={}), "keys ['layer0', "),
        (lambda: to_host(to_device([X, X]), out=[X + 1, overlapping]), "d[1]: "),
        (lambda: to_device(many | {"a": Pair(X, [np.array(["a"])])}), "x['a'].second[0]: "),
        (lambda: to_host(many | {"a" * 999: np.array([None])}), "d['aaa"),
        (lambda: to_device([0, "", on_device]), "x[2]['layer0']: "),
        (lambda: to_device(cyclic), "x[1]['self']: this list contains itself"),
        (lambda: next(prefetch([cyclic])), "batch[1]['self']: this list contains itself"),
        (lambda: to_host(deep), "nested too deeply"),
    ]:
        with pytest.raises(gpuferry.Error) as caught:
            call()
        assert words in str(caught.value) and len(str(caught.value)) < 300


class Registered:
    def __init__(self, array, name):
        self.array, self.name = array, name


def check_is_understood(kind):
    source = tagged(kind(X.astype("f4"), "name"), "tag")
    source._cache = source.array
    for moved in to_device([source])[0], next(prefetch([source])):
        assert (type(moved), type(moved.array), moved.name, moved.tag) == (
            kind,
            DeviceArray,
            "name",
            "tag",
        )
        assert_same(to_host(moved).array, source.array)
        assert not hasattr(moved, "_cache")
    out = kind(np.zeros(6, "f4"), "name")
    assert_same(to_host(moved, out=out).array, source.array)


def test_a_type_that_is_registered_with_pytorch(torch):
    kind = type("ForTorch", (Registered,), {})
    torch.utils._pytree.register_pytree_node(
        kind, lambda it: ([it.array], it.name), lambda arrays, name: kind(*arrays, name)
    )
    check_is_understood(kind)
    largest = torch.rand(3, 4).max(0)
    moved = to_device({"max": largest, "size": largest.values.shape}, using="torch")
    assert type(moved["max"]) is type(largest) and type(moved["size"]) is torch.Size
    assert torch.equal(moved["max"].indices.cpu(), largest.indices)


def test_a_type_that_is_registered_with_jax(jax):
    kind = type("ForJax", (Registered,), {})
    jax.tree_util.register_pytree_node(
        kind, lambda it: ([it.array], it.name), lambda name, arrays: kind(*arrays, name)
    )
    check_is_understood(kind)
    with pytest.raises(ArrayTypeError, match="key_data"):
        to_host([jax.random.key(0)])


def test_a_registered_dataclass_keeps_its_static_fields(jax):
    kind = dataclasses.make_dataclass("State", ["weights", "rate"])
    jax.tree_util.register_dataclass(kind, data_fields=["weights"], meta_fields=["rate"])
    moved = to_device(kind(X, np.float32(1)))
    assert (type(moved), type(moved.weights), type(moved.rate)) == (kind, DeviceArray, np.float32)


def test_a_packed_sequence_moves_as_by_its_own_method(torch):
    packed = torch.nn.utils.rnn.pack_sequence([torch.rand(2, 3), torch.rand(4, 3)], False)
    lstm = torch.nn.LSTM(3, 2).to(str(gpuferry.get_device()))
    expected = lstm(packed.to(str(gpuferry.get_device())))[0].data
    for moved in to_device(packed, using="torch"), next(prefetch([packed], using="torch")):
        assert moved.batch_sizes is packed.batch_sizes and torch.equal(
            lstm(moved)[0].data, expected
        )


def test_arrows_columns_move_or_pass_or_are_refused_by_name():
    arrow = pytest.importorskip("pyarrow")
    batch = {"x": arrow.array([1, 2]), "names": arrow.array(["a"]), "holes": arrow.array([1, None])}
    with pytest.warns(gpuferry.PytreeWarning, match="holes"):
        [moved] = prefetch([batch])
    assert to_host(moved["x"]).tolist() == [1, 2]
    for key in "names", "holes":
        assert moved[key] is batch[key]
        with pytest.raises(gpuferry.Error, match=key):
            to_device({key: batch[key]})


def test_sparse_and_masked_arrays_stay_with_one_warning(torch):
    sparse = pytest.importorskip("scipy.sparse")
    for array in np.ma.array(X), np.ma.masked_less(X, 3), torch.eye(2).to_sparse(), sparse.eye(2):
        with warnings.catch_warnings(record=True, action="always") as caught:
            batches = list(prefetch([{"x": X, "odd": array}] * 3))
        assert [type(each["odd"]) for each in batches] == [type(array)] * 3
        [warning] = caught
        assert "batch['odd'] stays" in str(warning.message) and warning.filename == __file__


@pytest.mark.parametrize("kind", [TaggedUserDict, Store, Frozen, TaggedDict])
def test_children_that_are_one_object_stay_apart(kind):
    moved = to_device(kind("", {"input": X, "label": X}))
    assert moved["input"] is not moved["label"]
    out = kind(0, {"x": X * 0, "step": 0, "epoch": 0})
    result = to_host(kind("", {"x": X, "step": 7, "epoch": 0}), out=out)
    assert (result["step"], result["epoch"], result.tag) == (7, 0, 0)


def test_a_subclass_may_reorder_its_keys_or_index_its_items():
    backwards = type("Backwards", (dict,), {"__iter__": lambda self: reversed(self.keys())})
    assert to_host(backwards(a=np.array(1), b=np.array(2))) == {"a": 1, "b": 2}
    source = tagged(TaggedList("", [X, X]), {"by name": {"first": X}, "names": ["first"]})
    moved = to_device(source)
    assert moved.tag["by name"]["first"] is moved[0] and moved.tag["names"] is source.tag["names"]
    moved = to_device(collections.UserList([X, 1]))
    assert (type(moved), type(moved[0]), moved[1]) == (collections.UserList, DeviceArray, 1)


def test_a_mapping_of_ones_own_may_be_refilled_though_it_holds_no_array():
    labels = Store("", {})

    def source():
        for labels["at"] in range(4):
            yield X, labels

    assert [each["at"] for _, each in prefetch(source())] == [0, 1, 2, 3]


def test_a_mapping_that_only_remembers_its_last_value_is_not_taken_to_hold_it():
    class Remembering(Frozen):
        def __getitem__(self, key):
            self.last = X + 1
            return self.last

    with pytest.warns(gpuferry.PytreeWarning):
        assert type(to_device(Remembering("", {"x": 0}))["x"]) is DeviceArray
