"""Bad input gets a typed error that names the cause."""

import pickle

import numpy as np
import pytest

import gpuferry
from gpuferry import ArgumentError, ArrayTypeError, map_chunks, prefetch, to_device, to_host

X = np.arange(6.0).reshape(3, 2)
READ_ONLY = np.broadcast_to(X, X.shape)
OVERLAPPING = np.lib.stride_tricks.as_strided(np.zeros(6), (3, 2), (8, 8))
VAST = np.broadcast_to(np.zeros(1), (1 << 50,))


def same(x):
    return x


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: to_device([1, 2]), ArrayTypeError, "type int"),
        (lambda: to_device(np.ma.masked_less(X, 3)), ArrayTypeError, "filled"),
        (lambda: to_device(None), ArrayTypeError, "NoneType"),
        (lambda: to_device(to_device(X)), ArrayTypeError, "no array in host memory"),
        (lambda: to_device(np.array(["a"])), ArrayTypeError, "<U1"),
        (lambda: to_device([X] * 9 + [np.array([None])]), ArrayTypeError, "object"),
        (lambda: to_device(np.zeros(2, "i4,i4")), ArrayTypeError, "booleans or numbers"),
        (lambda: to_device(np.zeros(2, "M8[s]")), ArrayTypeError, "datetime64"),
        (lambda: to_device(X, using="tf"), ArgumentError, "'torch'"),
        (lambda: to_device(X, stream="fast"), ArgumentError, "'fast'"),
        (lambda: to_device(X, stream=7777), ArgumentError, "PyTorch or CuPy stream"),
        (lambda: to_device(X, order="F"), ArgumentError, '"K"'),
        (lambda: to_host(X, keep_shared="no"), ArgumentError, "True or False"),
        (lambda: to_host(X, using="cupy"), ArgumentError, "'torch'"),
        (lambda: np.asarray(gpuferry.to_device_async(X)), ArrayTypeError, "result"),
        (lambda: prefetch([], resumable=True), ArgumentError, "no state_dict"),
        (lambda: gpuferry.Device(pinned_budget=float("inf")), ArgumentError, "whole number"),
        (lambda: to_device(X, device="tpu"), ArgumentError, "`tpu`"),
        (lambda: to_device(X, device="\ud800"), ArgumentError, "names no device"),
        (lambda: to_device(X, device=f"cuda:{1 << 64}"), ArgumentError, "names no device"),
        (lambda: to_device(X, device=f"cuda:{1 << 40}"), gpuferry.NoDeviceError, "GPU"),
        (lambda: to_device(X, device=-1), ArgumentError, "-1"),
        (lambda: to_device(X, device=99), gpuferry.NoDeviceError, "GPU"),
        (lambda: to_device(X, out=to_device(X.T)), ArgumentError, r"\(2, 3\).*\(3, 2\)"),
        (lambda: to_device(X, out=to_device(X.astype("i8"))), ArrayTypeError, "int64.*float64"),
        (lambda: to_device([X], out=to_device(X)), ArgumentError, "list of 1"),
        (lambda: to_device(VAST), gpuferry.OutOfMemoryError, str(8 << 50)),
        (lambda: to_host("text"), ArrayTypeError, "str"),
        (lambda: to_host(to_device(X), out=READ_ONLY), ArgumentError, "read-only"),
        (lambda: to_host(to_device(X), out=OVERLAPPING), ArgumentError, "overlap"),
        (lambda: to_host(to_device(X), out=to_device(X)), ArrayTypeError, "DeviceArray"),
        (lambda: to_host({"a": to_device(X)}, out={"b": X}), ArgumentError, r"\['b'\].*\['a'\]"),
        (lambda: map_chunks(X, X), ArgumentError, "function first"),
        (lambda: map_chunks(same), ArgumentError, "no arrays"),
        (lambda: map_chunks(same, X, X.T), ArgumentError, r"\(3, 2\), \(2, 3\)"),
        (lambda: map_chunks(same, np.array(1)), ArgumentError, "axis 0"),
        (lambda: map_chunks(same, X, chunk=0), ArgumentError, "chunk is 0"),
        (lambda: map_chunks(same, X, chunk=1.5), ArgumentError, "whole number"),
        (lambda: map_chunks(same, X, halo=-1), ArgumentError, "halo is -1"),
        (lambda: map_chunks(same, X, out=READ_ONLY), ArgumentError, "read-only"),
        (lambda: map_chunks(same, X, out=np.zeros((3, 2), "f4")), ArrayTypeError, "float32"),
        (lambda: map_chunks(same, X, out=(X + 1, X + 2)), ArgumentError, "1 arrays where 2"),
        (lambda: map_chunks(lambda x: (x, x), X, out=(X + 1,) * 2), ArgumentError, "shares"),
        (lambda: map_chunks(lambda x: None, X), ArrayTypeError, "NoneType.*return"),
        (lambda: map_chunks(lambda x: np.zeros(7), X), ArgumentError, r"3 rows.*\(7,\)"),
        (lambda: map_chunks(lambda x: np.eye(len(x)), X, chunk=2), ArgumentError, r"\(1, 1\)"),
        (lambda: prefetch(5), ArgumentError, "not iterable"),
        (lambda: prefetch([], depth=0), ArgumentError, "depth is 0"),
        (lambda: gpuferry.pinned_empty(-1), ArgumentError, "-1"),
        (lambda: gpuferry.pinned_empty((1 << 40, 1 << 40)), ArgumentError, "bytes"),
        (lambda: gpuferry.pinned_empty(1 << 50), gpuferry.OutOfMemoryError, "budget"),
        (lambda: gpuferry.pinned_empty(1, object), ArrayTypeError, "object"),
        (lambda: gpuferry.Stream("urgent"), ArgumentError, "high"),
        (lambda: gpuferry.Stream(-99), ArgumentError, "-99"),
        (lambda: gpuferry.Device(workers=0), ArgumentError, "workers is 0"),
    ],
)
def test_a_refusal_names_its_cause(call, kind, words):
    with pytest.raises(kind, match=words) as caught:
        call()
    assert isinstance(caught.value, gpuferry.Error)


@pytest.mark.parametrize("name", [name for name in gpuferry.__all__ if name.endswith("Error")])
def test_an_error_crosses_to_another_process(name):
    kind = getattr(gpuferry, name)
    assert type(pickle.loads(pickle.dumps(kind("why")))) is kind
    # Dask restores it in this way.
    assert type(kind.__new__(kind)) is kind


def test_a_bad_out_spares_the_others():
    good = np.zeros((3, 2))
    with pytest.raises(ValueError, match="shape"):
        to_host(to_device([X, X]), out=[good, np.zeros(5)])
    assert not good.any()


def test_a_stream_of_another_device_is_refused():
    stream = gpuferry.Stream(device=gpuferry.Device("cpu", workers=1))
    with pytest.raises(ArgumentError, match="belongs to"):
        to_device(X, stream=stream, device=gpuferry.get_device())


@pytest.mark.gpu
def test_host_arrays_are_not_the_gpus():
    with pytest.raises(gpuferry.LibraryError, match="CPU device"):
        to_device(X, using="numpy")
    with pytest.raises(ArrayTypeError, match="host memory"):
        to_device(X, out=X + 1)


def test_a_device_array_points_to_using():
    with pytest.raises(AttributeError, match='using="torch"'):
        gpuferry.to_device(X).to("cuda")
