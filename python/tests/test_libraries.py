"""Arrays of NumPy, PyTorch, CuPy and JAX, as results, sources and destinations."""

import sys
import warnings

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuferry
from gpuferry import to_device, to_host
from rig import MIB, assert_same, by_its_library, host_arrays, random, run_alone, whole

ARRAY_TYPES = {"numpy": "ndarray", "torch": "Tensor", "cupy": "ndarray", "jax": "Array"}
# JAX narrows wider types by default.
COMMON = st.sampled_from(["?", "i1", "u1", ">i2", "i4", "f2", "f4", ">f4", "c8"]).map(np.dtype)


@settings(max_examples=40)
@given(x=host_arrays(dtypes=COMMON))
def test_a_result_is_the_librarys_own(using, x):
    d = to_device(x, using=using)
    assert isinstance(d, getattr(sys.modules[using], ARRAY_TYPES[using]))
    assert_same(by_its_library(d), x)
    assert_same(to_host(d), x)


@pytest.mark.parametrize("count", [2, 10, 100])
def test_so_are_those_of_a_batch(using, count):
    batch = [random((at % 4, 3), ["f4", "u1", "i2"][at % 3], at) for at in range(count)]
    batch += [np.array(7, "i4"), random(3 * MIB)]
    for d, x in zip(to_device(batch, using=using), batch, strict=True):
        assert_same(by_its_library(d), x)


def test_a_batch_of_nothing_but_empty_arrays(using):
    results = to_device([np.zeros((0, 3), "f4")] * 100, using=using)
    assert_same(by_its_library(results[-1]), np.zeros((0, 3), "f4"))


@pytest.mark.parametrize("shape", [(4, 5, 6), (90, 100, 110)])
@pytest.mark.parametrize(
    "view", [lambda x: x[1:, ::2], lambda x: x[:, :, 3], lambda x: x.swapaxes(0, 2)]
)
def test_strided_views_are_read_and_written(using, shape, view):
    x = whole(shape)
    d = to_device(x, using=using)
    assert_same(to_host(view(d)), view(x))
    if using != "jax":
        view(x)[...] = whole(view(x).shape, 1)
        to_device(view(x), out=view(d))
        assert_same(by_its_library(d), x)


def test_a_jax_array_is_never_written():
    pytest.importorskip("jax")
    with pytest.raises(gpuferry.ArgumentError):
        to_device(whole(3), out=to_device(whole(3), using="jax"))


@pytest.mark.gpu
def test_cupys_reversed_and_repeated_views(cupy):
    x = whole((50, 60))
    d = cupy.asarray(x)
    assert_same(to_host(d[::-1, ::-3]), x[::-1, ::-3])
    assert_same(to_host(cupy.broadcast_to(d[0], (7, 60))), np.broadcast_to(x[0], (7, 60)))


def test_bfloat16_keeps_its_bits(torch):
    x = torch.randn(40, 50).bfloat16().T
    d = to_device(x, using="torch")
    assert d.dtype == torch.bfloat16 and torch.equal(d.cpu(), x)
    assert torch.equal(torch.from_dlpack(to_device(x)).cpu(), x)
    assert torch.equal(to_host(d, out=torch.empty_like(x)), x)
    assert torch.equal(to_device(to_host(d), using="torch"), d)


def test_bfloat16_is_that_of_ml_dtypes_even_if_it_was_saved_as_its_bits():
    x = np.arange(9).astype(ml_dtypes.bfloat16)[::2]
    bits = x.copy().view([("bfloat16", "u2")])
    for result in to_host(to_device(x)), to_host(to_device(bits)), to_host(bits, out=x * x):
        assert_same(result, x)


def test_without_ml_dtypes_it_is_refused_rather_than_cast_to_nonsense():
    run_alone("""
        import pytest, sys
        sys.modules["ml_dtypes"] = None
        with pytest.raises(gpuferry.LibraryError, match="ml_dtypes; install"):
            gpuferry.pinned_empty(4, "bfloat16")
    """)


def test_a_pinned_array_takes_pytorchs_types(torch):
    types = [gpuferry.pinned_empty(4, each).dtype for each in (torch.bfloat16, torch.int16)]
    assert types == [ml_dtypes.bfloat16, np.int16]


@pytest.mark.cpu
def test_jaxs_arrays_are_committed_as_by_device_put_and_sharded_ones_are_told_apart(jax):
    run_alone("""
        import jax, pytest
        jax.config.update("jax_num_cpu_devices", 2)
        x, mesh = np.arange(8, dtype="f4"), jax.sharding.Mesh(jax.devices(), "i")
        sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.sharding.PartitionSpec("i")))
        ours = gpuferry.to_device(x, using="jax")
        [(passed, fetched)] = gpuferry.prefetch([(sharded, x)], using="jax")
        assert passed is sharded and (ours + sharded + fetched == 3 * x).all()
        assert gpuferry.to_device(x, using="jax", device=jax.devices()[0]).committed
        for call in gpuferry.to_device, gpuferry.to_host:
            with pytest.raises(gpuferry.ExportError, match="device_get"):
                call(sharded)
    """)


def test_a_jax_array_on_the_default_device_is_uncommitted(jax):
    assert not to_device(whole(3), using="jax").committed


def test_tensors_with_gradients_and_lazy_bits(torch):
    x = torch.randn(5, dtype=torch.complex64, requires_grad=True)
    for tensor in (x, to_device(x, using="torch").requires_grad_()):
        assert_same(to_host(tensor.conj()), x.detach().numpy().conj())
    with pytest.raises(gpuferry.ArrayTypeError, match="sparse"):
        to_device(torch.eye(2).to_sparse())
    with pytest.raises(gpuferry.ArrayTypeError, match="torch has no"):
        to_device(np.zeros(2, np.longdouble), using="torch")


def test_autograd_sees_a_write_and_no_other(torch):
    first, second, *_ = to_device([whole(3)] * 100, using="torch")
    weight = torch.ones_like(first, requires_grad=True)
    losses = [(weight * first).sum() for _ in range(2)]
    second.add_(1)
    losses[0].backward()
    to_device(whole(3, 1), out=first)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        losses[1].backward()


def test_libraries_are_imported_only_when_asked_for():
    run_alone("""
        import sys
        gpuferry.to_host(gpuferry.to_device([np.ones(3)]))
        gpuferry.trim()
        assert not {"torch", "cupy", "jax", "ml_dtypes"} & set(sys.modules)
        sys.modules["cupy"] = None
        try:
            gpuferry.to_device(np.ones(3), using="cupy")
            sys.exit("no error")
        except gpuferry.LibraryError as error:
            assert "install it" in str(error)
    """)


@pytest.mark.gpu
def test_a_pytree_of_mixed_tensors_comes_down_as_each_would(torch):
    z = torch.randn(64, 64, dtype=torch.complex64, device="cuda")
    odd = [
        z.conj(),
        z[0, :1].conj().imag,
        z.T,
        z.cpu(),
        torch.nn.Parameter(z.real + 1),
        z[:0],
        z[0, 0],
    ]
    tree = [each for other in odd for each in (z + 1, other)]
    for result, tensor in zip(to_host(tree), tree, strict=True):
        assert_same(result, tensor.numpy(force=True))
    with warnings.catch_warnings(action="ignore"):
        refused = [z.to_sparse(), z.to_sparse_csr(), torch.nested.nested_tensor([z.real, z.imag])]
    for other in refused:
        with pytest.raises(gpuferry.ArrayTypeError, match="sparse, nested"):
            to_host([z, other])
