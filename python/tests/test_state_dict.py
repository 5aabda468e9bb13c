"""Models and optimizers: CPU tensors as results, tied weights and memory formats."""

import io

import numpy as np
import pytest
from hypothesis import given, settings

import gpuferry
from gpuferry import prefetch, to_device, to_device_async, to_host, to_host_async
from rig import assert_same, by_its_library, host_arrays, run_alone, whole

UPLOADS = [
    to_device,
    lambda x, **options: to_device_async(x, **options).result(),
    lambda x, **options: next(prefetch([x], **options)),
]
DOWNLOADS = [to_host, lambda d, **options: to_host_async(d, **options).result()]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("steps", [0, 3])
def test_training_goes_on_bit_for_bit_after_a_checkpoint(torch, dtype, steps):
    place, dtype = str(gpuferry.get_device()), getattr(torch, dtype)

    def begin(seed):
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300), torch.nn.Linear(300, 300)]
        layers[2].weight = layers[0].weight
        model = torch.nn.Sequential(*layers).to(place, dtype)
        return model, torch.optim.Adam(model.parameters(), lr=0.01 + seed)

    def train(model, optimizer, seeds):
        for seed in seeds:
            optimizer.zero_grad()
            model(
                torch.from_numpy(whole((16, 300), seed)).to(place, dtype)
            ).square().mean().backward()
            optimizer.step()

    unstopped, resumed, file = begin(0), begin(1), io.BytesIO()
    train(*unstopped, range(steps))
    options = {"using": "torch", "keep_shared": True, "order": "K"}
    torch.save(to_host([each.state_dict() for each in unstopped], **options), file)
    states = to_device(torch.load(io.BytesIO(file.getvalue())), **options)
    assert (
        states[0]["0.weight"] is states[0]["2.weight"] and states[0]._metadata["1"]["version"] == 2
    )
    for each, state in zip(resumed, states, strict=True):
        each.load_state_dict(state)
    for pair in unstopped, resumed:
        train(*pair, range(steps, steps + 4))
    for one, other in zip(unstopped, resumed, strict=True):
        torch.testing.assert_close(
            *(each.state_dict().get("state") or each.state_dict() for each in (one, other)),
            rtol=0,
            atol=0,
            check_device=False,
        )


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("download", DOWNLOADS)
def test_every_type_comes_down_as_a_tensor_that_can_be_saved(torch, download):
    names = (
        "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 "
    )
    names += "complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 "
    names += "float8_e5m2fnuz float8_e8m0fnu"
    bits = torch.from_numpy(np.random.default_rng(0).integers(0, 2, 1 << 19, "u1"))
    wholes = [bits.view(getattr(torch, name)) for name in names.split()]
    tensors = [
        part for each in wholes for part in (each, each[7], each[:0], each[:12].view(3, 4).T)
    ]
    file = io.BytesIO()
    torch.save(download(to_device(tensors, using="torch"), using="torch"), file)
    for loaded, tensor in zip(torch.load(io.BytesIO(file.getvalue())), tensors, strict=True):
        assert (type(loaded), loaded.dtype, loaded.is_cpu) == (torch.Tensor, tensor.dtype, True)
        assert_same(to_host(loaded), to_host(tensor))
    assert download(to_device(np.ones(2, np.longlong)), using="torch").dtype == torch.int64
    with pytest.raises(gpuferry.ArrayTypeError, match=r"d\[0\]: torch has no"):
        download([np.ones(2, np.longdouble)], using="torch")


@pytest.mark.parametrize("upload", UPLOADS)
@pytest.mark.parametrize("download", DOWNLOADS)
def test_the_same_elements_move_once_if_asked(using, upload, download):
    x, empty = whole((4, 4)), np.zeros(0, "f4")
    tree = [x, x.T, x[:], x[:2], x.view("i4"), x, x.copy(), empty, empty[:], empty]
    twins = [0, 1, 0, 3, 4, 0, 6, 7, 8, 7]

    def firsts(results):
        return [next(at for at, one in enumerate(results) if one is each) for each in results]

    shared = upload(tree, using=using, keep_shared=True)
    for results in shared, download(shared, keep_shared=True), download(tree, keep_shared=True):
        assert firsts(results) == twins
        for result, array in zip(results, tree, strict=True):
            assert_same(by_its_library(result), array)
    assert firsts(upload(tree, using=using)) == firsts(download(shared)) == list(range(10))


def steps(array):
    return [step for step, size in zip(array.strides, array.shape, strict=True) if size > 1]


@settings(max_examples=60)
@given(host_arrays())
def test_order_k_keeps_the_order_of_the_axes_as_numpy_does(x):
    expected = x.copy("C" if 0 in steps(x) else "K")
    for upload, download in zip(UPLOADS, [*DOWNLOADS, to_host], strict=True):
        d = upload(x, order="K")
        for result in download(d, order="K"), download(x, order="K"):
            assert_same(result, x)
            assert not x.size or steps(result) == steps(d) == steps(expected)
        assert download(d).flags.c_contiguous
        assert_same(download(d), x)


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1), (8, 64, 56, 56)])
@pytest.mark.parametrize("count", [1, 70])
def test_channels_last_stays_so_if_asked(torch, shape, count):
    x = torch.empty(shape, memory_format=torch.channels_last).normal_()
    tree = [x] + [torch.ones(2, 3).T] * (count - 1)
    for upload in UPLOADS:
        d = upload(tree, using="torch", order="K")[0]
        shared = torch.from_dlpack(upload(tree, order="K")[0])
        alone, (among_others, _) = (to_host(each, using="torch", order="K") for each in (d, [d, d]))
        for result in d, shared, alone, among_others:
            assert result.stride() == x.stride() and torch.equal(result.cpu(), x)
    assert to_device(x, using="torch").is_contiguous()
    # Only tensors on a GPU are described in this way, so without one nothing above would notice.
    strides = gpuferry._native.place_of(gpuferry._tensors.view_of(x, False))[1]
    assert strides == tuple(4 * step for step in x.stride())


def test_order_k_has_the_right_values_in_every_library(using):
    x = whole((3, 4, 5)).transpose(2, 0, 1)
    assert_same(by_its_library(to_device(x, using=using, order="K")), x)


@pytest.mark.gpu
def test_cupy_reads_the_strides_and_the_type_of_a_device_array(cupy, torch):
    x = whole((3, 4, 5)).transpose(2, 0, 1)
    assert_same(cupy.asarray(to_device(x, order="K")).get(), x)
    d = to_device(torch.ones(3, dtype=torch.bfloat16))
    shared = cupy.asarray(d)
    assert shared.dtype == d.dtype and shared.data.ptr == torch.from_dlpack(d).data_ptr()


def test_a_tensor_with_no_memory_of_its_own_says_what_to_move(torch, tmp_path):
    run_alone(f"""
        import pytest, torch
        from torch.distributed.tensor import DTensor, init_device_mesh
        place = torch.device(str(gpuferry.get_device()))
        torch.distributed.init_process_group("gloo", "file://{tmp_path}/g", rank=0, world_size=1)
        d = DTensor.from_local(torch.ones(4, device=place), init_device_mesh(place.type, (1,)))
        for tree in d, d[1:], [d.to_local(), d.to_local(), d]:
            with pytest.raises(gpuferry.ArrayTypeError, match="to_local"):
                gpuferry.to_host(tree)
        assert gpuferry.to_host(d.to_local()).tolist() == [1] * 4
        torch.distributed.destroy_process_group()
    """)


@pytest.mark.parametrize("upload", UPLOADS)
def test_many_tensors_of_several_types_can_be_saved_again(torch, upload):
    kinds = [torch.bfloat16, torch.float32, torch.int8]
    tensors, file = [torch.arange(at % 7).to(kinds[at % 3]) for at in range(100)], io.BytesIO()
    torch.save(upload(tensors, using="torch"), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), "cpu")
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
